import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.shapes import write_shape
from replique.core.vocabulary import configured_eos_token_ids
from replique.errors import StartupError
from replique.inference.models.config import read_model_spec
from replique.inference.models.digest import model_digest
from replique.inference.models.manifest import Manifest
from tests.support.decoding import (
    DEVICES,
    assert_close,
    edit_tensors,
    load,
    logits_of,
    logits_on_ranks,
    random_tokens,
    transformers_logits,
)
from tests.support.saved import save_qwen3_5

VARIANTS = {
    "text": {},
    "wrapped, tied, three values a key": {
        "wrapped": True,
        "tie_word_embeddings": True,
        "linear_num_value_heads": 6,
        "linear_value_head_dim": 16,
        "attention_bias": True,
    },
    "wrapped experts": {"experts": True, "wrapped": True},
    "fused experts, heads of 256": {
        "experts": True,
        "fused_experts": True,
        "head_dim": 256,
        "layer_types": ["full_attention", "linear_attention"],
    },
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_it_agrees_with_transformers(tmp_path, variant, device):
    folder, tokens = save_qwen3_5(tmp_path, **VARIANTS[variant]), random_tokens(400)
    expected = transformers_logits(folder, tokens)
    on_gpu = ("bfloat16", "float16", "float32") if variant == "text" else ("bfloat16",)
    for dtype in ("float32", "float16", "bfloat16") if device == "cpu" else on_gpu:
        assert_close(logits_of(load(folder, dtype, device), tokens), expected, dtype)


@pytest.mark.parametrize("dummy", [False, True])
def test_every_rank_of_every_group_size_gets_the_same_bits(tmp_path, dummy):
    folder, tokens = save_qwen3_5(tmp_path, experts=True), random_tokens(40)
    alone = logits_of(load(folder, dummy=dummy), tokens)
    assert 0.5 < alone.std() < 4
    for size in (2, 4):
        assert all(map(alone.equal, logits_on_ranks(size, folder, tokens, dummy=dummy)))


def test_vision_and_mtp_tensors_are_neither_read_nor_fingerprinted(tmp_path):
    path = save_qwen3_5(tmp_path, wrapped=True) / "model.safetensors"
    spec, expected = read_model_spec(tmp_path), logits_of(load(tmp_path), random_tokens(5))
    digest = model_digest(spec, Manifest.read(spec, tmp_path))
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    assert any(name.startswith("model.language_model.layers") for name in tensors)
    spoilt = {name: torch.zeros(1) for name in tensors if name.startswith("model.visual.")}
    assert spoilt
    save_file(tensors | spoilt | {"mtp.fc.weight": torch.zeros(3)}, path)
    assert model_digest(spec, Manifest.read(spec, tmp_path)) == digest
    assert logits_of(load(tmp_path), random_tokens(5)).equal(expected)


def test_a_fine_tune_that_was_saved_with_a_repeated_prefix_loads(tmp_path):
    path = save_qwen3_5(tmp_path, wrapped=True) / "model.safetensors"
    expected = logits_of(load(tmp_path), random_tokens(5))
    tensors = {
        name.replace("language_model.", "language_model." * 3): each.clone()
        for name, each in load_file(path).items()
    }
    save_file(tensors, path)
    assert logits_of(load(tmp_path), random_tokens(5)).equal(expected)


def test_another_gate_after_the_delta_rule_is_refused(tmp_path):
    read_model_spec(write_shape("qwen3.5-9b", tmp_path, output_gate_type="swish"))
    with pytest.raises(StartupError, match="output_gate_type 'sigmoid'"):
        read_model_spec(write_shape("qwen3.5-9b", tmp_path, output_gate_type="sigmoid"))


def test_the_end_token_may_be_in_the_text_config_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"eos_token_id": 7}}))
    assert configured_eos_token_ids(tmp_path) == (7,)


def test_a_wrong_tensor_is_named_as_it_is_stored(tmp_path):
    name = "model.language_model.layers.1.linear_attn.conv1d.weight"
    edit_tensors(save_qwen3_5(tmp_path, wrapped=True), name, lambda taps: taps[..., 1:])
    with pytest.raises(StartupError, match=rf"{name}.*\[256, 1, 4\]"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("shape", "kind"), [("qwen3.5-9b", "qwen3_5_text"), ("qwen3.5-35b-a3b", "qwen3_5_moe_text")]
)
def test_the_benchmarks_shapes_have_the_weights_of_transformers_defaults(tmp_path, shape, kind):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        count = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind)).num_parameters()
    spec = read_model_spec(write_shape(shape, tmp_path))
    assert spec.weight_bytes(1) == pytest.approx(2 * count, rel=2e-4)
