"""gpt-oss: attention with sinks, windowed in every other layer, and experts with biases."""

from replique.inference.models.family import Builder, Config, Family
from replique.inference.models.files import TensorNames
from replique.inference.models.layers.layer import Layer
from replique.inference.models.spec import Architecture
from replique.kernels.linear import Activation

_NAMES = TensorNames(renamed=((".mlp.router.", ".mlp.gate."),))


def build(config: Config) -> Architecture:
    if (limit := float(getattr(config, "swiglu_limit", 7))) <= 0:
        raise ValueError("swiglu_limit must be positive")
    make, bias = Builder(config, activation=Activation("clamped", limit)), config.attention_bias

    def block(index: int) -> tuple[Layer, ...]:
        attention = make.attention(
            index, window=make.window(index), sinks=True, qkv_bias=bias, output_bias=bias
        )
        count, width = config.num_local_experts, config.intermediate_size
        experts = make.experts(index, count, width, renormalize=True, bias=True, interleaved=True)
        return attention, experts

    return make.decoder(block)


FAMILY = Family(("gpt_oss",), ("GptOssForCausalLM",), build, _NAMES)
