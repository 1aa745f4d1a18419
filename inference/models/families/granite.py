"""Granite 3: Llama's block with factors on embeddings, scores, residuals and logits."""

from collections.abc import Callable

from replique.inference.models.family import Builder, Config, Family
from replique.inference.models.layers.layer import Layer
from replique.inference.models.spec import Architecture


def decoder(make: Builder, config: Config, feed_forward: Callable[[int], Layer]) -> Architecture:
    def block(index: int) -> tuple[Layer, ...]:
        attention = make.attention(
            index,
            scale=float(config.attention_multiplier),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            residual_scale=float(config.residual_multiplier),
        )
        return attention, feed_forward(index)

    return make.decoder(
        block,
        embedding_scale=float(config.embedding_multiplier),
        logit_scale=1 / config.logits_scaling,
    )


def build(config: Config) -> Architecture:
    make, scale = Builder(config), float(config.residual_multiplier)
    return decoder(
        make, config, lambda index: make.mlp(index, bias=config.mlp_bias, residual_scale=scale)
    )


FAMILY = Family(("granite",), ("GraniteForCausalLM",), build)
