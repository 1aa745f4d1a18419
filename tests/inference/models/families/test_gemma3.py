import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.shapes import write_shape
from replique.errors import StartupError
from replique.inference.models.config import read_model_spec
from replique.inference.models.manifest import Manifest
from tests.support.decoding import (
    DEVICES,
    assert_close,
    load,
    logits_of,
    random_tokens,
    transformers_logits,
)
from tests.support.saved import GEMMA3, save_checkpoint

VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.mark.parametrize("device", DEVICES)
def test_it_agrees_with_transformers(tmp_path, device):
    settings = {"final_logit_softcapping": 3.0, "attention_bias": True}
    folder, tokens = (
        save_checkpoint(tmp_path, "gemma3_text", **GEMMA3 | settings),
        random_tokens(200),
    )
    expected = transformers_logits(folder, tokens)
    for dtype in ("float32", "bfloat16") if device == "cpu" else ("bfloat16",):
        assert_close(logits_of(load(folder, dtype, device), tokens), expected, dtype)


def test_the_wrapper_loads_under_its_old_and_new_names_without_its_vision_tower(tmp_path):
    towers = {
        "vision_config": {**VISION, "image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
    }
    folder, tokens = save_checkpoint(tmp_path, "gemma3", towers=towers, **GEMMA3), random_tokens()
    logits = logits_of(load(folder, "float32"), tokens)
    assert_close(logits, transformers_logits(folder, tokens), "float32")

    path, spec = folder / "model.safetensors", read_model_spec(folder)
    digest, stored = Manifest.read(spec, folder).digest(), load_file(path)
    text = {name: each.clone() for name, each in stored.items() if "language_model.model." in name}
    assert 0 < len(text) < len(stored)
    save_file(text, path)
    assert Manifest.read(spec, folder).digest() == digest
    new = {n.replace("language_model.model.", "model.language_model."): t for n, t in text.items()}
    save_file(new, path)
    assert logits_of(load(folder, "float32"), tokens).equal(logits)


def test_the_27b_shape_has_its_published_size_windows_and_context(tmp_path):
    spec = read_model_spec(write_shape("gemma-3-27b", tmp_path))
    assert spec.weight_bytes(1) == 2 * 27_009_346_304
    assert [each.window for each in spec.cache_specs(1)[:12:2]] == [1024] * 5 + [0]
    assert spec.max_positions == 131072


def test_an_override_gives_each_kind_of_layer_its_rope(tmp_path):
    kinds = {"sliding_attention": 2.0**64, "full_attention": 4.0**64}
    rope = {kind: {"rope_type": "default", "rope_theta": theta} for kind, theta in kinds.items()}
    spec = read_model_spec(
        write_shape("gemma-3-27b", tmp_path), overrides={"rope_parameters": rope}
    )
    assert [spec.layers[at].rotary.frequencies[:2] for at in (0, 10)] == [(1, 0.5), (1, 0.25)]


def test_float16_is_refused_if_asked_for_and_never_chosen(tmp_path):
    folder = write_shape("gemma-3-27b", tmp_path, torch_dtype="float16")
    assert read_model_spec(folder).dtype == torch.bfloat16
    with pytest.raises(StartupError, match="overflow float16; use --dtype bfloat16"):
        read_model_spec(folder, "float16")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention is not supported"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is not supported"),
        ({"hidden_activation": "relu"}, "'relu' is not supported"),
        ({"final_logit_softcapping": -1.0}, "final_logit_softcapping must not be negative"),
        ({"query_pre_attn_scalar": 0}, "query_pre_attn_scalar must be positive"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "under sliding_attention"),
    ],
)
def test_what_would_be_ignored_is_refused(tmp_path, overrides, message):
    with pytest.raises(StartupError, match=message):
        read_model_spec(write_shape("gemma-3-27b", tmp_path), overrides=overrides)
