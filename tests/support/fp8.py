"""FP8 copies of checkpoints, in each file layout, beside the floats that they stand for."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

SKIPPED = [
    "lm_head",
    "embed_tokens",
    "in_proj_a",
    "in_proj_b",
    "conv1d",
    "mlp.gate",
    "shared_expert_gate",
]
_FLOAT8 = {"type": "float", "num_bits": 8, "symmetric": True}


def quantize_checkpoint(
    source, folder, twin=None, strategy="block", inputs="dynamic", compressed=False, skipped=()
):
    """`inputs` is dynamic, static or None. `twin` gets the dequantised weights, in fp32."""
    skipped, stored, exact = [*SKIPPED, *skipped], {}, {}
    for name, values in load_file(source / "model.safetensors").items():
        stored[name], exact[name] = values, values.float()
        if values.ndim < 2 or any(f"{each}." in name for each in [*skipped, "visual"]):
            continue
        stored[name], scales, exact[name] = _quantize(values.float(), strategy)
        stored[name + ("_scale_inv" if strategy == "block" and not compressed else "_scale")] = (
            scales
        )
        if inputs == "static":
            stored[name.removesuffix("weight") + "input_scale"] = torch.tensor([0.02])

    if compressed:
        weights = {
            **_FLOAT8,
            "strategy": strategy,
            "block_structure": [128, 128] if strategy == "block" else None,
        }
        scheme = {
            "weights": weights,
            "input_activations": inputs and {**_FLOAT8, "dynamic": inputs == "dynamic"},
        }
        declared = {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], **scheme}},
            "ignore": [f"re:.*{each}$" for each in skipped],
        }
    else:
        declared = {
            "quant_method": "fp8",
            "activation_scheme": inputs,
            "modules_to_not_convert": skipped,
        }
        declared["weight_block_size"] = [128, 128] if strategy == "block" else None
    for target, tensors, extra in (
        (twin, exact, {}),
        (folder, stored, {"quantization_config": declared}),
    ):
        if target:
            shutil.copytree(source, target)
            save_file(tensors, target / "model.safetensors", {"format": "pt"})
            config = json.loads((source / "config.json").read_text())
            (target / "config.json").write_text(json.dumps(config | extra))
    return folder


def _quantize(values, strategy):
    """The codes, the scales as they are stored, and the weight that both stand for."""
    outputs, inputs = values.shape[-2:]
    rows, columns = {"block": (128, 128), "channel": (1, inputs), "tensor": (outputs, inputs)}[
        strategy
    ]
    pool = torch.nn.MaxPool2d((rows, columns), ceil_mode=True)
    scales = pool(values.abs()[None])[0] / 448
    # Unlike scales, so that taking a neighbour's shows.
    scales *= 1 + torch.arange(scales.numel()).view(scales.shape) % 3
    spread = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[
        ..., :outputs, :inputs
    ]
    codes = (values / spread).to(torch.float8_e4m3fn)
    return (
        codes,
        scales.squeeze((-2, -1)) if strategy == "tensor" else scales,
        codes.float() * spread,
    )
