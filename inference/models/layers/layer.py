"""What every layer is, and what it is given for one forward pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

from torch import Tensor

from replique.inference.models.group import RankGroup
from replique.inference.models.weights import Declared, Norm, Parameter, Random, Sharding, Split
from replique.kernels.attention import AttentionPlan, AttentionShape, AttentionSpec, KVCache
from replique.kernels.backend import Kernels
from replique.kernels.layout import TokenLayout
from replique.kernels.linear import Operand, Packed
from replique.kernels.lora import LoraStack
from replique.kernels.norm import Gains, NormSpec
from replique.kernels.recurrent import DeltaNetSpec, RecurrentPlan

CacheSpec: TypeAlias = AttentionSpec | DeltaNetSpec
Weights: TypeAlias = Mapping[str, Any]
"""A layer's `weights()` under the same keys, loaded and packed for the kernels."""


class PagedCache(NamedTuple):
    """An attention layer's cache. Layers whose pages share blocks have the same `table`."""

    pages: KVCache
    table: Tensor
    """Its columns of the block table, as `TokenLayout.page_table` has them."""


class Adapted(NamedTuple):
    """A product's weight, in a step where some rows have adapters."""

    weight: Packed
    stack: LoraStack


Attend: TypeAlias = Callable[[Tensor, PagedCache, Tensor | None], Tensor]
"""From queries, their cache and any sinks to the heads."""


@dataclass(slots=True)
class ForwardPass:
    """What all layers share in one step, on one rank."""

    kernels: Kernels
    group: RankGroup
    layout: TokenLayout
    """`attention_plan` puts each layer's own page table in it."""
    token_ids: Tensor
    adapters: Tensor | None = None
    """[rows]: the slot of each row's adapter, if any has one."""
    keep: Tensor | None = None
    """Set for the last layer that has a cache: the only rows that are needed past it."""
    shared_caches: dict[str, PagedCache] = field(default_factory=dict)
    """Those that later layers read too, by the name of the block that writes them."""
    per_layer_inputs: Tensor | None = None
    """[rows, blocks, width]"""
    in_place_of_attention: Attend | None = None
    """Set while piecewise graphs are captured."""
    _plans: dict[tuple[AttentionShape, int], AttentionPlan] = field(default_factory=dict)
    _recurrent_plan: RecurrentPlan | None = None

    def attention_plan(self, cache: PagedCache) -> AttentionPlan:
        key = cache.pages.spec.shape, id(cache.table)
        if key not in self._plans:
            layout = replace(self.layout, page_table=cache.table)
            self._plans[key] = self.kernels.attention.plan(layout, cache.pages.spec)
        return self._plans[key]

    def attend(self, queries: Tensor, cache: PagedCache, sinks: Tensor | None) -> Tensor:
        if self.in_place_of_attention:
            return self.in_place_of_attention(queries, cache, sinks)
        plan = self.attention_plan(cache)
        return self.kernels.attention.attend(queries, cache.pages, plan, sinks)

    def recurrent_plan(self) -> RecurrentPlan:
        if self._recurrent_plan is None:
            self._recurrent_plan = self.kernels.recurrent.plan(self.layout)
        return self._recurrent_plan

    def normalize(self, hidden: Tensor, gains: Gains, *readers: Packed | Adapted) -> Operand:
        """For the products that will read the result."""
        if self.adapters is not None:
            groups = (each if isinstance(each, Adapted) else [each] for each in readers)
            readers = tuple(reader for group in groups for reader in group)
        return self.kernels.norm.normalize(hidden, gains, *readers)

    def multiply(
        self, x: Operand, weight: Packed | Adapted, residual: Tensor | None = None
    ) -> Tensor:
        """A layer's product, with each row's adapter."""
        if self.adapters is None:
            return self.kernels.linear.multiply(x, weight, residual)
        delta = self.kernels.lora.delta(x, weight.stack, self.adapters)
        return self.kernels.linear.multiply(x, weight.weight, residual, delta)

    def add_output(self, hidden: Tensor, inner: Tensor, weight: Packed) -> Tensor:
        """`hidden + inner @ weight.T`, given this rank's columns of `inner`."""
        hidden, inner = self.narrow(hidden, inner)
        gather = self.group.gather
        return gather(self.multiply(gather(inner), weight, self.own_columns(hidden)))

    def add_normalized_output(
        self, hidden: Tensor, inner: Tensor, weight: Packed, weights: Weights
    ) -> Tensor:
        """The same with a norm before the addition."""
        hidden, inner = self.narrow(hidden, inner)
        return self.add_normalized(hidden, self.output(inner, weight), weights)

    def add_normalized(self, hidden: Tensor, x: Tensor, weights: Weights) -> Tensor:
        """`weights` are a layer's, with those of `output_norm_weights`."""
        return self.kernels.norm.add(hidden, x, weights["output_norm"], weights.get("scalar"))

    def output(self, inner: Tensor, weight: Packed) -> Tensor:
        """The whole of `inner @ weight.T`, given this rank's columns of `inner`."""
        gather = self.group.gather
        return gather(self.multiply(gather(inner), weight))

    def own_columns(self, hidden: Tensor) -> Tensor:
        return hidden if self.group.size == 1 else hidden.chunk(self.group.size, 1)[self.group.rank]

    @property
    def keeps_few(self) -> bool:
        """Whether the rows to `keep` are better off attending one by one than with their chunks."""
        singles, chunks = self.layout.single_rows, len(self.layout.chunks)
        return self.keep is not None and chunks > 0 and len(self.keep) <= singles + chunks

    def narrow(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Drop all rows but those to `keep`, here and for the rest of the pass."""
        rows, self.keep = self.keep, None
        if rows is None:
            return tensors
        if self.adapters is not None:
            self.adapters = self.adapters.index_select(0, rows)
        if self.per_layer_inputs is not None:
            self.per_layer_inputs = self.per_layer_inputs.index_select(0, rows)
        whole = self.layout
        slots, positions = (each.index_select(0, rows) for each in (whole.slots, whole.positions))
        self.layout = replace(
            whole, slots=slots, positions=positions, single_rows=len(rows), chunks=whole.chunks[:0]
        )
        self._plans.clear()
        return tuple(each.index_select(0, rows) for each in tensors)


class Layer(Protocol):
    """A frozen dataclass of a layer's shapes and constants. Its fields go into the fingerprint."""

    def weights(self) -> Mapping[str, Declared]: ...

    def cache_spec(self, tp_size: int) -> CacheSpec | None:
        """What one rank keeps of each sequence between steps."""
        return None

    def forward(self, hidden: Tensor, weights: Weights, cache: Any, step: ForwardPass) -> Tensor:
        """The residual stream after this layer, whole on every rank."""
        ...


def output_norm_weights(block: str, name: str, norm: NormSpec) -> dict[str, Declared]:
    """A norm of a layer's result, and the block's scalar if the norm is `scaled`."""
    weights: dict[str, Declared] = {"output_norm": Norm(f"{block}.{name}", norm)}
    if norm.scaled:
        whole = Split(1, sharding=Sharding.NONE)
        weights["scalar"] = Parameter(f"{block}.layer_scalar", (1,), (whole,), Random(0.05, 0.9))
    return weights
