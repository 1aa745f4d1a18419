"""`LoraKernels` on a GPU."""

import math
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from replique.kernels.cuda.fp8 import Fp8Rows
from replique.kernels.cuda.launch import aligned, ceil_div
from replique.kernels.cuda.products import compare_tiles
from replique.kernels.cuda.selftest import ROWS, SKIPPED, Comparison, Gpu, Inputs, Part
from replique.kernels.cuda.shrink_expand import RANKS, SEGMENT, expand, shrink
from replique.kernels.cuda.tiles import Tile
from replique.kernels.cuda.weights import Matrix, one_of_each_form
from replique.kernels.lora import LoraStack


class LoraTile(NamedTuple):
    shrink: Tile
    expand: Tile
    ways: int
    """Programs that share the adapters of one tile of rows."""


_FEW_ROWS = 512
"""Up to here, neighbouring rows mostly belong to different sequences."""
_FEW = LoraTile(Tile(32, 0, 256, 4), Tile(32, 256, 0, 1), ways=4)
_MANY = LoraTile(Tile(64, 0, 128, 4), _FEW.expand, ways=1)
_FIXED = LoraTile(Tile(32, 0, 64, 2), Tile(32, 64, 0, 1), ways=2)


class CudaLora(Part):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._stacks: WeakKeyDictionary[Matrix, LoraStack] = WeakKeyDictionary()

    def attach(self, weight: Matrix, stack: LoraStack) -> None:
        self._stacks[weight] = stack

    def delta(
        self, x: Tensor | Fp8Rows, stack: LoraStack, slots: Tensor, tile: LoraTile | None = None
    ) -> Tensor:
        plain = x.values if isinstance(x, Fp8Rows) else aligned(x)
        assert plain is not None
        launch, rows, (_, parts, rank, inputs) = self._launch, len(plain), stack.a.shape
        first, second, ways = tile or self._tile(rows)
        groups, segments = parts * ceil_div(rank, RANKS.value), ceil_div(inputs, SEGMENT.value)
        partials = launch.empty(rows, groups, segments, RANKS.value, dtype=torch.float32)
        out = launch.empty(rows, stack.b.shape[2], dtype=plain.dtype)
        launch(
            shrink,
            (groups * segments, ceil_div(rows, first.rows), ways),
            *(plain, stack.a, stack.ranks, slots, partials, rows, inputs, rank),
            warps=first.warps,
            stages=first.stages,
            PARTS=parts,
            TILE=first,
        )
        column_tiles = sum(ceil_div(size, second.outputs) for size in stack.sizes)
        launch(
            expand,
            (column_tiles, ceil_div(rows, second.rows), ways),
            *(partials, stack.b, stack.starts, stack.ranks, slots, out, rows, out.shape[1], rank),
            warps=second.warps,
            PARTS=parts,
            UNIT=math.gcd(8, *stack.sizes),
            SEGMENTS=segments,
            TILE=second,
        )
        return out

    def self_test(self, inputs: Inputs) -> Iterator[Comparison]:
        for stack in {(each.sizes, each.a.shape): each for each in self._stacks.values()}.values():
            yield from self._compare_slots(stack, inputs)
        for matrix in one_of_each_form(self._stacks):
            yield from compare_tiles(self._gpu, matrix, inputs, adapted=True)

    def _compare_slots(self, shape: LoraStack, inputs: Inputs) -> Iterator[Comparison]:
        """One adapter alone, against the same in two slots by turns under every tile."""
        _, _, rank, width = shape.a.shape
        stack = LoraStack.empty(shape.sizes, width, 2, rank, shape.a.dtype, shape.a.device)
        parts = [(inputs.random(rank, width), inputs.random(rank, size)) for size in shape.sizes]
        for slot in (1, 2):
            stack.put(slot, [(a / width, b) for a, b in parts])
        x, mixed = inputs.random(ROWS, width), 1 + inputs.arange(ROWS - SKIPPED) % 2
        expected = self.delta(x, stack, mixed.new_ones(ROWS), _FIXED)[SKIPPED:]
        for tile in {self._tile(1), self._tile(inputs.max_rows)}:
            fault = f"an adapter's product changes with its slot, or under {tile}"
            yield Comparison(fault, expected, self.delta(x[SKIPPED:], stack, mixed, tile))

    def _tile(self, rows: int) -> LoraTile:
        if self._gpu.tiles is self._gpu.fixed_tiles:
            return _FIXED
        return _FEW if rows <= _FEW_ROWS else _MANY
