"""Seeded random tensors, for benchmarks and tests that have only a config."""

import math
import zlib
from dataclasses import dataclass

import torch
from torch import Tensor

from replique.inference.models.files import Index
from replique.inference.models.weights import Random

VERSION = 1
"""Part of the fingerprint. Raise it when the values change."""

_LEVELS = 127


@dataclass(frozen=True, slots=True)
class RandomTensors:
    """Each tensor is drawn whole from its name's seed and then cut, so all ranks agree."""

    dtype: torch.dtype
    device: torch.device

    def floats(
        self, name: str, shape: tuple[int, ...], random: Random, index: Index = ()
    ) -> Tensor:
        levels = self.integers(name, shape, -_LEVELS, _LEVELS, torch.int8)[index]
        values = levels.to(self.dtype, memory_format=torch.contiguous_format)
        values.mul_(random.deviation * math.sqrt(3) / _LEVELS)
        if random.mean:
            values.add_(random.mean)
        return values if random.gain == 1 else values.mul_(random.gain)

    def integers(
        self, name: str, shape: tuple[int, ...], lowest: int, highest: int, dtype: torch.dtype
    ) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        values = torch.empty(shape, dtype=dtype, device=self.device)
        return values.random_(lowest, highest + 1, generator=generator)
