"""LoRA adapters in PEFT's files."""

import json

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def write_adapter(folder, base, rank=8, seed=0, targets=PROJECTIONS, **config):
    """For the dense checkpoint in `base`. It does not import peft, which takes seconds."""
    from safetensors import safe_open

    shapes = {}
    for path in sorted(base.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            shapes |= {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
    modules = {
        name.removesuffix(".weight"): shape
        for name, shape in sorted(shapes.items())
        if name.endswith(tuple(f"{each}.weight" for each in targets)) and ".experts." not in name
    }
    return write_modules(folder, modules, rank, seed, target_modules=list(targets), **config)


def write_modules(folder, modules, rank=8, seed=0, **config):
    """`modules` has each layer's outputs and inputs, by name."""
    import torch
    from safetensors.torch import save_file

    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, (outputs, inputs) in modules.items():
        a, b = (
            torch.randn(each, generator=generator) for each in [(rank, inputs), (outputs, rank)]
        )
        tensors[f"base_model.model.{name}.lora_A.weight"] = a / inputs**0.5
        tensors[f"base_model.model.{name}.lora_B.weight"] = b * 0.15 / rank**0.5
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "bias": "none"}
    settings["target_modules"] = sorted({name.rpartition(".")[2] for name in modules})
    (folder / "adapter_config.json").write_text(json.dumps(settings | config))
    return folder
