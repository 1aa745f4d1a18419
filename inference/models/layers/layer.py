"""What every layer is, and what it is given for one forward pass."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

from torch import Tensor

from replique.inference.models.group import RankGroup
from replique.inference.models.weights import Declared
from replique.kernels.attention import AttentionPlan, AttentionShape, AttentionSpec, KVCache
from replique.kernels.backend import Kernels
from replique.kernels.layout import TokenLayout
from replique.kernels.linear import Packed
from replique.kernels.norm import Gains
from replique.kernels.recurrent import DeltaNetSpec, RecurrentPlan

CacheSpec: TypeAlias = AttentionSpec | DeltaNetSpec
Weights: TypeAlias = Mapping[str, Any]
"""A layer's `weights()` under the same keys, loaded and packed for the kernels."""


class PagedCache(NamedTuple):
    """An attention layer's cache. Layers whose pages share blocks have the same `table`."""

    pages: KVCache
    table: Tensor
    """Its columns of the block table, as `TokenLayout.page_table` has them."""


@dataclass(slots=True)
class ForwardPass:
    """What all layers share in one step, on one rank."""

    kernels: Kernels
    group: RankGroup
    layout: TokenLayout
    """`attention_plan` puts each layer's own page table in it."""
    keep: Tensor | None = None
    """Set for the last layer that has a cache: the only rows that are needed past it."""
    _plans: dict[tuple[AttentionShape, int], AttentionPlan] = field(default_factory=dict)
    _recurrent_plan: RecurrentPlan | None = None

    def attention_plan(self, cache: PagedCache) -> AttentionPlan:
        key = cache.pages.spec.shape, id(cache.table)
        if key not in self._plans:
            layout = replace(self.layout, page_table=cache.table)
            self._plans[key] = self.kernels.attention.plan(layout, cache.pages.spec.shape)
        return self._plans[key]

    def recurrent_plan(self) -> RecurrentPlan:
        if self._recurrent_plan is None:
            self._recurrent_plan = self.kernels.recurrent.plan(self.layout)
        return self._recurrent_plan

    def add_output(self, hidden: Tensor, inner: Tensor, weight: Packed) -> Tensor:
        """`hidden + inner @ weight.T`, given this rank's columns of `inner`."""
        if self.keep is not None:
            hidden, inner = self._narrow(self.keep, hidden, inner)
        gather = self.group.gather
        return gather(self.kernels.linear.multiply(gather(inner), weight, self.own_columns(hidden)))

    def add_normalized_output(
        self, hidden: Tensor, inner: Tensor, weight: Packed, gains: Gains
    ) -> Tensor:
        """The same with a norm before the addition."""
        if self.keep is not None:
            hidden, inner = self._narrow(self.keep, hidden, inner)
        return self.kernels.norm.add(hidden, self.output(inner, weight), gains)

    def output(self, inner: Tensor, weight: Packed) -> Tensor:
        """The whole of `inner @ weight.T`, given this rank's columns of `inner`."""
        gather = self.group.gather
        return gather(self.kernels.linear.multiply(gather(inner), weight))

    def own_columns(self, hidden: Tensor) -> Tensor:
        return hidden if self.group.size == 1 else hidden.chunk(self.group.size, 1)[self.group.rank]

    def _narrow(self, rows: Tensor, hidden: Tensor, inner: Tensor) -> tuple[Tensor, Tensor]:
        return hidden.index_select(0, rows), inner.index_select(0, rows)


class Layer(Protocol):
    """A frozen dataclass of a layer's shapes and constants. Its fields go into the fingerprint."""

    def weights(self) -> Mapping[str, Declared]: ...

    def cache_spec(self, tp_size: int) -> CacheSpec | None:
        """What one rank keeps of each sequence between steps."""
        return None

    def forward(self, hidden: Tensor, weights: Weights, cache: Any, step: ForwardPass) -> Tensor:
        """The residual stream after this layer, whole on every rank."""
        ...
