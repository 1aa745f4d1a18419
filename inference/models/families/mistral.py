"""Mistral: Llama's block with a sliding window."""

from replique.inference.models.family import Builder, Config, Family
from replique.inference.models.layers.layer import Layer
from replique.inference.models.spec import Architecture


def build(config: Config) -> Architecture:
    make = Builder(config)

    def block(index: int) -> tuple[Layer, ...]:
        return make.attention(index, window=make.window(index)), make.mlp(index)

    return make.decoder(block)


FAMILY = Family(("mistral",), ("MistralForCausalLM",), build)
