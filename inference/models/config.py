"""A model's shape and constants. Architectures differ only in the values here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from replique.errors import StartupError
from replique.inference.models.files import TensorFiles
from replique.inference.models.quantization import Quantization, read_quantization
from replique.inference.models.rotary import Rotary, read_rotary
from replique.kernels.interface import AttentionShape
from replique.runtime.hub import read_json, weight_files

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mistral": "MistralForCausalLM",
    "granite": "GraniteForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
}
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True, slots=True)
class ExpertConfig:
    count: int
    top_k: int
    width: int
    renormalize: bool
    layers: tuple[int, ...]
    """The layers that have experts. The others have a plain MLP."""


@dataclass(frozen=True, slots=True)
class ModelConfig:
    dtype: torch.dtype
    quantization: Quantization | None
    vocab_size: int
    max_positions: int
    layers: int
    hidden_size: int
    norm_epsilon: float
    tied_embedding: bool

    query_heads: int
    kv_heads: int
    head_dim: int
    head_norms: bool
    rotary: Rotary
    windows: tuple[int, ...]
    """How far back each layer attends. 0 means all the way."""

    mlp_width: int
    experts: ExpertConfig | None

    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool

    embedding_scale: float
    attention_scale: float
    residual_scale: float
    logit_scale: float

    @property
    def intermediate_size(self) -> int:
        """The widest activation of one token within a layer."""
        widths = [(self.query_heads + 2 * self.kv_heads) * self.head_dim, self.hidden_size]
        if self._dense_layers:
            widths.append(self.mlp_width)
        if self.experts:
            widths.append(self.experts.top_k * max(self.experts.width, self.hidden_size))
        return max(widths)

    @property
    def _dense_layers(self) -> int:
        return self.layers - (len(self.experts.layers) if self.experts else 0)

    def check_tp_size(self, tp_size: int) -> None:
        sizes = [size for size in range(1, self.query_heads + 1) if self._divides_among(size)]
        if tp_size not in sizes:
            raise StartupError(
                f"A tensor-parallel size of {tp_size} does not fit this model's {self.query_heads} "
                f"query heads, {self.kv_heads} key-value heads and layer widths; "
                f"use one of {', '.join(map(str, sizes))}."
            )

    def _divides_among(self, ranks: int) -> bool:
        widths = [self.query_heads, self.hidden_size]
        if self._dense_layers:
            widths.append(self.mlp_width)
        if self.experts:
            widths.append(self.experts.width)
        heads_fit = self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0
        return heads_fit and all(width % ranks == 0 for width in widths)

    def attention_shape(self, tp_size: int) -> AttentionShape:
        """One rank's heads. Key-value heads are replicated when ranks outnumber them."""
        kv_heads = max(1, self.kv_heads // tp_size)
        return AttentionShape(self.query_heads // tp_size, kv_heads, self.head_dim)

    def weight_bytes(self, tp_size: int) -> int:
        """About how much memory one rank's weights take."""
        shape, hidden = self.attention_shape(tp_size), self.hidden_size
        linear = self.layers * 2 * (shape.query_heads + shape.kv_heads) * self.head_dim * hidden
        linear += self._dense_layers * 3 * self.mlp_width * hidden // tp_size
        tables = 1 if self.tied_embedding and tp_size == 1 else 2
        plain = tables * self.vocab_size * hidden // tp_size + (2 * self.layers + 1) * hidden
        if experts := self.experts:
            linear += len(experts.layers) * experts.count * 3 * experts.width * hidden // tp_size
            plain += len(experts.layers) * experts.count * hidden
        bytes_each: float = self.dtype.itemsize
        if quantization := self.quantization:
            group_size = quantization.group_size if quantization.group_size > 0 else hidden
            bytes_each = quantization.bits / 8 + 2 * self.dtype.itemsize / group_size
        return int(linear * bytes_each) + plain * self.dtype.itemsize


def read_model_config(
    folder: Path, dtype: str = "auto", quantization: str | None = None
) -> ModelConfig:
    """Read config.json through transformers, which knows each architecture's defaults."""
    path = folder / "config.json"
    stored = read_json(path)
    if not stored:
        raise StartupError(f"{folder} has no config.json; give a model in transformers' format.")
    _check_architecture(stored)
    if dtype != "auto" and dtype not in _DTYPES:
        raise StartupError(f"dtype {dtype!r} is not supported; use auto, {', '.join(_DTYPES)}.")

    from transformers import AutoConfig

    try:
        scheme = read_quantization(folder, stored.pop("quantization_config", None), quantization)
        source = AutoConfig.for_model(**stored)
        return _translate(source, _DTYPES.get(dtype) or _own_dtype(source, folder), scheme)
    except StartupError:
        raise
    except Exception as error:  # transformers' validators raise classes of their own.
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        cause = " ".join(cause.split()).rstrip(".")
        raise StartupError(f"{path} is invalid ({cause}); correct or download it again.") from error


def _check_architecture(stored: dict[str, Any]) -> None:
    kind, named = stored.get("model_type"), stored.get("architectures")
    # Early checkpoints write LLaMAForCausalLM, and merged ones may name a relative of their type.
    known = not named or any(name.lower() in str(named).lower() for name in ARCHITECTURES.values())
    if str(kind) not in ARCHITECTURES or not known:
        name = named[0] if named and isinstance(named, list) else "This architecture"
        raise StartupError(
            f"{name} (model_type {kind!r}) is not supported; "
            f"use one of {', '.join(ARCHITECTURES.values())}."
        )


def _own_dtype(source: Any, folder: Path) -> torch.dtype:
    dtype = source.dtype
    if dtype is None and weight_files(folder):
        dtype = TensorFiles(folder).dtype("model.norm.weight")
    return dtype if dtype in _DTYPES.values() else torch.bfloat16


def _translate(source: Any, dtype: torch.dtype, quantization: Quantization | None) -> ModelConfig:
    kind = source.model_type
    head_dim = getattr(source, "head_dim", None) or source.hidden_size // source.num_attention_heads
    _check_values(source, head_dim)
    rotary, max_positions = read_rotary(
        source.rope_parameters, head_dim, source.max_position_embeddings
    )
    # A config keeps keys that its architecture never reads, so each is taken only where it counts.
    granite = kind in ("granite", "granitemoe")
    attention_bias = kind not in ("qwen2", "mistral", "mixtral") and source.attention_bias
    return ModelConfig(
        dtype=dtype,
        quantization=quantization,
        vocab_size=source.vocab_size,
        max_positions=max_positions,
        layers=source.num_hidden_layers,
        hidden_size=source.hidden_size,
        norm_epsilon=source.rms_norm_eps,
        tied_embedding=source.tie_word_embeddings,
        query_heads=source.num_attention_heads,
        kv_heads=source.num_key_value_heads,
        head_dim=head_dim,
        head_norms=kind in ("qwen3", "qwen3_moe"),
        rotary=rotary,
        windows=_windows(source),
        mlp_width=source.intermediate_size,
        experts=_experts(source),
        qkv_bias=attention_bias or kind == "qwen2",
        output_bias=attention_bias,
        mlp_bias=kind in ("llama", "granite") and source.mlp_bias,
        embedding_scale=float(source.embedding_multiplier) if granite else 1.0,
        attention_scale=float(source.attention_multiplier) if granite else head_dim**-0.5,
        residual_scale=float(source.residual_multiplier) if granite else 1.0,
        logit_scale=1 / source.logits_scaling if granite else 1.0,
    )


def _check_values(source: Any, head_dim: int) -> None:
    if source.hidden_act not in ("silu", "swish"):
        raise StartupError(f"The activation {source.hidden_act!r} is not supported; only silu is.")
    for name in (
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "max_position_embeddings",
    ):
        if getattr(source, name) <= 0:
            raise ValueError(f"{name} must be positive")
    if source.num_attention_heads % source.num_key_value_heads:
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
    if head_dim <= 0 or head_dim % 2:
        raise ValueError("head_dim must be positive and even")


def _windows(source: Any) -> tuple[int, ...]:
    if source.model_type in ("llama", "granite", "granitemoe"):
        return (0,) * source.num_hidden_layers
    window = source.sliding_window or 0
    if window < 0:
        raise ValueError("sliding_window must not be negative")
    kinds = getattr(source, "layer_types", None) or ["sliding_attention"] * source.num_hidden_layers
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def _experts(source: Any) -> ExpertConfig | None:
    layers = tuple(range(source.num_hidden_layers))
    if source.model_type in ("mixtral", "granitemoe"):
        count, width, renormalize = source.num_local_experts, source.intermediate_size, True
    elif source.model_type == "qwen3_moe":
        count, width = source.num_experts, source.moe_intermediate_size
        renormalize, step = source.norm_topk_prob, source.decoder_sparse_step
        layers = tuple(n for n in layers[step - 1 :: step] if n not in source.mlp_only_layers)
    else:
        return None
    if not 0 < source.num_experts_per_tok <= count:
        raise ValueError("num_experts_per_tok must be between 1 and the number of experts")
    return ExpertConfig(count, source.num_experts_per_tok, width, renormalize, layers)
