"""MXFP4 experts, as gpt-oss ships them. For E experts of N outputs and K inputs, both in uint8:

NAME_blocks [E, N, K / 32, 16] has two E2M1 codes to a byte, the earlier input in the low half.
NAME_scales [E, N, K / 32] has each block's power of two, plus 127.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from replique.errors import StartupError
from replique.inference.models.files import TensorFiles, TensorNames
from replique.inference.models.formats.format import Reader
from replique.inference.models.formats.integer import HOST, unpack
from replique.inference.models.random_tensors import RandomTensors
from replique.inference.models.weights import Linear
from replique.kernels.linear import MXFP4_BLOCK, MXFP4_LARGEST_SCALE, Mxfp4Weight

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_BIAS = 127
_RANDOM_DEVIATION = 3.9
"""Of codes drawn evenly, times scales of 1/2, 1 and 2."""


@dataclass(frozen=True, slots=True)
class Mxfp4:
    method: str = "mxfp4"

    @classmethod
    def parse(cls, settings: dict[str, Any], names: TensorNames) -> "Mxfp4":
        return cls()

    def covers(self, linear: Linear) -> bool:
        """Only gpt-oss stacks its experts this way, and transformers quantises nothing else."""
        return linear.stacked_in is not None and linear.stacked_in.transposed

    def holds(self, files: TensorFiles, linear: Linear) -> bool:
        return linear.stacked_in is not None and f"{linear.stacked_in.name}_blocks" in files

    def row_bytes(self, linear: Linear, dtype: torch.dtype) -> float:
        return _blocks(linear) * (MXFP4_BLOCK / 2 + 1)

    def read(self, reader: Reader, linear: Linear, rows: slice) -> Mxfp4Weight:
        stack, files = linear.stacked_in, reader.files
        assert stack is not None
        shape, index = (*stack.shape[:2], _blocks(linear)), stack.index(rows)
        scales = files.read(f"{stack.name}_scales", shape, torch.uint8, HOST, index)
        if scales.numpy().max() > MXFP4_LARGEST_SCALE:
            raise StartupError(
                f"{stack.name}_scales in {files.folder} has a scale that is NaN or nearly "
                "infinite; download the model again."
            )
        name, shape_of_codes = f"{stack.name}_blocks", (*shape, MXFP4_BLOCK // 2)
        codes = files.read(name, shape_of_codes, torch.uint8, reader.device, index)
        return Mxfp4Weight(unpack(codes, 4), scales.to(reader.device))

    def random(self, draw: RandomTensors, linear: Linear, rows: slice, product: str) -> Mxfp4Weight:
        middle = _BIAS + round(math.log2(linear.random.deviation / _RANDOM_DEVIATION))
        shape = (linear.shape[0], _blocks(linear))
        codes = draw.integers(linear.name, linear.shape, 0, 15, torch.uint8)
        scales = draw.integers(f"{linear.name}.scales", shape, middle - 1, middle + 1, torch.uint8)
        return Mxfp4Weight(codes[rows].clone(), scales[rows].clone())


def values(weight: Mxfp4Weight) -> torch.Tensor:
    """fp32 [N, K]"""
    table = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)]).to(weight.codes.device)
    exponents = (weight.scales.int() - _BIAS).repeat_interleave(MXFP4_BLOCK, 1)
    return table[weight.codes.long()].ldexp(exponents)


def _blocks(linear: Linear) -> int:
    if linear.inputs % MXFP4_BLOCK:
        raise StartupError(
            f"{linear.name} has {linear.inputs} inputs, but MXFP4 needs a multiple of "
            f"{MXFP4_BLOCK}; use the config that belongs to these weights."
        )
    return linear.inputs // MXFP4_BLOCK
