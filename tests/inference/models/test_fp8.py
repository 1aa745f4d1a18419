import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.shapes import write_shape
from replique.errors import StartupError
from replique.inference.models.config import read_model_spec
from tests.support.checkpoints import write_checkpoint
from tests.support.decoding import (
    assert_close,
    edit_tensors,
    errors,
    load,
    logits_of,
    logits_on_ranks,
    random_tokens,
    transformers_logits,
)
from tests.support.fp8 import quantize_checkpoint
from tests.support.saved import save_qwen3_5

SOURCES = {
    "llama": lambda folder: write_checkpoint(folder, hidden_size=256, intermediate_size=320),
    "qwen2": lambda folder: write_checkpoint(folder, "qwen2"),
    "mixtral": lambda folder: write_checkpoint(folder, "mixtral"),
    "qwen3.5": lambda folder: save_qwen3_5(folder, wrapped=True, linear_key_head_dim=64),
    "qwen3.5 experts": lambda folder: save_qwen3_5(folder, experts=True),
    "qwen3.5 fused experts": lambda folder: save_qwen3_5(folder, experts=True, fused_experts=True),
}
COMPRESSED = {"compressed": True}
VARIANTS = {
    "blocks": ("llama", {}),
    "blocks, Qwen3.5": ("qwen3.5", {}),
    "blocks, experts": ("qwen3.5 experts", {"skipped": ["shared_expert.down_proj"]}),
    "blocks, fused experts": ("qwen3.5 fused experts", {}),
    "tensors, static": (
        "mixtral",
        {"strategy": "tensor", "inputs": "static", "skipped": ["moe.gate"]},
    ),
    "channels, fused experts": ("qwen3.5 fused experts", {"strategy": "channel"}),
    "one part left in floats": ("qwen2", {"skipped": ["k_proj"]}),
    "compressed blocks": ("qwen2", COMPRESSED),
    "compressed channels": ("qwen3.5 experts", {"strategy": "channel", **COMPRESSED}),
    "compressed tensors, static": (
        "qwen2",
        {"strategy": "tensor", "inputs": "static", **COMPRESSED},
    ),
    "compressed weights only": ("llama", {"strategy": "channel", "inputs": None, **COMPRESSED}),
}
DOWN = "model.layers.0.mlp.down_proj"


