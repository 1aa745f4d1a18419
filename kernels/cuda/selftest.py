"""Start-up: compile every kernel that serving can launch, and prove that tiles change no bit.

That tensor cores sum alike under every tile is an observation, not a promise of the hardware, so it
is checked on the user's GPU with the model's own weights.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from replique.kernels.cuda.launch import Launcher
from replique.kernels.cuda.tiles import FIXED, FLOAT32, Tiles

ROWS = 150
"""More than a tile has, and no multiple of one."""
SKIPPED = 3
"""Rows left out of a second run, which moves the others to new places in their tiles."""


@dataclass(slots=True)
class Gpu:
    """What the backend's parts share."""

    launch: Launcher
    dtype: torch.dtype
    tiles: Tiles
    has_fp8_inputs: bool = False
    """Whether any weight takes its inputs in FP8."""

    @property
    def fixed_tiles(self) -> Tiles:
        """The reference of the self-tests, and the fallback where one fails."""
        return FLOAT32 if self.dtype == torch.float32 else FIXED


class Comparison(NamedTuple):
    fault: str
    """What is wrong if the two differ."""
    expected: Tensor
    actual: Tensor


class Inputs:
    """Seeded tensors for the self-tests."""

    def __init__(self, gpu: Gpu, max_rows: int) -> None:
        self.max_rows = max_rows
        self._dtype, self._device = gpu.dtype, gpu.launch.device
        self._generator = torch.Generator(self._device).manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=self._dtype, device=self._device)

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self._device)


class Part:
    """One of the backend's kernel interfaces."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._launch = gpu, gpu.launch

    def self_test(self, inputs: Inputs) -> Iterator[Comparison]:
        """Launch every kernel that the registered specs can reach, in pairs that must agree."""
        raise NotImplementedError


def compile_all(gpu: Gpu, parts: Iterable[Part], max_rows: int) -> None:
    with gpu.launch.rehearsal():
        for part in parts:
            for _ in part.self_test(Inputs(gpu, max_rows)):
                pass


def first_fault(gpu: Gpu, parts: Iterable[Part], max_rows: int) -> str | None:
    for part in parts:
        for fault, expected, actual in part.self_test(Inputs(gpu, max_rows)):
            if not torch.equal(expected.view(torch.uint8), actual.view(torch.uint8)):
                return fault
    return None
