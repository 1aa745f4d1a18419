"""One rank's cache: a pool of equal blocks, each some layers' pages or a part of a state."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import lcm
from typing import Any

import torch
from torch import Tensor

from replique.inference.models.layers.layer import CacheSpec, PagedCache
from replique.inference.scheduling.caches.window import reserved_pages
from replique.inference.scheduling.plan import Capacity, PageGroup
from replique.kernels.attention import AttentionSpec
from replique.kernels.backend import Kernels
from replique.kernels.recurrent import DeltaNetSpec, StateMemory

_TOLERATED_WASTE = 1 / 16
"""The share of a group's blocks that may stay empty, to have fewer page tables."""


@dataclass(frozen=True, slots=True)
class BlockLayout:
    specs: list[CacheSpec | None]
    """Of each layer."""
    page_size: int
    page_groups: tuple[PageGroup, ...]
    group_layers: tuple[list[int], ...]
    """The layers of each."""
    block_bytes: int
    units_per_block: int
    state_blocks: int
    """What one sequence's recurrent state takes."""

    @classmethod
    def of(cls, specs: list[CacheSpec | None], kernels: Kernels) -> "BlockLayout":
        page_size = kernels.attention.page_size
        layers: dict[tuple[int, int], list[int]] = {}
        multiple = 64
        for index, spec in enumerate(specs):
            if isinstance(spec, AttentionSpec):
                itemsize = spec.value_bytes(kernels.dtype)
                page_bytes = page_size * spec.values_per_token * itemsize
                layers.setdefault((spec.window, page_bytes), []).append(index)
                # Attention addresses the pool in rows of `head_dim`, so a block holds whole rows.
                multiple = lcm(multiple, spec.shape.head_dim * itemsize)
        # Slots need a page table even if no layer attends.
        layers = dict(sorted(layers.items())) or {(0, 1): []}
        states = [spec for spec in specs if isinstance(spec, DeltaNetSpec)]
        unit_bytes = max(map(kernels.recurrent.unit_bytes, states), default=1)
        pages_bytes = _block_bytes([(size, len(each)) for (_, size), each in layers.items()])
        block_bytes = -(-max(pages_bytes, unit_bytes) // multiple) * multiple
        groups = tuple(
            PageGroup(window, size, _blocks_per_page(block_bytes, size, len(each)))
            for (window, size), each in layers.items()
        )
        per_block = block_bytes // unit_bytes
        state_blocks = -(-sum(spec.key_heads for spec in states) // per_block)
        members = tuple(layers.values())
        return cls(specs, page_size, groups, members, block_bytes, per_block, state_blocks)

    @property
    def tables(self) -> int:
        return sum(group.tables for group in self.page_groups)

    def blocks_for(self, tokens: int) -> int:
        """A pool that holds this many tokens in every layer, and one state."""
        return -(-tokens // self.page_size) * self.tables + self.state_blocks

    def capacity(
        self, blocks: int, slots: int, context: int, step_tokens: int, step_drafts: int
    ) -> Capacity:
        pages = -(-context // self.page_size)
        sizes = blocks, self.page_size, slots, step_tokens, step_drafts, pages
        return Capacity(*sizes, self.state_blocks, self.page_groups)

    def blocks_to_run(self, context: int) -> int:
        """The smallest pool in which one sequence can reach this length."""
        pages, blocks = -(-context // self.page_size), self.state_blocks
        for window, _, tables in self.page_groups:
            held = min(pages, reserved_pages(window, self.page_size)) if window else pages
            blocks += tables * held
        return blocks


def _blocks_per_page(block_bytes: int, page_bytes: int, layers: int) -> int:
    return max(1, -(-layers // (block_bytes // page_bytes)))


def _block_bytes(groups: list[tuple[int, int]]) -> int:
    """The largest block that every group fills well, given each one's page size and layer count."""

    def waste(block: int) -> float:
        filled = min(
            size * count / (block * _blocks_per_page(block, size, count)) for size, count in groups
        )
        return max(1 - filled, _TOLERATED_WASTE)

    largest_page = max((size for size, _ in groups), default=0)
    sizes = {size * each for size, count in groups for each in range(1, count + 1)}
    largest_first = sorted((size for size in sizes if size >= largest_page), reverse=True)
    return min(largest_first, key=waste, default=0)


class Cache:
    def __init__(
        self,
        layout: BlockLayout,
        blocks: int,
        kernels: Kernels,
        block_table: Tensor,
        scales: Mapping[int, Tensor] | None = None,
    ) -> None:
        """`block_table` has a row for each slot: its page tables, then its state's blocks.

        `scales` has those of each layer whose pages are FP8, by the layer's index.
        """
        self._memory = kernels.allocate(blocks * layout.block_bytes)
        self._blocks = self._memory.view(blocks, -1)
        self._state_blocks = layout.state_blocks
        self.layers: list[Any] = [None] * len(layout.specs)
        """What each layer's `forward` is given."""
        state_column = block_table.shape[1] - layout.state_blocks
        self._attach_pages(layout, kernels, block_table[:, :state_column], scales or {})
        self._attach_states(layout, kernels, block_table[:, state_column:])

    def prepare(self, copies: Tensor, cleared: Tensor) -> None:
        """Before a step, given its fields of these names."""
        if len(copies):
            for sources, targets in copies.view(-1, 2, self._state_blocks):
                self.copy(sources, targets)
        if len(cleared):
            self.clear(cleared)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        """The two may overlap: all are read before any is written."""
        words = self._blocks.view(torch.int64)
        words.index_copy_(0, targets.long(), words.index_select(0, sources))

    def clear(self, blocks: Tensor) -> None:
        self._blocks.view(torch.int64).index_fill_(0, blocks.long(), 0)

    def _attach_pages(
        self,
        layout: BlockLayout,
        kernels: Kernels,
        page_tables: Tensor,
        scales: Mapping[int, Tensor],
    ) -> None:
        blocks, tables = len(self._blocks), page_tables.chunk(layout.tables, 1)
        # If all groups divide a block alike, none is ever cleared or copied as a whole. Then the
        # pages at one place of every block may lie together.
        sizes = {group.page_bytes for group in layout.page_groups}
        alike = len(sizes) == 1 and not layout.state_blocks
        for group, layers in zip(layout.page_groups, layout.group_layers, strict=True):
            size = group.page_bytes
            for number, index in enumerate(layers):
                table, place = divmod(number, layout.block_bytes // size)
                if alike:
                    pages = self._memory[place * blocks * size :][: blocks * size].view(
                        blocks, size
                    )
                else:
                    pages = self._blocks[:, place * size : (place + 1) * size]
                spec = layout.specs[index]
                assert isinstance(spec, AttentionSpec)
                self.layers[index] = PagedCache(
                    kernels.attention.attach(spec, pages, scales.get(index)), tables[table]
                )
            tables = tables[group.tables :]

    def _attach_states(self, layout: BlockLayout, kernels: Kernels, state_table: Tensor) -> None:
        first_unit = 0
        for index, spec in enumerate(layout.specs):
            if isinstance(spec, DeltaNetSpec):
                place = StateMemory(self._blocks, state_table, first_unit, layout.units_per_block)
                self.layers[index] = kernels.recurrent.attach(spec, place)
                first_unit += spec.key_heads
