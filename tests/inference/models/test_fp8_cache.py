"""`--kv-cache-dtype fp8`."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.shapes import write_shape
from replique import LLM, Engine
from replique.errors import StartupError
from replique.inference.execution.cache import BlockLayout
from replique.inference.models.config import read_model_spec
from tests.support.checkpoints import write_checkpoint
from tests.support.decoding import DEVICES, errors, load, logits_of, make_kernels, random_tokens
from tests.support.drafts import save_with_mtp
from tests.support.saved import GPT_OSS, SMALL_GEMMA4, save_checkpoint, save_qwen3_5
from tests.support.updates import SIZES, bits

SCALES = [[2.0**-8, 0.375], [0.125, 2.0**-9]]
"""Of each layer's keys and values. The small ones clamp."""
SCHEME = {"type": "float", "num_bits": 8, "strategy": "tensor", "dynamic": False, "symmetric": True}
FP8 = {"kv_cache_dtype": "fp8"}
FAMILIES = {
    "llama": lambda folder: write_checkpoint(folder, dtype="float32"),
    "qwen3.5": lambda folder: save_qwen3_5(folder, wrapped=True, num_hidden_layers=8),
    "gemma-4": lambda folder: save_checkpoint(folder, "gemma4_text", **SMALL_GEMMA4),
    "gpt-oss": lambda folder: save_checkpoint(folder, "gpt_oss", **GPT_OSS),
}


def add_scales(folder, scales, names=("k_scale", "v_scale")):
    """To the layers that attend, in turn. Returns the scales by each layer's number."""
    path = folder / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    found = (re.fullmatch(r"(.*\.(\d+)\.self_attn)\.q_proj\.weight", name) for name in tensors)
    modules = sorted((int(each[2]), each[1]) for each in found if each)
    for (_, module), pair in zip(modules, scales, strict=False):
        for name, scale in zip(names, pair, strict=False):
            tensors[f"{module}.{name}"] = torch.tensor(scale)
    save_file(tensors, path)
    return {layer: pair for (layer, _), pair in zip(modules, scales, strict=False)}


def write(
    folder, scales=SCALES, names=("k_scale", "v_scale"), scheme=None, groups=None, dtype="float32"
):
    add_scales(write_checkpoint(folder, dtype=dtype), scales, names)
    if scheme:  # As llm-compressor saves a model of which only the cache was calibrated.
        declared = {
            "quant_method": "compressed-tensors",
            "format": "dense",
            "config_groups": groups or {},
        }
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = {**declared, "kv_cache_scheme": scheme}
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def scales_of(folder):
    return [each.tolist() for each in load(folder, **FP8).cache_scales.values()]


