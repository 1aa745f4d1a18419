"""One rank's cache: a pool of equal blocks, each a page of keys and values or part of a state."""

from dataclasses import dataclass
from itertools import accumulate
from math import lcm
from typing import Any

import torch
from torch import Tensor

from replique.inference.models.layers.layer import CacheSpec
from replique.kernels.attention import AttentionSpec
from replique.kernels.backend import Kernels
from replique.kernels.recurrent import DeltaNetSpec, StateMemory


@dataclass(frozen=True, slots=True)
class BlockLayout:
    specs: list[CacheSpec | None]
    """Of each layer."""
    page_size: int
    page_bytes: list[int]
    """What each layer has of a page."""
    block_bytes: int
    units_per_block: int
    state_blocks: int
    """What one sequence's recurrent state takes."""

    @classmethod
    def of(cls, specs: list[CacheSpec | None], kernels: Kernels) -> "BlockLayout":
        page_size, itemsize = kernels.attention.page_size, kernels.dtype.itemsize
        page_bytes = [
            page_size * spec.values_per_token * itemsize if isinstance(spec, AttentionSpec) else 0
            for spec in specs
        ]
        states = [spec for spec in specs if isinstance(spec, DeltaNetSpec)]
        unit_bytes = max(map(kernels.recurrent.unit_bytes, states), default=1)
        # Attention addresses the pool in rows of `head_dim`, so a block must hold whole rows.
        heads = (
            spec.shape.head_dim * itemsize for spec in specs if isinstance(spec, AttentionSpec)
        )
        multiple = lcm(64, *heads)
        block_bytes = -(-max(sum(page_bytes), unit_bytes) // multiple) * multiple
        per_block = block_bytes // unit_bytes
        state_blocks = -(-sum(spec.key_heads for spec in states) // per_block)
        return cls(specs, page_size, page_bytes, block_bytes, per_block, state_blocks)

    def blocks_for(self, tokens: int) -> int:
        """For one sequence."""
        return -(-tokens // self.page_size) + self.state_blocks


class Cache:
    def __init__(
        self, layout: BlockLayout, blocks: int, kernels: Kernels, state_table: Tensor
    ) -> None:
        memory = kernels.allocate(blocks * layout.block_bytes)
        self._blocks = memory.view(blocks, -1)
        self.layers: list[Any] = []
        """What each layer's `forward` is given."""
        first_unit = 0
        starts = accumulate(layout.page_bytes, initial=0)
        for spec, start, size in zip(layout.specs, starts, layout.page_bytes, strict=False):
            if isinstance(spec, AttentionSpec):
                if layout.state_blocks:
                    pages = self._blocks[:, start : start + size]
                else:  # No block is ever moved whole, so a layer's pages may lie together.
                    pages = memory[blocks * start : blocks * (start + size)].view(blocks, size)
                self.layers.append(kernels.attention.attach(spec, pages))
            elif isinstance(spec, DeltaNetSpec):
                place = StateMemory(self._blocks, state_table, first_unit, layout.units_per_block)
                self.layers.append(kernels.recurrent.attach(spec, place))
                first_unit += spec.key_heads
            else:
                self.layers.append(None)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        """The two may overlap: all are read before any is written."""
        words = self._blocks.view(torch.int64)
        words.index_copy_(0, targets.long(), words.index_select(0, sources))

    def clear(self, blocks: Tensor) -> None:
        self._blocks.view(torch.int64).index_fill_(0, blocks.long(), 0)
