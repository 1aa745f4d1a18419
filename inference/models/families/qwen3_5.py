"""Qwen3.5: Gated DeltaNet in most layers, and gated attention in the rest."""

from collections.abc import Callable

from replique.errors import StartupError
from replique.inference.models.family import Builder, Config, Family, block_name
from replique.inference.models.files import TensorNames
from replique.inference.models.layers.delta_net import DeltaNet
from replique.inference.models.layers.layer import Layer
from replique.inference.models.spec import Architecture

NAMES = TensorNames(
    # Some versions of transformers save a fine-tuned model with the wrapper's prefix repeated.
    renamed=(("model.language_model.", "model."),) * 3,
    unused=("model.visual.", "model.language_model.visual.", "visual.", "mtp."),
)


def decoder(outer: Config, feed_forward: Callable[[Builder, Config, int], Layer]) -> Architecture:
    """Shared with qwen3_5_moe.py. `outer` is the multimodal wrapper's config, or a text model's."""
    config = outer.get_text_config()
    config.tie_word_embeddings |= outer.tie_word_embeddings
    if (gate := getattr(config, "output_gate_type", None)) not in (None, "silu", "swish"):
        raise StartupError(f"The output_gate_type {gate!r} is not supported; only silu is.")
    # Its mRoPE has three positions for a token. In text they are equal, which is plain RoPE.
    make = Builder(config, zero_centered=True, partial_rotary=True)

    def token_mixer(index: int) -> Layer:
        kind, bias = config.layer_types[index], config.attention_bias
        if kind == "full_attention":
            return make.attention(
                index, head_norm=make.head_norm, gated=True, qkv_bias=bias, output_bias=bias
            )
        if kind != "linear_attention":
            raise ValueError(f"layer_types has {kind!r}")
        heads = config.linear_num_key_heads, config.linear_num_value_heads
        dims = config.linear_key_head_dim, config.linear_value_head_dim
        return DeltaNet(block_name(index), make.norm, *heads, *dims, config.linear_conv_kernel_dim)

    return make.decoder(lambda index: (token_mixer(index), feed_forward(make, config, index)))


def build(config: Config) -> Architecture:
    return decoder(config, lambda make, _, index: make.mlp(index))


FAMILY = Family(
    ("qwen3_5", "qwen3_5_text"),
    ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"),
    build,
    NAMES,
)