def transformers_with_rounded_cache(folder, tokens, scales):
    from transformers import AutoModelForCausalLM, DynamicCache

    class Rounded(DynamicCache):
        def update(self, keys, values, layer, *rest, **options):
            keys, values = (
                (each / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
                for each, scale in zip((keys, values), scales[layer], strict=True)
            )
            return super().update(keys, values, layer, *rest, **options)

    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.inference_mode():
        return model(torch.tensor([tokens]), past_key_values=Rounded(config=model.config)).logits[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_those_of_transformers_with_the_same_rounding(tmp_path, family, device):
    """The median, since a key near a tie may round the other way."""
    folder, tokens = FAMILIES[family](tmp_path), random_tokens(150)
    expected = transformers_with_rounded_cache(folder, tokens, add_scales(folder, SCALES * 3))
    dtype, limit = ("float32", 1e-4) if device == "cpu" else ("float16", 0.025)
    ours, plain = (
        errors(logits_of(load(folder, dtype, device, kv_cache_dtype=cache), tokens), expected)
        for cache in ("fp8", "auto")
    )
    assert ours.median() < limit < 0.03 < plain.median()


@pytest.mark.parametrize(
    "name", ["{}_scale", "{0}_proj.{0}_scale", "{}_proj.output_scale", "attn.{}_scale"]
)
def test_scales_are_read_under_each_name(tmp_path, name):
    assert scales_of(write(tmp_path, names=(name.format("k"), name.format("v")))) == SCALES


def test_one_scale_serves_keys_and_values(tmp_path):
    assert scales_of(write(tmp_path, [[0.5], [0.25]], ["kv_scale"])) == [[0.5] * 2, [0.25] * 2]


def test_a_checkpoint_without_scales_gets_ones(tmp_path):
    assert scales_of(write(tmp_path, [])) == [[1, 1]] * 2


def test_an_mtp_layer_drafts_without_the_scales_that_its_model_has(tmp_path):
    path = save_with_mtp(tmp_path) / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    scales = {f"model.layers.3.self_attn.{each}_scale": torch.tensor(0.5) for each in "kv"}
    save_file(tensors | scales, path)
    with Engine(tmp_path, device="cpu", spec_method="mtp", **SIZES, **FP8) as engine:
        bits(engine, temperature=1000)
        assert engine._model.worker.stats().accepted_tokens


def test_a_declared_scheme_is_used_only_when_asked_for(tmp_path, caplog):
    folder = write(tmp_path, [[[each] for each in pair] for pair in SCALES], scheme=SCHEME)
    assert scales_of(folder) == SCALES
    assert load(folder).cache_scales == {}
    for settings, warnings in [({"spec_model": folder, **FP8}, 0), ({}, 1)]:
        with Engine(folder, device="cpu", **SIZES, **settings):
            assert caplog.text.count("--kv-cache-dtype fp8 uses them") == warnings


def test_a_checkpoint_that_calibrated_its_queries_too_is_served(tmp_path, caplog):
    """As llm-compressor saves the recipe in vLLM's docs."""
    group = {"targets": ["LlamaAttention"], "weights": None, "input_activations": SCHEME}
    assert scales_of(write(tmp_path, scheme=SCHEME, groups={"group_0": group})) == SCALES
    assert "input_activations are not quantised here, in LlamaAttention" in caplog.text


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ([[0.5], [0.5, 0.5]], "lack model.layers.0.self_attn.v_scale"),
        ([[0.5, 0.5]], "lack model.layers.1.self_attn.k_scale"),
        ([[0.5, 0.0]] * 2, "0.self_attn.v_scale .* not a positive number"),
        ([[torch.nan, 0.5]] * 2, "0.self_attn.k_scale .* not a positive number"),
        ([[[0.5, 0.25]] * 2] * 2, r"0.self_attn.k_scale .* has shape \[2\]"),
    ],
)
def test_a_bad_scale_stops_the_start_and_is_named(tmp_path, scales, message):
    with pytest.raises(StartupError, match=message):
        load(write(tmp_path, scales), **FP8)


@pytest.mark.parametrize("change", [{"strategy": "attn_head"}, {"dynamic": True}, {"type": "int"}])
def test_another_scheme_is_refused_from_the_config_alone(tmp_path, change):
    ((key, value),) = change.items()
    with pytest.raises(StartupError, match=f"kv_cache_scheme has {key} {value!r}"):
        read_model_spec(write(tmp_path, scheme=SCHEME | change), **FP8)


def test_flashinfer_is_refused_before_the_model_is_read():
    with pytest.raises(StartupError, match="FlashInfer does not read an FP8 KV cache"):
        Engine("no-such-folder", attention_backend="flashinfer", **FP8)


@pytest.mark.parametrize("shape", ["llama-3.1-8b", "gemma-4-26b-a4b", "gpt-oss-20b"])
def test_a_token_takes_half_the_memory(tmp_path, shape):
    def bytes_for_a_context(**options):
        spec = read_model_spec(write_shape(shape, tmp_path), **options)
        layout = BlockLayout.of(spec.cache_specs(1), make_kernels("cpu", spec.dtype))
        return layout.blocks_for(4096) * layout.block_bytes

    assert 2 * bytes_for_a_context(**FP8) == bytes_for_a_context()


@pytest.mark.parametrize("device", DEVICES)
def test_it_has_its_own_fingerprint_and_an_update_brings_new_scales(tmp_path, device):
    first = write(tmp_path / "first", dtype="bfloat16")
    second = write(tmp_path / "second", SCALES[::-1], dtype="bfloat16")
    with Engine(second, device=device, **SIZES) as engine:
        plain = bits(engine)
    with Engine(second, device=device, **SIZES, **FP8) as engine:
        expected = bits(engine)
    with Engine(first, device=device, **SIZES, **FP8) as engine:
        before = bits(engine)
        engine.update_weights_from_disk(str(second))
        assert bits(engine) == expected
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert bits(engine) == expected
        name = "model.layers.0.self_attn.k_proj.weight"
        engine.update_weights_from_tensor([(name, load_file(second / "model.safetensors")[name])])
        assert bits(engine) == expected
    for other in (plain, before):
        assert all(ours != theirs for ours, theirs in zip(expected, other, strict=True))


def test_llm_takes_vllms_names(tmp_path):
    with pytest.raises(StartupError, match="fp8_e5m2 is not supported"):
        LLM(write(tmp_path), kv_cache_dtype="fp8_e5m2")
    with pytest.raises(StartupError, match=r"calculate_kv_scales.* is not supported"):
        LLM(tmp_path, kv_cache_dtype="fp8_e4m3", calculate_kv_scales=True)
