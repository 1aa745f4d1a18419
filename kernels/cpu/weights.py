"""Packing weights into panels of 32 outputs, spread over slabs that a product reads front to back.

A panel holds 32 weights for each input. In bf16 and int4, outputs i and i + 16 share a word
or a byte, so that a shift and a mask give two vectors. A quantised panel has, for each group, 32
slopes and 32 offsets in fp32: `weight = code * slope + offset`. An MXFP4 panel has its codes as
int4 does, and 32 bytes of exponents for each block.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from replique.kernels.cpu.activations import job_fields
from replique.kernels.cpu.native import pointer_to, struct_type
from replique.kernels.cpu.panels import PANEL, SLABS, STRIP
from replique.kernels.cpu.vectors import BFLOAT16, E2M1, E4M3, E4M3_UNIT, INT4, INT8, KINDS, LANES
from replique.kernels.linear import (
    FP8_BLOCK,
    DenseWeight,
    Epilogue,
    Fp8Weight,
    Mxfp4Weight,
    QuantizedWeight,
    Weight,
)

_SLAB_SKEW = 512
_ROWS_AT_A_TIME = 32 * PANEL
"""Of a dense weight, so that packing needs no third copy of an embedding of several GiB."""


class Panels(NamedTuple):
    """A packed matrix, as compiled code sees it. An absent part has address 0."""

    kind: int
    values: int
    slab_bytes: int
    panel_bytes: int
    """What a panel takes of each slab."""
    scales: int
    panel_scale_bytes: int
    group_strips: int
    order: int
    bias: int


panels_at = pointer_to(struct_type(Panels))


@dataclass(frozen=True, slots=True)
class Segment:
    """Outputs that one job computes."""

    table: Tensor
    """int64 [experts, matrices, fields of `Panels`]. A gated weight has two matrices."""
    outputs: int
    memory: tuple[Tensor, ...]
    """What the table points to."""


@dataclass(frozen=True, slots=True)
class PackedWeight:
    segments: tuple[Segment, ...]
    """Side by side. There are several only if the parts differ in format or input order."""
    inputs: int
    outputs: int
    epilogue: Epilogue
    ending: tuple[int, float, float]
    """The epilogue's part of each job."""

    @property
    def matrices(self) -> int:
        return 2 if self.epilogue.activation else 1


