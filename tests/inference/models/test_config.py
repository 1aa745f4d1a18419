import json

import pytest
import torch

from benchmarks.shapes import SHAPES, write_shape
from replique.errors import StartupError
from replique.inference.models.config import read_model_spec
from replique.kernels.attention import AttentionShape
from tests.support.checkpoints import write_checkpoint

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0] * 64,
    "long_factor": [2.0] * 64,
    "factor": 2.0,
}


@pytest.fixture
def read(tmp_path):
    def read(name="llama-3.1-8b", dtype="auto", quantization=None, **overrides):
        return read_model_spec(write_shape(name, tmp_path, **overrides), dtype, quantization)

    return read


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]},
            "GPT2LMHead.*LlamaForCausal",
        ),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "Answering.*not supported"),
        ({"model_type": None, "architectures": None}, "not supported"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic' is not supported"),
        ({"rope_scaling": LONGROPE}, "'longrope' is not supported"),
        ({"rope_scaling": {"type": "llama3", "factor": 2.0}}, "invalid.*freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": "wide"}, "invalid.*hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be positive"),
        ({"num_key_value_heads": 5}, "multiple of num_key_value_heads"),
        ({"name": "mixtral-8x7b", "num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"dtype": "int8"}, "'int8' is not supported.*bfloat16"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq.*GPTQ at 4 or 8 bits and AWQ"),
        (
            {"quantization_config": {"quant_method": "compressed-tensors"}},
            "compressed-tensors without a scheme",
        ),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes.*not supported.*GPTQ"),
        ({"quantization_config": {**GPTQ, "bits": 3}}, "3 bits.*4 or 8"),
        ({"quantization_config": {**GPTQ, "bits": "4"}}, "at '4' bits"),
        ({"quantization_config": {**GPTQ, "checkpoint_format": "marlin"}}, "marlin format"),
        ({"quantization_config": {**GPTQ, "group_size": 16}}, "group size of 16"),
        ({"quantization_config": {**AWQ, "version": "GEMV"}}, "gemv format"),
        ({"quantization_config": {**AWQ, "bits": 8}}, "AWQ at 8 bits"),
        ({"quantization_config": GPTQ, "quantization": "awq"}, "'awq'.*checkpoint is gptq"),
        ({"quantization": "gptq"}, "not quantised"),
        ({"quantization": "gguf"}, "'gguf' is not supported.*GPTQ"),
    ],
)
def test_what_cannot_be_served_is_refused_in_one_line(read, options, message):
    with pytest.raises(StartupError, match=message) as caught:
        read(**options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(("content", "message"), [(None, "no config"), ("{", "cannot be read")])
def test_an_absent_or_broken_config_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(StartupError, match=message):
        read_model_spec(tmp_path)


@pytest.mark.parametrize(
    "quirk",
    [
        {"architectures": ["LLaMAForCausalLM"]},
        {"architectures": ["MistralForCausalLM"]},
        {"architectures": None},
        {"pad_token_id": -1},
        {"head_dim": None},
        {"rope_theta": 500000},
        {"quantization_config": None},
        {"auto_map": {"AutoConfig": "configuration.Custom"}},
        {"sliding_window": 16, "embedding_multiplier": 2.0},
    ],
)
def test_harmless_quirks_of_published_configs_change_nothing(read, quirk):
    assert read(**quirk) == read()


def test_other_servers_kernel_names_select_the_format(read):
    assert read(quantization_config=GPTQ, quantization="gptq_marlin").quantization.method == "gptq"
    assert read(quantization_config=AWQ, quantization="AWQ_marlin").quantization.method == "awq"


def test_auto_takes_the_configs_dtype_or_else_the_weights(tmp_path):
    path = write_checkpoint(tmp_path, dtype="float16") / "config.json"
    stored = json.loads(path.read_text())
    for declared, expected in (("float32", torch.float32), (None, torch.float16)):
        path.write_text(json.dumps({**stored, "torch_dtype": declared}))
        assert read_model_spec(tmp_path).dtype == expected
    assert read_model_spec(tmp_path, "bfloat16").dtype == torch.bfloat16


def test_scaling_lengthens_the_context(read):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert read("qwen1.5-14b-gptq-int4", rope_scaling=yarn).max_positions == 131072
    assert read().max_positions == 131072
    assert read(rope_scaling={"type": "linear", "factor": 2.0}).max_positions == 262144


@pytest.mark.parametrize("size", [0, 3, 64])
def test_a_group_size_that_does_not_fit_lists_those_that_do(read, size):
    with pytest.raises(StartupError, match=r"use one of 1, 2, 4, 8, 16, 32\.$"):
        read().check_tp_size(size)


def test_kv_heads_replicate_when_ranks_outnumber_them(read):
    assert read().cache_specs(4)[0].shape == AttentionShape(8, 2, 128)
    assert read().cache_specs(16)[0].shape == AttentionShape(2, 1, 128)


@pytest.mark.parametrize("shape", ["qwen3.5-9b", "gemma-3-27b", "gemma-4-e2b"])
def test_a_text_model_under_its_wrappers_type_keeps_its_own_settings(read, shape):
    wrapper = SHAPES[shape]["model_type"].removesuffix("_text")
    assert wrapper != SHAPES[shape]["model_type"]
    assert read(shape, model_type=wrapper, rms_norm_eps=0.5) == read(shape, rms_norm_eps=0.5)


def test_weight_bytes_match_the_published_parameter_counts(read):
    assert read().weight_bytes(1) == 2 * 8_030_261_248
    assert read("mixtral-8x7b").weight_bytes(1) == 2 * 46_702_792_704
    assert read("mixtral-8x7b").weight_bytes(4) == pytest.approx(46.7e9 / 2, rel=0.01)
    assert 9e9 < read("qwen1.5-14b-gptq-int4").weight_bytes(1) < 10e9
