"""Weights as the matmul kernels read them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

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
    """[outputs, inputs], or int32 [blocks, outputs, 16]: codes, as unpack.py describes."""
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
    """For FP8 tensor cores: fp32 [blocks of inputs, outputs or blocks of them]. `values` is then
    uint8 [outputs, inputs in whole blocks]."""

    @property
    def fp8_inputs(self) -> bool:
        return self.scales is not None

    @property
    def shares_scales(self) -> bool:
        """Whether a block of outputs has one scale."""
        return self.scales is not None and self.scales.shape[1] < self.values.shape[0]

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
        return (*shape, self.epilogue, self.routed, *self.format, self.shares_scales, *optional)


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
    groups = [part.groups for part in parts if part.groups is not None]
    scales = [part.scales for part in parts if part.scales is not None]
    if scales and not all(part.shares_scales for part in parts):
        scales = [
            each.repeat_interleave(p.outputs // each.shape[1], 1)
            for each, p in zip(scales, parts, strict=True)
        ]
    return replace(
        parts[0],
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
        if fp8_cores and weight.fp8_inputs:
            padded = torch.nn.functional.pad(codes, (0, -inputs % FP8_BLOCK))
            return Matrix(padded, inputs, epilogue, bias, scales=own(weight.scales.T))
        groups = own(weight.row_scales().T).view(torch.int32)
        return Matrix(
            _words(codes, 8),
            inputs,
            epilogue,
            bias,
            bits=8,
            group_size=FP8_BLOCK,
            groups=groups,
            e4m3=True,
        )
    scales = weight.scales.to(device)
    if isinstance(weight, Mxfp4Weight):
        padded = scales.new_zeros(len(scales), scales.shape[1] + -scales.shape[1] % 4)
        padded[:, : scales.shape[1]] = scales
        return Matrix(
            _words(weight.codes.to(device), 4),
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
    codes = torch.nn.functional.pad(codes, (0, -inputs % (32 * pairs)))
    # From [output, block, word, pair, thread, half] to [block, output, thread, word, half, pair].
    codes = codes.reshape(outputs, -1, 4, pairs, 4, 2).permute(1, 0, 4, 2, 5, 3)
    if bits == 4:
        codes = codes[..., 0::2] | (codes[..., 1::2] << 4)
    return codes.reshape(len(codes), outputs, -1).contiguous().view(torch.int32)
