"""Grouped-query self-attention."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from replique.inference.models.layers.layer import ForwardPass, Layer, Weights, output_norm_weights
from replique.inference.models.rotary import Rotary
from replique.inference.models.weights import (
    CacheScales,
    Declared,
    Linear,
    Norm,
    Parameter,
    Product,
    Random,
    Sharding,
    Split,
)
from replique.kernels.attention import AttentionShape, AttentionSpec
from replique.kernels.linear import Epilogue
from replique.kernels.norm import NormSpec

_RANDOM_SCORE_DEVIATION = 3.0
"""Sharp, since flat attention would add nearly one vector everywhere and the output would loop."""


@dataclass(frozen=True, slots=True)
class Attention(Layer):
    name: str
    """Of its block, such as `model.layers.0`."""
    norm: NormSpec
    query_heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary
    scale: float
    window: int = 0
    """How many positions a query sees. 0 means all."""
    head_norm: NormSpec | None = None
    gated: bool = False
    """Whether each query head has a gate, whose sigmoid multiplies the head's output."""
    qkv_bias: bool = False
    output_bias: bool = False
    residual_scale: float = 1.0
    output_norm: NormSpec | None = None
    """Of the result, before it joins the residual stream."""
    sinks: bool = False
    """Whether each head has a learned score that takes weight in its softmax and adds no value."""
    value_norm: bool = False
    keys_as_values: bool = False
    """Whether the key projection makes the values too. Its rows are then held twice."""
    shared: bool = False
    """Whether later layers read its keys and values."""
    source: str = ""
    """The block whose keys and values it reads, if it has none of its own."""
    fp8_cache: bool = False

    def weights(self) -> dict[str, Declared]:
        name, hidden = f"{self.name}.self_attn", self.norm.width
        query_gain = _RANDOM_SCORE_DEVIATION / (self.scale * math.sqrt(self.head_dim))

        def projection(part: str, outputs: Split, gain: float = 1.0) -> Linear:
            random = Random(gain / math.sqrt(hidden))
            return Linear(f"{name}.{part}_proj", outputs, hidden, random, self.qkv_bias)

        query_rows, width = (1 + self.gated) * self.head_dim, self.query_heads * self.head_dim
        queries, keys = Split(self.query_heads * query_rows, query_rows), self._keys
        parts = "" if self.source else "kk" if self.keys_as_values else "kv"
        qkv = projection("q", queries, query_gain), *(projection(part, keys) for part in parts)
        random = Random(0.5 / math.sqrt(width))
        output = Linear(f"{name}.o_proj", Split(hidden), width, random, self.output_bias)
        weights: dict[str, Declared] = {
            "norm": Norm(f"{self.name}.input_layernorm", self.norm),
            "qkv": Product(qkv, Epilogue()),
            "rotary": self.rotary,
            "output": Product(
                (output,), Epilogue(scale=self.residual_scale, residual=not self.output_norm)
            ),
        }
        if self.head_norm:
            weights["query_norm"] = Norm(
                f"{name}.q_norm", self.head_norm, Random(0.1, 1, query_gain)
            )
        if self.head_norm and not self.source:
            weights["key_norm"] = Norm(f"{name}.k_norm", self.head_norm)
        if self.fp8_cache and not self.source:
            weights["cache_scales"] = CacheScales(name)
        if self.sinks:
            heads, random = Split(self.query_heads), Random(1, mean=_RANDOM_SCORE_DEVIATION)
            weights["sinks"] = Parameter(f"{name}.sinks", (heads.size,), (heads,), random)
        if self.output_norm:
            weights |= output_norm_weights(self.name, "post_attention_layernorm", self.output_norm)
        return weights

    def cache_spec(self, tp_size: int) -> AttentionSpec | None:
        if self.source:
            return None
        kv_heads = self._keys.widest_share(tp_size) // self.head_dim
        shape = AttentionShape(self.query_heads // tp_size, kv_heads, self.head_dim)
        unrotated = self.head_dim - 2 * len(self.rotary.frequencies)
        return AttentionSpec(
            shape,
            self.scale,
            self.window,
            self.head_norm,
            unrotated,
            self.gated,
            self.sinks,
            self.value_norm,
            self.shared,
            self.fp8_cache,
            self.rotary.still_pairs,
        )

    def forward(self, hidden: Tensor, weights: Weights, cache: Any, step: ForwardPass) -> Tensor:
        if self.source:
            cache = step.shared_caches[self.source]
        elif self.shared:
            step.shared_caches[self.name] = cache
        kernels, pages, plan = step.kernels, cache.pages, step.attention_plan(cache)
        x = step.normalize(hidden, weights["norm"], weights["qkv"])
        qkv, rotary = step.multiply(x, weights["qkv"]), weights["rotary"]
        if self.source:
            queries = kernels.attention.rotate(qkv, rotary, pages, plan, weights.get("query_norm"))
        else:
            norms = (weights["query_norm"], weights["key_norm"]) if self.head_norm else None
            queries = kernels.attention.rotate_and_store(qkv, rotary, pages, plan, norms)
        if step.keeps_few:
            hidden, queries, qkv = step.narrow(hidden, queries, qkv)
        heads = step.attend(queries, cache, weights.get("sinks"))
        if self.gated:
            heads = kernels.attention.gate(heads, qkv, pages.spec)
        if self.output_norm:
            return step.add_normalized_output(hidden, heads, weights["output"], weights)
        return step.add_output(hidden, heads, weights["output"])

    @property
    def _keys(self) -> Split:
        return Split(self.kv_heads * self.head_dim, self.head_dim, Sharding.REPLICATED)
