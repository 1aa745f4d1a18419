"""Llama 2 and 3, and models of their shape, such as SmolLM2."""

from replique.inference.models.family import Builder, Config, Family
from replique.inference.models.layers.layer import Layer
from replique.inference.models.spec import Architecture


def build(config: Config) -> Architecture:
    make = Builder(config)
    bias = config.attention_bias

    def block(index: int) -> tuple[Layer, ...]:
        attention = make.attention(index, qkv_bias=bias, output_bias=bias)
        return attention, make.mlp(index, bias=config.mlp_bias)

    return make.decoder(block)


FAMILY = Family(("llama",), ("LlamaForCausalLM",), build)
