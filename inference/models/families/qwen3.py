"""Qwen3: Llama's block with a norm on each query and key head."""

from replique.inference.models.family import Builder, Config, Family
from replique.inference.models.layers.attention import Attention
from replique.inference.models.spec import Architecture


def attention(make: Builder, config: Config, index: int) -> Attention:
    return make.attention(
        index,
        window=make.window(index),
        head_norm=make.head_norm,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
    )


def build(config: Config) -> Architecture:
    make = Builder(config)
    return make.decoder(lambda index: (attention(make, config, index), make.mlp(index)))


FAMILY = Family(("qwen3",), ("Qwen3ForCausalLM",), build)
