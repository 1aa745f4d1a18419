"""GPTQ's and AWQ's packed tensors, read into the one form that the kernels take.

For N outputs, K inputs, G groups and c codes to an int32 word, lowest bits first:

|      | qweight    | qzeros     | scales | g_idx | a word's codes                 |
| GPTQ | [K / c, N] | [G, N / c] | [G, N] | [K]   | in order                       |
| AWQ  | [K, N / c] | [G, N / c] | [G, N] |       | outputs 0, 2, 4, 6, 1, 3, 5, 7 |
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from replique.errors import StartupError
from replique.inference.models.files import TensorFiles
from replique.inference.models.quantization import GROUP_MULTIPLE, SUPPORTED, Quantization
from replique.kernels.interface import DenseWeight, QuantizedWeight, Weight

_HOST = torch.device("cpu")


@dataclass(frozen=True, slots=True)
class QuantizedReader:
    files: TensorFiles
    quantization: Quantization
    dtype: torch.dtype
    device: torch.device

    def read(
        self, name: str, shape: tuple[int, int], rows: slice, bias: Tensor | None
    ) -> QuantizedWeight:
        """The outputs `rows` of the linear layer `name`."""
        outputs, inputs = shape
        bits, group_size = self._bits(name, inputs), self._group_size(name, inputs)
        groups = -(-inputs // group_size)
        columns = (slice(None), rows)
        scales = self.files.read(
            f"{name}.scales", (groups, outputs), self.dtype, self.device, columns
        )
        zeros = self._zeros(name, groups, outputs, bits)[columns].to(self.device, torch.int16)
        if self.quantization.method == "awq":
            codes, order = self._awq_codes(name, shape, rows), None
        else:
            packed_shape = (inputs * bits // 32, outputs)
            words = self.files.read(
                f"{name}.qweight", packed_shape, torch.int32, self.device, columns
            )
            codes, order = _unpack(words.T, bits), self._order(name, inputs, group_size)
            if order is not None:
                codes = codes[:, order]

        # The kernels take whole groups, so a short last group makes all of them smaller.
        whole = math.gcd(group_size, inputs)
        if whole != inputs and whole % GROUP_MULTIPLE:
            raise StartupError(
                f"{name} has {inputs} inputs in groups of {group_size}, which is not supported; "
                f"both must be multiples of {GROUP_MULTIPLE}."
            )
        scales, zeros = (
            values.repeat_interleave(group_size // whole, 0)[: inputs // whole].T.contiguous()
            for values in (scales, zeros)
        )
        return QuantizedWeight(codes, scales, zeros, bits, whole, order, bias)

    def _bits(self, name: str, inputs: int) -> int:
        """GPTQModel may give each layer its own settings. The tensors' shapes show them."""
        if self.quantization.method == "awq":
            return self.quantization.bits
        bits = 32 * self.files.length(f"{name}.qweight") / inputs
        if bits in (2, 3, 5, 6, 7):
            raise StartupError(f"{name} has {bits:.0f} bits, which is not supported; {SUPPORTED}.")
        return int(bits) if bits in (4, 8) else self.quantization.bits

    def _group_size(self, name: str, inputs: int) -> int:
        groups, declared = self.files.length(f"{name}.scales"), self.quantization.group_size
        if groups <= 1:
            return inputs
        powers_of_two = (1 << shift for shift in range(inputs.bit_length()))
        sizes = (declared, *powers_of_two)
        fitting = (size for size in sizes if size > 0 and -(-inputs // size) == groups)
        return next(fitting, -(-inputs // groups))

    def _zeros(self, name: str, groups: int, outputs: int, bits: int) -> Tensor:
        """The true zero points of all outputs, so that every rank judges the same evidence."""
        middle = 1 << bits - 1
        centred = torch.tensor(middle, dtype=torch.uint8).expand(groups, outputs)
        if self.quantization.symmetric and f"{name}.qzeros" not in self.files:
            return centred
        shape = (groups, -(-outputs * bits // 32))
        words = self.files.read(f"{name}.qzeros", shape, torch.int32, _HOST)
        if self.quantization.method == "awq":
            return _in_output_order(_unpack(words, bits))

        # Symmetric files are often labelled with the wrong format, but their zero point is known.
        stored = _unpack(words, bits)[:, :outputs]
        lowest, highest = map(int, stored.aminmax())
        if lowest == highest and (self.quantization.symmetric or lowest in (middle - 1, middle)):
            return centred
        if not self.quantization.zeros_minus_one:
            return stored
        # The ones were taken from whole words, so a zero point of 0 borrowed from its neighbour.
        return _unpack(words + (0x11111111 if bits == 4 else 0x01010101), bits)

    def _awq_codes(self, name: str, shape: tuple[int, int], rows: slice) -> Tensor:
        outputs, inputs = shape
        first, last = rows.start // 8, -(-rows.stop // 8)
        columns = (slice(None), slice(first, last))
        words = self.files.read(
            f"{name}.qweight", (inputs, -(-outputs // 8)), torch.int32, self.device, columns
        )
        codes = _in_output_order(_unpack(words, 4))
        return codes[:, rows.start - 8 * first : rows.stop - 8 * first].T.contiguous()

    def _order(self, name: str, inputs: int, group_size: int) -> Tensor | None:
        """The inputs sorted by group, if `desc_act` scattered them."""
        if group_size == inputs or not (
            self.quantization.desc_act or f"{name}.g_idx" in self.files
        ):
            return None
        group_of = self.files.read(f"{name}.g_idx", (inputs,), torch.int64, _HOST)
        in_order = torch.arange(inputs) // group_size
        if group_of.equal(in_order):
            return None
        groups, order = group_of.sort(stable=True)
        if groups.equal(in_order):
            return order.to(self.device, torch.int32)
        if not self.quantization.desc_act and not group_of.any():
            return None  # Some exporters leave it unfilled when nothing needs it.
        raise StartupError(
            f"{name}.g_idx does not put {group_size} inputs in each group; "
            "download or quantise the model again."
        )


def _unpack(words: Tensor, bits: int) -> Tensor:
    """The codes along the last axis. Reading words as bytes leaves no sign to extend."""
    octets = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), -1).flatten(1)


def _in_output_order(codes: Tensor) -> Tensor:
    """Interleave the even and the odd outputs of each AWQ word."""
    return codes.unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)


def dequantize(weight: Weight) -> DenseWeight:
    if isinstance(weight, DenseWeight):
        return weight
    codes = weight.codes.unflatten(1, (-1, weight.group_size))
    values = ((codes - weight.zeros[..., None]) * weight.scales[..., None]).flatten(1)
    if weight.order is not None:
        values = values[:, weight.order.argsort()]
    return DenseWeight(values, weight.bias)
