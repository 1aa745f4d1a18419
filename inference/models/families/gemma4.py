"""Gemma 4: Gemma 3's block, with wider heads in the global layers.

The small models add per-layer embeddings, and their later layers share the keys and values of
earlier ones. The large ones take values from the key projection, and may have experts.
"""

from dataclasses import replace

from replique.inference.models.families import gemma3
from replique.inference.models.families.gemma3 import GemmaBuilder
from replique.inference.models.family import Config, Family, block_name
from replique.inference.models.files import TensorNames
from replique.inference.models.layers.experts import ExpertsBesideMLP
from replique.inference.models.layers.layer import Layer
from replique.inference.models.layers.per_layer import PerLayerEmbedding, PerLayerInput
from replique.inference.models.spec import Architecture
from replique.kernels.experts import Routing
from replique.kernels.norm import NormSpec

_TOWERS = ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")
_NAMES = TensorNames(
    renamed=(
        *gemma3.WRAPPER_NAMES,
        (".router.scale", ".router.norm.weight"),
        (".moe.experts.", ".experts."),  # Some quantised copies use vLLM's name.
    ),
    unused=tuple(f"{prefix}{tower}." for prefix in ("", "model.") for tower in _TOWERS),
)


def build(outer: Config) -> Architecture:
    config = gemma3.text_config(outer)
    makers, sources = gemma3.builders(config, zero_centered=False), _key_sources(config)
    # The 12B model's config has neither this field nor `enable_moe_block`.
    input_width = getattr(config, "hidden_size_per_layer_input", 0) or 0
    if input_width and config.vocab_size_per_layer_input < config.vocab_size:
        raise ValueError("vocab_size_per_layer_input must be at least vocab_size")

    def block(index: int, make: GemmaBuilder) -> tuple[Layer, ...]:
        attention = make.attention(
            index,
            scale=1.0,
            value_norm=True,
            keys_as_values=config.attention_k_eq_v
            and config.layer_types[index] == "full_attention",
            shared=index in sources.values(),
            source=block_name(sources[index]) if index in sources else "",
        )
        width = config.intermediate_size * (
            2 if config.use_double_wide_mlp and index in sources else 1
        )
        # The block's last addition multiplies the whole stream by its `layer_scalar`.
        last = replace(make.output_norm, scaled=True)
        if not input_width:
            return attention, _feed_forward(config, make, index, width, last)
        mlp = _feed_forward(config, make, index, width, make.output_norm)
        return (
            attention,
            mlp,
            PerLayerInput(block_name(index), index, input_width, make.activation, last),
        )

    blocks = [block(index, make) for index, make in enumerate(makers)]
    if input_width:
        norm = replace(makers[0].output_norm, width=input_width)
        sizes = config.vocab_size_per_layer_input, config.hidden_size, len(blocks)
        blocks[0] = (PerLayerEmbedding(*sizes, norm), *blocks[0])
    return gemma3.decoder(config, makers[0], blocks)


def _key_sources(config: Config) -> dict[int, int]:
    """For each layer without keys and values, the last of its kind that has them."""
    kinds = config.layer_types
    first = len(kinds) - config.num_kv_shared_layers
    last_of = {kind: index for index, kind in enumerate(kinds[: max(first, 0)])}
    if first > len(kinds) or last_of.keys() != set(kinds):
        raise ValueError("num_kv_shared_layers must leave a layer of each kind its keys and values")
    return {index: last_of[kinds[index]] for index in range(first, len(kinds))}


def _feed_forward(
    config: Config, make: GemmaBuilder, index: int, width: int, output_norm: NormSpec
) -> Layer:
    mlp = make.mlp(index, width=width, output_norm=output_norm)
    if not getattr(config, "enable_moe_block", False):
        return mlp
    sizes = config.num_experts, config.top_k_experts, config.moe_intermediate_size
    if not all(sizes):
        raise ValueError("experts need num_experts, top_k_experts and moe_intermediate_size")
    return ExpertsBesideMLP(mlp, sizes[2], Routing(*sizes[:2], renormalize=True, scaled=True))


FAMILY = Family(
    ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
    (
        "Gemma4ForConditionalGeneration",
        "Gemma4ForCausalLM",
        "Gemma4UnifiedForConditionalGeneration",
        "Gemma4UnifiedForCausalLM",
    ),
    build,
    _NAMES,
)
