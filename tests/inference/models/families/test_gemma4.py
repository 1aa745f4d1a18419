import json

import pytest
import torch

from benchmarks.shapes import SHAPES, write_shape
from replique.errors import StartupError
from replique.inference.models.config import read_model_spec
from tests.support.decoding import (
    DEVICES,
    Conversation,
    assert_close,
    load,
    logits_of,
    random_tokens,
    transformers_logits,
)
from tests.support.families import Family, parts_of, write_family
from tests.support.saved import GEMMA4_EXPERTS, LARGE_GEMMA4, SMALL_GEMMA4, save_checkpoint

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 4}
VARIANTS = {
    "small, wrapped": ("gemma4", {**SMALL_GEMMA4, "towers": {"vision_config": VISION}}),
    "experts, heads of 512": ("gemma4_text", {**GEMMA4_EXPERTS, "global_head_dim": 512}),
    "unified, with biases": ("gemma4_unified_text", {**LARGE_GEMMA4, "attention_bias": True}),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_it_agrees_with_transformers(tmp_path, variant, device):
    model_type, settings = VARIANTS[variant]
    folder, tokens = save_checkpoint(tmp_path, model_type, **settings), random_tokens(200)
    expected = transformers_logits(folder, tokens)
    for dtype in ("float32", "float16", "bfloat16") if device == "cpu" else ("bfloat16",):
        assert_close(logits_of(load(folder, dtype, device), tokens), expected, dtype)


@pytest.mark.parametrize("device", DEVICES)
def test_layers_without_keys_give_the_same_bits_for_a_few_rows_as_for_all(tmp_path, device):
    decoder = load(save_checkpoint(tmp_path, "gemma4_text", **SMALL_GEMMA4), device=device)
    tokens, rows = random_tokens(150), [149, 0, 70]
    assert sum(each is not None for each in decoder.spec.cache_specs(1)) == 3
    assert Conversation(decoder).feed(tokens, rows).equal(Conversation(decoder).feed(tokens)[rows])


@pytest.mark.parametrize("shape", ["gemma-4-e2b", "gemma-4-26b-a4b", "gemma-4-31b"])
def test_the_shapes_have_the_weights_that_transformers_gives_them(tmp_path, shape):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[shape]))
    attention = [
        layer.self_attn for layer in model.model.layers if SHAPES[shape].get("attention_k_eq_v")
    ]
    held_twice = sum(each.k_proj.weight.numel() for each in attention if each.v_proj is None)
    spec = read_model_spec(write_shape(shape, tmp_path))
    assert spec.weight_bytes(1) == pytest.approx(
        2 * (model.num_parameters() + held_twice), rel=1e-6
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention is not supported"),
        ({"num_kv_shared_layers": 31}, "num_kv_shared_layers must leave a layer of each kind"),
        ({"num_kv_shared_layers": 40}, "num_kv_shared_layers must leave a layer of each kind"),
        ({"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input must be at least"),
        ({"enable_moe_block": True}, "experts need num_experts"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused(tmp_path, overrides, message):
    with pytest.raises(StartupError, match=message):
        read_model_spec(write_shape("gemma-4-e2b", tmp_path, **overrides))


@pytest.mark.parametrize("model_type", ["gemma4", "gemma4_unified_text"])
def test_reasoning_is_told_apart_without_a_flag(tmp_path, model_type):
    write_family(tmp_path, "gemma4")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    reply = Family(tmp_path).write(
        "<|channel>thought\nHm.\n<channel|>Yes.", chat_template_kwargs={"enable_thinking": True}
    )
    assert parts_of(reply) == [("reasoning", "Hm."), ("text", "Yes.")]
