"""What a family is, and the readers of config fields that most families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from replique.errors import StartupError
from replique.inference.models.files import TensorNames
from replique.inference.models.layers.attention import Attention
from replique.inference.models.layers.experts import Experts
from replique.inference.models.layers.head import LanguageHead
from replique.inference.models.layers.layer import Layer
from replique.inference.models.layers.mlp import MLP
from replique.inference.models.rotary import read_rotary
from replique.inference.models.spec import Architecture
from replique.kernels.experts import Routing
from replique.kernels.linear import Activation
from replique.kernels.norm import NormSpec

Config: TypeAlias = Any
"""transformers' config of the family, with its defaults filled in."""

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)


@dataclass(frozen=True, slots=True)
class Family:
    model_types: tuple[str, ...]
    architectures: tuple[str, ...]
    build: Callable[[Config], Architecture]
    tensor_names: TensorNames = field(default_factory=TensorNames)
    overflows_float16: bool = False
    """Whether its trained models' activations pass the largest float16."""


class Builder:
    """Makes Llama's layers from the fields that every config has. Keywords override their fields.

    Other fields, such as `attention_bias`, are the family's to pass: a config may have a key that
    its architecture never reads. `zero_centered` norms multiply by `1 + weight`, and
    `partial_rotary` lets the config leave a part of each head unrotated. `rope` and `activation`
    take the place of the config's `rope_parameters` and `hidden_act`.
    """

    def __init__(
        self,
        config: Config,
        zero_centered: bool = False,
        partial_rotary: bool = False,
        *,
        rope: Mapping[str, Any] | None = None,
        activation: Activation | None = None,
    ) -> None:
        self._config, rope = config, rope or config.rope_parameters
        self.activation = activation or _silu(config)
        _check(config)
        heads = config.num_attention_heads
        self.head_dim: int = getattr(config, "head_dim", None) or config.hidden_size // heads
        if self.head_dim <= 0 or self.head_dim % 2:
            raise ValueError("head_dim must be positive and even")
        self.norm = NormSpec(config.hidden_size, config.rms_norm_eps, zero_centered)
        self.head_norm = NormSpec(self.head_dim, config.rms_norm_eps, zero_centered)
        # In proportional RoPE the factor stops some pairs, and all still span the head.
        share = 1 if rope["rope_type"] == "proportional" else rope.get("partial_rotary_factor") or 1
        if share != 1 and not partial_rotary:
            raise StartupError("partial_rotary_factor is not supported in this family.")
        rotary_dim = int(self.head_dim * share)
        if not 0 < rotary_dim <= self.head_dim or rotary_dim % 2:
            raise ValueError("partial_rotary_factor must leave an even part of a head")
        self.rotary, self._max_positions = read_rotary(
            rope, rotary_dim, config.max_position_embeddings
        )

    def attention(self, index: int, **fields: Any) -> Attention:
        heads = self._config.num_attention_heads, self._config.num_key_value_heads, self.head_dim
        fields = {"rotary": self.rotary, "scale": self.head_dim**-0.5, **fields}
        return Attention(block_name(index), self.norm, *heads, **fields)

    def window(self, index: int) -> int:
        """The config's `sliding_window`, in the layers that `layer_types` names, or else in all."""
        window, kinds = self._config.sliding_window or 0, getattr(self._config, "layer_types", None)
        if window < 0:
            raise ValueError("sliding_window must not be negative")
        return window if not kinds or kinds[index] == "sliding_attention" else 0

    def mlp(self, index: int, **fields: Any) -> MLP:
        fields = {"width": self._config.intermediate_size, "activation": self.activation, **fields}
        return MLP(block_name(index), self.norm, **fields)

    def experts(
        self, index: int, count: int, width: int, renormalize: bool, **fields: Any
    ) -> Experts:
        routing = Routing(
            count, self._config.num_experts_per_tok, renormalize, bool(fields.get("shared_width"))
        )
        return Experts(block_name(index), self.norm, width, routing, self.activation, **fields)

    def decoder(self, block: Callable[[int], tuple[Layer, ...]], **fields: Any) -> Architecture:
        """`block` gives the layers at one index, and `fields` are the head's."""
        config = self._config
        head = LanguageHead(config.vocab_size, self.norm, config.tie_word_embeddings, **fields)
        layers = (layer for index in range(config.num_hidden_layers) for layer in block(index))
        return Architecture(head, tuple(layers), self._max_positions)


def block_name(index: int) -> str:
    return f"model.layers.{index}"


def _silu(config: Config) -> Activation:
    if config.hidden_act not in ("silu", "swish"):
        raise StartupError(f"The activation {config.hidden_act!r} is not supported; only silu is.")
    return Activation()


def _check(config: Config) -> None:
    for name in _SIZES:
        if getattr(config, name, 1) <= 0:
            raise ValueError(f"{name} must be positive")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
