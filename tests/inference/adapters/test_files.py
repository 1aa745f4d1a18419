"""Adapter folders that are odd, damaged or another model's."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load, save_file

from replique.errors import StartupError
from replique.inference.models.config import read_model_spec
from replique.inference.models.peft_files import read_adapter
from tests.support.adapters import write_adapter, write_modules
from tests.support.models import MODELS

Q = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


@pytest.fixture
def model(tiny_model):
    return read_model_spec(tiny_model, "auto")


@pytest.fixture
def read(tiny_model, tmp_path):
    def edited(tensors=dict, dtype="auto", **config):
        path = write_adapter(tmp_path, tiny_model, **config) / "adapter_model.safetensors"
        save_file(tensors(load(path.read_bytes())), path)
        return read_adapter(tmp_path, read_model_spec(tiny_model, dtype), 16)

    return edited


def renaming(old, new):
    return lambda tensors: {name.replace(old, new): each for name, each in tensors.items()}


def test_the_digest_follows_the_matrices_and_scales_alone(read):
    clean = read()
    for same in (
        read(renaming("base_model.model.", "")),
        read(renaming("model.model.", "model.")),  # A decoder that was trained without its head.
        read(renaming("model.layers", "_orig_mod.model.layers")),
        read(renaming(".weight", ".default.weight")),
        read(lora_dropout=0.1, base_model_name_or_path="elsewhere", later_option=None),
        read(init_lora_weights="Gaussian"),
        read(bias="lora_only", modules_to_save=["classifier"], fan_in_fan_out=True),
    ):
        assert (same.digest, same.ranks) == (clean.digest, clean.ranks)
        assert same.values.equal(clean.values)
    assert read(dtype="float32").digest == clean.digest
    others = [read(lora_alpha=17), read(use_rslora=True), read(seed=1)]
    others.append(read(lambda tensors: tensors | {B: tensors[B].nextafter(torch.tensor(9.0))}))
    assert len({each.digest for each in (clean, *others)}) == 5


@pytest.mark.parametrize("wrapper", ["_orig_mod", "_checkpoint_wrapped_module"])
def test_torchs_wrappers_in_the_config_change_nothing(read, model, tmp_path, wrapper):
    clean = read(targets=["q_proj"], alpha_pattern={"layers.1.self_attn.q_proj": 3})
    names = [f"model.layers.{n}.{wrapper}.self_attn.q_proj" for n in (0, 1)]
    for targets in names, rf".*\d\.{wrapper}\.self_attn\.q_proj":
        shapes = dict.fromkeys(names, (128, 128))
        write_modules(tmp_path, shapes, target_modules=targets, alpha_pattern={names[1]: 3})
        assert read_adapter(tmp_path, model, 16).digest == clean.digest


def test_a_config_may_be_saved_as_windows_does(read, model, tmp_path):
    clean, path = read(), tmp_path / "adapter_config.json"
    text = json.dumps(json.loads(path.read_text()), indent=2)
    for encoding in "utf-8-sig", "utf-16":
        path.write_text(text, encoding, newline="\r\n")
        assert read_adapter(tmp_path, model, 16).digest == clean.digest


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_matrices_stored_in_16_bits_are_read_exactly(read, stored):
    narrow = read(
        lambda tensors: {name: each.to(stored) for name, each in tensors.items()}, "float32"
    )
    wide = read(
        lambda tensors: {name: each.to(stored).float() for name, each in tensors.items()}, "float32"
    )
    assert narrow.values.equal(wide.values)


def test_layers_that_the_config_leaves_out_are_not_adapted(read, caplog):
    chosen = read(targets=["q_proj", "up_proj"], layers_to_transform=1, exclude_modules=".*mlp.*")
    assert chosen.ranks == {"model.layers.1.self_attn.q_proj": 8}
    assert "leaves out 3 layers that have weights" in caplog.text


def test_keys_and_values_of_a_layer_that_reads_anothers_are_left_out(tmp_path):
    model = read_model_spec(MODELS["gemma-4-small"].write_tiny(tmp_path), "auto")
    write_modules(tmp_path, {f"model.layers.{n}.self_attn.k_proj": (64, 128) for n in (0, 3)})
    assert read_adapter(tmp_path, model, 16).ranks == {"model.layers.0.self_attn.k_proj": 8}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type .* is 'IA3'"),
        ({"use_something_new": True}, "use_something_new .* is unknown"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"r": 4}, r"a rank of 4 imply \[4, "),
        ({"r": "8"}, "r in .* where a number belongs"),
        ({"lora_alpha": float("nan")}, "lora_alpha in .* where a number belongs"),
        ({"use_rslora": "false"}, "use_rslora in .* must be true or false"),
        ({"lora_alpha": 0}, "lora_alpha in .* is 0"),
        ({"alpha_pattern": [1]}, "alpha_pattern .* must map"),
        ({"rank_pattern": {"(": 1}}, "rank_pattern .* not a valid regular expression"),
        ({"exclude_modules": [1]}, "exclude_modules .* list of str"),
        ({"exclude_modules": ".*"}, "has no weights for any layer"),
        ({"rank": 17}, "above --max-lora-rank 16"),
        ({"tensors": lambda each: {A: each[A]}}, "lacks the lora_B"),
        ({"tensors": lambda each: each | {B: each[B][:-1]}}, "serve the model that it was"),
        ({"tensors": lambda each: each | {A: torch.zeros(0)}}, "empty, .* ZeRO-3"),
        ({"tensors": lambda each: each | {A: each[A].int()}}, "must be stored as"),
        ({"tensors": lambda each: each | {A: each[A] / 0}}, "not finite"),
        ({"tensors": lambda each: each | {B: each[B] * torch.nan}}, "not finite"),
        ({"tensors": lambda each: each | {B: each[B] * 1e7}, "dtype": "float16"}, "not finite"),
        ({"tensors": renaming("layers.1.", "layers.9.")}, "layers.9.* no linear layer of this"),
        ({"tensors": renaming(".mlp.", ".mlp.experts.0.")}, "LoRA on experts"),
    ],
)
def test_a_refusal_names_its_cause(read, change, message):
    with pytest.raises(StartupError, match=message):
        read(**change)


def test_damaged_files_and_pickles_are_refused(tiny_model, tmp_path):
    weights = write_adapter(tmp_path, tiny_model) / "adapter_model.safetensors"
    config = tmp_path / "adapter_config.json"
    for damage, message in [
        (lambda: weights.write_bytes(weights.read_bytes()[:-9]), "truncated"),
        (lambda: config.write_text(json.dumps([])), "not a JSON object"),
        (lambda: config.write_text("[" * 100_000), "cannot be read"),
        (lambda: weights.rename(tmp_path / "adapter_model.bin"), "a pickle is never read"),
        (config.unlink, "has no adapter_config.json"),
        (lambda: write_adapter(tmp_path / "sql", tiny_model), "has one, such as .*sql"),
        (lambda: shutil.rmtree(tmp_path), "is not a folder"),
    ]:
        damage()
        with pytest.raises(StartupError, match=message):
            read_adapter(tmp_path, read_model_spec(tiny_model, "auto"), 16)
