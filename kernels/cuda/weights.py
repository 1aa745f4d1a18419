"""Weights as the matmul kernels read them."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from replique.kernels.cuda.launch import ALIGNMENT, ceil_div
from replique.kernels.cuda.unpack import E2M1_PLACES
from replique.kernels.linear import (
    FP8_BLOCK,
    MXFP4_BLOCK,
    DenseWeight,
    Epilogue,
    Fp8Weight,
    Mxfp4Weight,
    Weight,
)


@dataclass(frozen=True, eq=False)
class Matrix:
    """What one launch multiplies by. Experts are stacked along the outputs."""

    values: Tensor
    """[outputs, inputs], or int32 [blocks, outputs, words]: codes, as unpack.py describes."""
    inputs: int
    epilogue: Epilogue
    bias: Tensor | None = None
    routed: bool = False
    experts: int = 1
    bits: int = 0
    """0 for a dense weight."""
    group_size: int = 0
    groups: Tensor | None = None
    """[groups, outputs]: a scale and a zero point, side by side in one integer."""
    order: Tensor | None = None
    """[experts, inputs]: the input that each column multiplies."""
    e4m3: bool = False
    """Whether the codes are FP8. `groups` then holds the bits of fp32 scales."""
    e2m1: bool = False
    """Whether they are MXFP4. A group is then four blocks, with the byte of each one's scale."""
    scales: Tensor | None = None
    """For FP8 tensor cores: fp32 [groups, outputs]. `values` is then uint8, in aligned rows."""
    scale_rows: int = 1
    """Outputs of one part that share a column of `scales` or `groups`."""

    @property
    def fp8_inputs(self) -> bool:
        return self.scales is not None

    @property
    def shares_scales(self) -> bool:
        """Whether a block of outputs has one scale."""
        return self.fp8_inputs and self.scale_rows == FP8_BLOCK

    @property
    def scale_stride(self) -> int:
        """From the `scales` of one block of inputs to the next one's."""
        assert self.scales is not None
        return self.scales.stride(0) if len(self.scales) > 1 else 0

    @property
    def format(self) -> tuple[object, ...]:
        return self.bits, self.group_size, self.e4m3, self.e2m1, self.fp8_inputs

    @property
    def outputs(self) -> int:
        """Of one expert, with gate and up counted apart."""
        return self.values.shape[-2] // self.experts

    @property
    def gated(self) -> bool:
        """Gate and up rows then alternate, so that one thread holds both halves of a result."""
        return self.epilogue.activation is not None

    @property
    def form(self) -> tuple[object, ...]:
        """Matrices of one form run the same kernels."""
        optional = (self.bias is None, self.order is None)
        shape = (self.outputs, self.inputs, self.experts)
        return (*shape, self.epilogue, self.routed, *self.format, self.scale_rows, *optional)


def one_of_each_form(matrices: Iterable[Matrix]) -> list[Matrix]:
    return list({matrix.form: matrix for matrix in matrices}.values())


def pack(
    parts: Sequence[Weight], epilogue: Epilogue, device: torch.device, fp8_cores: bool
) -> Matrix:
    matrices = [_matrix(part, epilogue, device, fp8_cores) for part in parts]
    if not all(_share_a_launch(matrices[0], other) for other in matrices[1:]):
        raise ValueError("the parts of a weight must share one format and one input order")
    return _join(matrices, alternate=matrices[0].gated)


def stack(experts: Sequence[Matrix]) -> Matrix:
    first = experts[0]
    if any(each.format != first.format for each in experts):
        raise ValueError("the experts of a layer must share one quantisation format")
    order = None
    if any(expert.order is not None for expert in experts):
        plain = torch.arange(first.inputs, dtype=torch.int32, device=first.values.device)[None]
        order = torch.cat([plain if each.order is None else each.order for each in experts])
    joined = _join(experts, alternate=False)
    return replace(joined, experts=len(experts), routed=True, order=order)


def _share_a_launch(first: Matrix, second: Matrix) -> bool:
    if first.format != second.format:
        return False
    if first.order is None or second.order is None:
        return first.order is second.order
    return torch.equal(first.order, second.order)


