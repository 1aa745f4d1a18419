"""Plain floating-point weights: every layer that no other format holds."""

import torch

from replique.inference.models.formats import mxfp4
from replique.inference.models.formats.format import Reader
from replique.inference.models.random_tensors import RandomTensors
from replique.inference.models.weights import Linear
from replique.kernels.linear import FP8_BLOCK, DenseWeight, Fp8Weight, Mxfp4Weight, Weight


def read(reader: Reader, linear: Linear, rows: slice) -> DenseWeight:
    if (stack := linear.stacked_in) and stack.transposed:
        return DenseWeight(reader.floats(*stack.transposed_place(rows)).T.contiguous())
    return DenseWeight(reader.floats(*linear.stored_in(reader.files, rows)))


def random(draw: RandomTensors, linear: Linear, rows: slice) -> DenseWeight:
    return DenseWeight(draw.floats(linear.name, linear.shape, linear.random, (rows,)))


def dequantize(weight: Weight, dtype: torch.dtype) -> DenseWeight:
    if isinstance(weight, DenseWeight):
        return weight
    if isinstance(weight, Mxfp4Weight):
        return DenseWeight(mxfp4.values(weight).to(dtype), weight.bias)
    if isinstance(weight, Fp8Weight):
        scales = weight.row_scales().repeat_interleave(FP8_BLOCK, 1)[:, : weight.codes.shape[1]]
        values = weight.codes.view(torch.float8_e4m3fn).float() * scales
        return DenseWeight(values.to(dtype), weight.bias)
    codes = weight.codes.unflatten(1, (-1, weight.group_size))
    values = ((codes - weight.zeros[..., None]) * weight.scales[..., None]).flatten(1)
    if weight.order is not None:
        values = values[:, weight.order.argsort()]
    return DenseWeight(values, weight.bias)
