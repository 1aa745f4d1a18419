"""Gemma 3: norms on both sides of each sublayer, and local layers between the global ones."""

from dataclasses import replace
from typing import Any

from replique.errors import StartupError
from replique.inference.models.family import Builder, Config, Family
from replique.inference.models.files import TensorNames
from replique.inference.models.layers.attention import Attention
from replique.inference.models.layers.layer import Layer
from replique.inference.models.spec import Architecture
from replique.kernels.linear import Activation

_KINDS = ("sliding_attention", "full_attention")
WRAPPER_NAMES = (
    # Some versions of transformers save a fine-tuned model with the wrapper's prefix repeated.
    *[("model.language_model.", "model.")] * 3,
    ("language_model.model.", "model."),
    ("language_model.lm_head", "lm_head"),
)
_NAMES = TensorNames(
    renamed=WRAPPER_NAMES,
    unused=(
        "vision_tower.",
        "multi_modal_projector.",
        "model.vision_tower.",
        "model.multi_modal_projector.",
    ),
)


class GemmaBuilder(Builder):
    """For the local layers or the global ones, which differ in rotary settings and may in heads."""

    def __init__(self, config: Config, kind: str, zero_centered: bool) -> None:
        if config.hidden_activation != "gelu_pytorch_tanh":
            raise StartupError(
                f"The activation {config.hidden_activation!r} is not supported in Gemma; only "
                "gelu_pytorch_tanh is."
            )
        own, rope = config.per_layer_config[kind], config.rope_parameters[kind]
        super().__init__(own, zero_centered, rope=rope, activation=Activation("gelu"))
        self.output_norm = replace(self.norm, residual=True)

    def attention(self, index: int, **fields: Any) -> Attention:
        bias = self._config.attention_bias
        return super().attention(
            index,
            window=self.window(index),
            head_norm=self.head_norm,
            qkv_bias=bias,
            output_bias=bias,
            output_norm=self.output_norm,
            **fields,
        )


def text_config(outer: Config) -> Config:
    """`outer` is the multimodal wrapper's config, or a text model's."""
    config = outer.get_text_config()
    config.tie_word_embeddings |= bool(outer.tie_word_embeddings)
    if config.use_bidirectional_attention not in (None, False, "vision"):
        raise StartupError("use_bidirectional_attention is not supported; use a causal model.")
    if getattr(config, "attn_logit_softcapping", None):
        raise StartupError("attn_logit_softcapping is not supported; Gemma 3 and 4 have none.")
    if config.num_hidden_layers <= 0:
        raise ValueError("num_hidden_layers must be positive")
    if unknown := set(config.layer_types) - set(_KINDS):
        raise ValueError(f"layer_types has {min(unknown)!r}")
    return config


def builders(config: Config, zero_centered: bool) -> list[GemmaBuilder]:
    """One for each block."""
    by_kind = {kind: GemmaBuilder(config, kind, zero_centered) for kind in set(config.layer_types)}
    return [by_kind[kind] for kind in config.layer_types]


def decoder(config: Config, make: Builder, blocks: list[tuple[Layer, ...]]) -> Architecture:
    cap = float(config.final_logit_softcapping or 0)
    model = make.decoder(blocks.__getitem__, embedding_scale=config.hidden_size**0.5, logit_cap=cap)
    # This length already counts the global layers' rope scaling.
    return replace(model, max_positions=config.max_position_embeddings)


def build(outer: Config) -> Architecture:
    config = text_config(outer)
    if config.query_pre_attn_scalar <= 0:
        raise ValueError("query_pre_attn_scalar must be positive")
    makers, scale = builders(config, zero_centered=True), config.query_pre_attn_scalar**-0.5
    blocks: list[tuple[Layer, ...]] = [
        (make.attention(index, scale=scale), make.mlp(index, output_norm=make.output_norm))
        for index, make in enumerate(makers)
    ]
    return decoder(config, makers[0], blocks)


FAMILY = Family(
    ("gemma3", "gemma3_text"),
    ("Gemma3ForConditionalGeneration", "Gemma3ForCausalLM"),
    build,
    _NAMES,
    overflows_float16=True,
)