def _join(parts: Sequence[Matrix], alternate: bool) -> Matrix:
    def join(tensors: list[Tensor], axis: int = 0) -> Tensor:
        if alternate:
            return torch.stack(tensors, axis + 1).flatten(axis, axis + 1)
        return torch.cat(tensors, axis)

    if len(parts) == 1:
        return parts[0]
    biases = [part.bias for part in parts if part.bias is not None]
    if biases:
        biases = [biases[0].new_zeros(p.outputs) if p.bias is None else p.bias for p in parts]
    scale_rows = min(part.scale_rows for part in parts)

    def repeated(columns: Tensor, part: Matrix) -> Tensor:
        repeats = part.scale_rows // scale_rows
        return columns if repeats == 1 else columns.repeat_interleave(repeats, 1)

    groups = [repeated(part.groups, part) for part in parts if part.groups is not None]
    scales = [repeated(part.scales, part) for part in parts if part.scales is not None]
    return replace(
        parts[0],
        scale_rows=scale_rows,
        scales=join(scales, axis=1) if scales else None,
        values=join([part.values for part in parts], axis=1 if groups else 0),
        bias=join(biases) if biases else None,
        groups=join(groups, axis=1) if groups else None,
    )


def _matrix(weight: Weight, epilogue: Epilogue, device: torch.device, fp8_cores: bool) -> Matrix:
    def own(tensor: Tensor) -> Tensor:
        return tensor.to(device, copy=True, memory_format=torch.contiguous_format)

    bias = None if weight.bias is None else own(weight.bias).float()
    if isinstance(weight, DenseWeight):
        return Matrix(own(weight.values), weight.values.shape[1], epilogue, bias)
    if isinstance(weight, Fp8Weight):
        codes, inputs = weight.codes.to(device), weight.codes.shape[1]
        scales, rows = own(weight.scales.T), weight.block_rows
        size = FP8_BLOCK if len(scales) > 1 else inputs
        matrix = Matrix(codes, inputs, epilogue, bias, group_size=size, scale_rows=rows)
        if fp8_cores and weight.fp8_inputs:
            padded = torch.nn.functional.pad(codes, (0, -inputs % ALIGNMENT))
            return replace(matrix, values=padded, scales=scales)
        groups = scales.view(torch.int32)
        return replace(matrix, values=_words(codes, 8), bits=8, groups=groups, e4m3=True)
    scales = weight.scales.to(device)
    if isinstance(weight, Mxfp4Weight):
        padded = scales.new_zeros(len(scales), scales.shape[1] + -scales.shape[1] % 4)
        padded[:, : scales.shape[1]] = scales + 14  # unpack.py has the values over 2**14.
        return Matrix(
            _scatter_e2m1(_words(weight.codes.to(device), 4)),
            weight.codes.shape[1],
            epilogue,
            bias,
            bits=4,
            group_size=4 * MXFP4_BLOCK,
            groups=own(padded.view(torch.int32).T),
            e2m1=True,
        )
    pairs = torch.stack([scales.T, weight.zeros.to(device, scales.dtype).T], -1).contiguous()
    return Matrix(
        _words(weight.codes.to(device), weight.bits),
        weight.codes.shape[1],
        epilogue,
        bias,
        bits=weight.bits,
        group_size=weight.group_size,
        groups=pairs.view(torch.int32 if scales.itemsize == 2 else torch.int64).squeeze(-1),
        order=None if weight.order is None else own(weight.order)[None],
    )


def _words(codes: Tensor, bits: int) -> Tensor:
    outputs, inputs = codes.shape
    pairs = 16 // bits
    codes = torch.nn.functional.pad(codes, (0, -inputs % (8 * pairs)))
    words = math.gcd(ceil_div(inputs, 8 * pairs), 4)  # A thread's, in blocks that leave no padding.
    # From [output, block, word, pair, thread, half] to [block, output, thread, word, half, pair].
    codes = codes.reshape(outputs, -1, words, pairs, 4, 2).permute(1, 0, 4, 2, 5, 3)
    if bits == 4:
        codes = codes[..., 0::2] | (codes[..., 1::2] << 4)
    return codes.reshape(len(codes), outputs, -1).contiguous().view(torch.int32)


def _scatter_e2m1(words: Tensor) -> Tensor:
    halves = words.view(torch.uint16).int()
    return _e2m1_halves(words.device)[halves].view(torch.int32)


@cache
def _e2m1_halves(device: torch.device) -> Tensor:
    """Each 16 bits of four codes, with those bits moved to `E2M1_PLACES`."""
    halves = torch.arange(1 << 16)
    places = itertools.chain.from_iterable(E2M1_PLACES)
    moved = torch.stack([(halves >> bit & 1) << place for bit, place in enumerate(places)]).sum(0)
    return moved.to(torch.int16).to(device)