def pack(parts: Sequence[Weight], epilogue: Epilogue, dtype: torch.dtype) -> PackedWeight:
    if epilogue.activation:
        return _pack_gated(parts, epilogue, dtype)
    runs = [[parts[0]]]
    for part in parts[1:]:
        if _same_format(runs[-1][0], part) and _same_order(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    segments = []
    for run in runs:
        memory: list[Tensor] = []
        table = torch.tensor([[_pack_panels(run, dtype, memory)]])
        segments.append(Segment(table, sum(len(_matrix(part)) for part in run), tuple(memory)))
    outputs = sum(segment.outputs for segment in segments)
    return PackedWeight(
        tuple(segments), _shared_inputs(parts), outputs, epilogue, job_fields(epilogue)
    )


def _pack_gated(parts: Sequence[Weight], epilogue: Epilogue, dtype: torch.dtype) -> PackedWeight:
    gate, up = parts
    outputs = len(_matrix(gate))
    if len(_matrix(up)) != outputs:
        raise ValueError(f"the gate has {outputs} outputs, but up has {len(_matrix(up))}")
    memory: list[Tensor] = []
    first, second = (_pack_panels([part], dtype, memory) for part in (gate, up))
    if _same_order(gate, up):
        second = second._replace(order=first.order)  # Lets them share their tiles.
    segment = Segment(torch.tensor([[first, second]]), outputs, tuple(memory))
    return PackedWeight((segment,), _shared_inputs(parts), outputs, epilogue, job_fields(epilogue))


def pack_experts(experts: Sequence[PackedWeight]) -> PackedWeight:
    """Join the experts' tables. Their panels stay where they are."""
    first = experts[0]
    shapes = {(len(each.segments), each.inputs, each.outputs, each.epilogue) for each in experts}
    if shapes != {(1, first.inputs, first.outputs, first.epilogue)}:
        raise ValueError("experts must have one shape, and each a single format")
    segments = [expert.segments[0] for expert in experts]
    table = torch.cat([segment.table for segment in segments])
    memory = tuple(tensor for segment in segments for tensor in segment.memory)
    stacked = Segment(table, first.outputs, memory)
    return replace(first, segments=(stacked,))


def _matrix(weight: Weight) -> Tensor:
    return weight.values if isinstance(weight, DenseWeight) else weight.codes


def _shared_inputs(parts: Sequence[Weight]) -> int:
    widths = {_matrix(part).shape[1] for part in parts}
    if len(widths) != 1:
        raise ValueError(f"the parts of a weight differ in their inputs: {sorted(widths)}")
    return widths.pop()


def _same_format(left: Weight, right: Weight) -> bool:
    if isinstance(left, QuantizedWeight) and isinstance(right, QuantizedWeight):
        return (left.bits, left.group_size) == (right.bits, right.group_size)
    return type(left) is type(right)


def _same_order(left: Weight, right: Weight) -> bool:
    first, second = (getattr(weight, "order", None) for weight in (left, right))
    if first is None or second is None:
        return first is second
    return torch.equal(first, second)


def _pack_panels(parts: Sequence[Weight], dtype: torch.dtype, memory: list[Tensor]) -> Panels:
    """Pack parts of one format, and add what must stay alive to `memory`."""

    def keep(tensor: Tensor) -> int:
        memory.append(tensor)
        return tensor.data_ptr()

    def place(slabs: Tensor) -> tuple[int, int, int]:
        return keep(slabs), slabs.stride(0), slabs.stride(1)

    bias = 0
    if any(part.bias is not None for part in parts):
        biases = [torch.zeros(len(_matrix(p))) if p.bias is None else p.bias.float() for p in parts]
        bias = keep(_to_panels([values[:, None] for values in biases]))
    if fp8 := [part for part in parts if isinstance(part, Fp8Weight)]:
        slopes = [E4M3_UNIT * part.row_scales() for part in fp8]
        scales = _to_panels([torch.stack([each, 0 * each], 2).flatten(1) for each in slopes])
        slabs = place(_to_slabs(_to_panels([part.codes for part in fp8])))
        return Panels(E4M3, *slabs, keep(scales), scales[0].nbytes, FP8_BLOCK // STRIP, 0, bias)
    if mxfp4 := [part for part in parts if isinstance(part, Mxfp4Weight)]:
        scales = _to_panels([part.scales for part in mxfp4])
        slabs = place(_to_slabs(_two_to_a_byte(_to_panels([part.codes for part in mxfp4]))))
        return Panels(E2M1, *slabs, keep(scales), scales[0].nbytes, 1, 0, bias)
    quantized = [part for part in parts if isinstance(part, QuantizedWeight)]
    if not quantized:
        slabs = place(_dense_slabs([_matrix(part).to(dtype) for part in parts]))
        return Panels(KINDS[dtype], *slabs, 0, 0, 1, 0, bias)

    first = quantized[0]
    _check_quantized(first)
    codes = _to_panels([part.codes for part in quantized])
    kind = INT4 if first.bits == 4 else INT8
    if kind == INT4:
        codes = _two_to_a_byte(codes)
    scales = _to_panels([_slopes_and_offsets(part) for part in quantized])
    return Panels(
        kind,
        *place(_to_slabs(codes)),
        scales=keep(scales),
        panel_scale_bytes=scales[0].nbytes,
        group_strips=-(-first.group_size // STRIP),
        order=0 if first.order is None else keep(first.order.to(torch.int32).clone()),
        bias=bias,
    )


def _two_to_a_byte(panels: Tensor) -> Tensor:
    codes = panels.numpy()
    return torch.from_numpy(codes[..., :LANES] | codes[..., LANES:] << 4)


def _check_quantized(weight: QuantizedWeight) -> None:
    inputs, size = weight.codes.shape[1], weight.group_size
    if weight.bits not in (4, 8):
        raise ValueError(f"weights of {weight.bits} bits are not supported; 4 and 8 are")
    if (size % STRIP and size != inputs) or weight.scales.shape[1] != -(-inputs // size):
        raise ValueError(f"{weight.scales.shape[1]} groups of {size} do not fit {inputs} inputs")
    order = weight.order
    if order is not None and not np.array_equal(np.sort(order.numpy()), np.arange(inputs)):
        raise ValueError(f"the input order is not a permutation of {inputs} inputs")


def _slopes_and_offsets(weight: QuantizedWeight) -> Tensor:
    """[N, 2 * groups]. With 16-bit scales, the fused multiply-add of these is exact."""
    slopes = weight.scales.float()
    return torch.stack([slopes, -slopes * weight.zeros], dim=2).flatten(1)


def _as_integers(tensor: Tensor) -> NDArray[np.integer]:
    same_size = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()]
    return tensor.detach().view(same_size).numpy()


def _joined(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    values = np.concatenate([_as_integers(part) for part in parts])
    return torch.from_numpy(values).view(parts[0].dtype)


def _to_panels(parts: Sequence[Tensor], paired: bool = False) -> Tensor:
    """[N, K] parts as [panels, K, 32], padded with zeros.

    NumPy does the copying, because torch's threads would spin between the many small calls.
    """
    matrix = _as_integers(_joined(parts))
    outputs, inputs = matrix.shape
    whole = outputs // PANEL
    result = torch.empty(-(-outputs // PANEL), inputs, PANEL, dtype=parts[0].dtype)
    panels = _as_integers(result)
    rest = np.pad(matrix[whole * PANEL :], ((0, -outputs % PANEL), (0, 0)))
    for source, target in ((matrix[: whole * PANEL], panels[:whole]), (rest, panels[whole:])):
        halves = source.reshape(len(target), 2, LANES, inputs)
        for half in range(2):
            columns = slice(half, None, 2) if paired else slice(half * LANES, (half + 1) * LANES)
            target[..., columns] = halves[:, half].transpose(0, 2, 1)
    return result


def _to_slabs(panels: Tensor) -> Tensor:
    """[panels, K, 32] as bytes [8, panels, K / 8, bytes of one input]."""
    slabs = _empty_slabs(*panels.view(torch.uint8).shape)
    _fill_slabs(slabs, panels)
    return slabs


def _dense_slabs(parts: Sequence[Tensor]) -> Tensor:
    matrix = _joined(parts)
    (outputs, inputs), paired = matrix.shape, matrix.dtype is torch.bfloat16
    slabs = _empty_slabs(-(-outputs // PANEL), inputs, PANEL * matrix.element_size())
    for first in range(0, outputs, _ROWS_AT_A_TIME):
        panels = _to_panels([matrix[first : first + _ROWS_AT_A_TIME]], paired)
        _fill_slabs(slabs[:, first // PANEL :], panels)
    return slabs


def _empty_slabs(count: int, inputs: int, step_bytes: int) -> Tensor:
    shape = (count, -(-inputs // SLABS), step_bytes)
    size = math.prod(shape)
    # Slabs start at different offsets in a page, or they would compete for the same cache sets.
    stride = size + (_SLAB_SKEW - size) % 4096
    return torch.empty(SLABS, stride, dtype=torch.uint8)[:, :size].unflatten(1, shape)


def _fill_slabs(slabs: Tensor, panels: Tensor) -> None:
    steps = panels.view(torch.uint8).numpy()
    for number, slab in enumerate(slabs.numpy()):
        part = steps[:, number::SLABS]
        slab[: len(part), : part.shape[1]] = part


def unpack(weight: PackedWeight, expert: int, dtype: torch.dtype) -> DenseWeight:
    """The inverse of `pack`, for dense parts."""
    (segment,) = weight.segments
    memory = {tensor.data_ptr(): tensor for tensor in segment.memory}
    values, biases = [], []
    for matrix in map(Panels._make, segment.table[expert].tolist()):
        steps = memory[matrix.values].permute(1, 2, 0, 3).flatten(1, 2)[:, : weight.inputs]
        panels = steps.contiguous().view(dtype)
        if matrix.kind == BFLOAT16:
            panels = panels.unflatten(2, (LANES, 2)).transpose(2, 3).flatten(2)
        values.append(panels.transpose(1, 2).flatten(0, 1)[: segment.outputs])
        if matrix.bias:
            biases.append(memory[matrix.bias].flatten()[: segment.outputs])
    return DenseWeight(torch.cat(values), torch.cat(biases) if biases else None)
