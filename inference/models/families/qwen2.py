"""Qwen1.5 to 2.5: Llama's block with biases on queries, keys and values."""

from replique.inference.models.family import Builder, Config, Family
from replique.inference.models.layers.layer import Layer
from replique.inference.models.spec import Architecture


def build(config: Config) -> Architecture:
    make = Builder(config)

    def block(index: int) -> tuple[Layer, ...]:
        return make.attention(index, window=make.window(index), qkv_bias=True), make.mlp(index)

    return make.decoder(block)


FAMILY = Family(("qwen2",), ("Qwen2ForCausalLM",), build)
