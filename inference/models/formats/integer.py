"""What the integer formats share: codes in int32 words, with a scale and zero point a group."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from replique.errors import StartupError
from replique.inference.models.files import TensorFiles
from replique.inference.models.formats.format import SUPPORTED, Reader, setting
from replique.inference.models.random_tensors import RandomTensors
from replique.inference.models.weights import Linear, Random
from replique.kernels.linear import QuantizedWeight

GROUP_MULTIPLE = 32
HOST = torch.device("cpu")


@dataclass(frozen=True, slots=True)
class IntegerFormat:
    """The checkpoint's defaults. A layer's own tensors overrule `bits` and `group_size`."""

    method: str
    bits: int
    group_size: int
    """-1 means one group for all inputs."""
    symmetric: bool
    desc_act: bool = False
    zeros_minus_one: bool = False
    """GPTQ's first format stores each zero point less one."""

    def covers(self, linear: Linear) -> bool:
        return True

    def holds(self, files: TensorFiles, linear: Linear) -> bool:
        return f"{linear.name}.qweight" in files

    def row_bytes(self, linear: Linear, dtype: torch.dtype) -> float:
        groups = linear.inputs / self.group_size if self.group_size > 0 else 1
        return linear.inputs * self.bits / 8 + groups * 2 * dtype.itemsize

    def random(
        self, draw: RandomTensors, linear: Linear, rows: slice, product: str
    ) -> QuantizedWeight:
        name, (outputs, inputs) = linear.name, linear.shape
        group_size = math.gcd(self.group_size, inputs) if 0 < self.group_size < inputs else inputs
        groups, middle = (outputs, inputs // group_size), 1 << self.bits - 1
        codes = draw.integers(name, linear.shape, 1, 2 * middle - 1, torch.uint8)[rows].clone()
        spread = 0 if self.symmetric else 1
        zeros = middle + draw.integers(f"{name}.zeros", groups, -spread, spread, torch.int16)[rows]
        step = linear.random.deviation * math.sqrt(3) / middle
        scales = draw.floats(f"{name}.scales", groups, Random(step / 10, mean=step), (rows,))
        order = None
        if self.desc_act and group_size < inputs:
            # Layers that read the same input are ordered alike, as a quantiser leaves them.
            generator = torch.Generator().manual_seed(zlib.crc32(product.encode()))
            order = torch.randperm(inputs, generator=generator).to(codes.device, torch.int32)
        return QuantizedWeight(codes, scales, zeros, self.bits, group_size, order)

    def stored_group_size(self, files: TensorFiles, linear: Linear) -> int:
        groups, inputs = files.length(f"{linear.name}.scales"), linear.inputs
        if groups <= 1:
            return inputs
        powers_of_two = (1 << shift for shift in range(inputs.bit_length()))
        sizes = (self.group_size, *powers_of_two)
        fitting = (size for size in sizes if size > 0 and -(-inputs // size) == groups)
        return next(fitting, -(-inputs // groups))

    def zero_words(self, reader: Reader, linear: Linear, bits: int, groups: int) -> Tensor | None:
        """Of all outputs, so that every rank decides alike. A symmetric file may have none."""
        name = f"{linear.name}.qzeros"
        if self.symmetric and name not in reader.files:
            return None
        shape = (groups, -(-linear.shape[0] * bits // 32))
        return reader.files.read(name, shape, torch.int32, HOST)


def read_common(
    settings: dict[str, Any],
    method: str,
    layout: str,
    layouts: tuple[str, ...],
    widths: tuple[int, ...],
) -> tuple[int, int]:
    """The bits and the group size, if they and the layout can be read."""
    bits = setting(settings, "bits", "w_bit")
    if layout not in layouts or bits not in widths:
        raise StartupError(
            f"{method} at {bits!r} bits in the {layout} format is not supported; {SUPPORTED}."
        )
    for extra in ("rotation", "adapter"):
        if setting(settings, extra):
            raise StartupError(f"{method} with {extra} is not supported; plain {SUPPORTED}.")
    group_size = setting(settings, "group_size", "q_group_size", default=-1)
    check_group_size(group_size)
    return int(bits), int(group_size)


def check_group_size(group_size: int) -> None:
    if group_size != -1 and (group_size <= 0 or group_size % GROUP_MULTIPLE):
        raise StartupError(
            f"A quantization group size of {group_size} is not supported; "
            f"-1 and multiples of {GROUP_MULTIPLE} are."
        )


def input_order(
    reader: Reader, name: str, inputs: int, group_size: int, reordered: bool
) -> Tensor | None:
    """The inputs sorted by group, if the tensor `name` scatters them, as it must if `reordered`."""
    if group_size == inputs or not (reordered or name in reader.files):
        return None
    group_of = reader.files.read(name, (inputs,), torch.int64, HOST)
    in_order = torch.arange(inputs) // group_size
    if group_of.equal(in_order) or (group_of == -1).all():  # compressed-tensors starts from -1.
        return None
    groups, order = group_of.sort(stable=True)
    if groups.equal(in_order):
        return order.to(reader.device, torch.int32)
    if not reordered and not group_of.any():
        return None  # Some exporters leave it unfilled when nothing needs it.
    raise StartupError(
        f"{name} does not put {group_size} inputs in each group; "
        "download or quantise the model again."
    )


def assemble(
    reader: Reader,
    linear: Linear,
    rows: slice,
    codes: Tensor,
    zeros: Tensor | None,
    bits: int,
    group_size: int,
    order: Tensor | None = None,
) -> QuantizedWeight:
    """Add the scales. `zeros` are [groups, all outputs], or None for the middle code."""
    outputs, inputs = linear.shape
    groups = -(-inputs // group_size)
    scales = reader.floats(f"{linear.name}.scales", (groups, outputs), (slice(None), rows))
    if zeros is None:
        zeros = torch.tensor(1 << bits - 1).expand(groups, outputs)
    zeros = zeros[:, rows].to(reader.device, torch.int16)
    return in_whole_groups(linear, codes, scales, zeros, bits, group_size, order)


def in_whole_groups(
    linear: Linear,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor,
    bits: int,
    group_size: int,
    order: Tensor | None,
) -> QuantizedWeight:
    """From scales and zeros of [groups, outputs]. A short last group makes all of them smaller."""
    inputs = linear.inputs
    whole = math.gcd(group_size, inputs)
    if whole != inputs and whole % GROUP_MULTIPLE:
        raise StartupError(
            f"{linear.name} has {inputs} inputs in groups of {group_size}, which is not supported; "
            f"both must be multiples of {GROUP_MULTIPLE}."
        )
    scales, zeros = (
        values.repeat_interleave(group_size // whole, 0)[: inputs // whole].T.contiguous()
        for values in (scales, zeros)
    )
    return QuantizedWeight(codes, scales, zeros, bits, whole, order)


def unpack(words: Tensor, bits: int) -> Tensor:
    """The codes along the last axis. Reading words as bytes leaves no sign to extend."""
    octets = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), -1).flatten(1)