def write(folder, variant):
    source, options = VARIANTS[variant]
    return quantize_checkpoint(
        SOURCES[source](folder / "source"), folder / "fp8", folder / "twin", **options
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_agrees_with_transformers_on_its_dequantised_twin(tmp_path, variant):
    folder, tokens = write(tmp_path, variant), random_tokens(300)
    expected = transformers_logits(tmp_path / "twin", tokens)
    for dtype in ("float32", "float16", "bfloat16"):
        assert_close(logits_of(load(folder, dtype), tokens), expected, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["blocks", "blocks, experts", "compressed weights only"])
def test_on_a_gpu_activations_lose_no_more_than_quantising_the_weights_did(tmp_path, variant):
    folder, tokens = write(tmp_path, variant), random_tokens(300)
    expected, original = (
        transformers_logits(tmp_path / each, tokens) for each in ("twin", "source")
    )
    logits = logits_of(load(folder, "bfloat16", "cuda"), tokens)
    ours, theirs = errors(logits, expected).median(), errors(expected, original).median()
    print(f"{variant}: {ours:.3f} from activations, {theirs:.3f} from weights")
    assert ours < 1.25 * theirs
    if variant == "compressed weights only":
        assert_close(logits, expected, "bfloat16")


@pytest.mark.parametrize(
    ("variant", "dummy"),
    [
        ("blocks", False),
        ("blocks, fused experts", False),
        ("blocks", True),
        ("compressed channels", True),
    ],
)
def test_every_group_size_gets_the_same_bits(tmp_path, variant, dummy):
    folder, tokens = write(tmp_path, variant), random_tokens(20)
    alone = logits_of(load(folder, dummy=dummy), tokens)
    for size in (2, 4):
        assert all(map(alone.equal, logits_on_ranks(size, folder, tokens, dummy=dummy)))


@pytest.mark.parametrize(
    ("variant", "part", "change", "message"),
    [
        ("blocks", "weight_scale_inv", lambda scales: None, "lack"),
        ("blocks", "weight_scale_inv", lambda scales: scales.T, r"\[3, 2\].*\[2, 3\]"),
        ("blocks", "weight_scale_inv", lambda scales: scales[0, 0], "has shape"),
        ("blocks", "weight_scale_inv", lambda scales: scales * torch.inf, "not finite"),
        ("blocks", "weight", lambda codes: codes.to(torch.float8_e5m2), "F8_E5M2"),
        ("blocks", "weight", lambda codes: codes.float() / 3, "has a scale, but .* not FP8"),
        ("compressed weights only", "weight_scale", lambda scales: scales[1:], "has shape"),
        ("compressed tensors, static", "weight_scale", lambda scales: None, "lack"),
        ("compressed tensors, static", "input_scale", lambda scales: None, "lack"),
        ("compressed tensors, static", "input_scale", lambda scales: scales.repeat(2), "has shape"),
    ],
)
def test_a_wrong_scale_stops_the_start_and_is_named(tmp_path, variant, part, change, message):
    edit_tensors(folder := write(tmp_path, variant), f"{DOWN}.{part}", change)
    with pytest.raises(StartupError, match=message) as caught:
        load(folder)
    assert f"{DOWN}.{part}" in str(caught.value)


def test_fp8_weights_without_their_settings_are_refused(tmp_path):
    path = write(tmp_path, "blocks") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": None}))
    with pytest.raises(StartupError, match="stored as F8_E4M3"):
        load(path.parent)


def compressed(**weights):
    group = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel", **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, r"blocks of \[64, 64\]"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (compressed(num_bits=4), "float4"),
        (compressed(symmetric=False), "asymmetric float8"),
        (compressed(strategy="group"), "each group"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
        (compressed() | {"ignore": ["re:mlp.(gate"]}, "config.json is invalid"),
    ],
)
def test_another_kind_is_refused_by_name(tmp_path, declared, message):
    with pytest.raises(StartupError, match=message):
        read_model_spec(write_shape("llama-3.1-8b", tmp_path, quantization_config=declared))


def test_compressed_tensors_settings_are_read_under_their_first_name(tmp_path):
    old, new = (
        read_model_spec(write_shape("llama-3.1-8b", tmp_path, **{key: compressed()})).quantization
        for key in ("compression_config", "quantization_config")
    )
    assert old == new is not None


@pytest.mark.parametrize(
    "declared",
    [
        {"quant_method": "fp8", "modules_to_not_convert": ["model.language_model.layers.1.mlp"]},
        {
            "quant_method": "fp8",
            "ignored_layers": [f"layers.1.mlp.{each}_proj" for each in ("gate", "up", "down")],
        },
        compressed(strategy="tensor") | {"ignore": [r"re:.*layers\.1\.mlp\..*"]},
        compressed(strategy="tensor") | {"ignore": [r"re:model\.language_model\.layers\.1\.mlp"]},
        {"quant_method": "fp8", "modules_to_not_convert": ["*layers.1.mlp.*"]},
        {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["model.layers.1.mlp."]},
    ],
)
def test_ignored_layers_count_as_floats(tmp_path, declared):
    def size(settings):
        return read_model_spec(
            write_shape("qwen3.5-9b", tmp_path, quantization_config=settings)
        ).weight_bytes(1)

    assert size(declared) - size({"quant_method": "fp8"}) == 3 * 4096 * 12288


def test_scales_that_a_dequantised_copy_has_kept_change_nothing(tmp_path):
    folder, tokens = write_checkpoint(tmp_path / "kept"), random_tokens(20)
    tensors = load_file(write_checkpoint(tmp_path / "clean") / "model.safetensors")
    for name in ("weight_scale", "weight_scale_2", "weight_global_scale"):
        tensors[f"model.layers.0.mlp.up_proj.{name}"] = torch.tensor([3.0])
    save_file(tensors, folder / "model.safetensors")
    kept, clean = (
        logits_of(load(each, "float32"), tokens) for each in (folder, tmp_path / "clean")
    )
    assert torch.equal(kept, clean)
