"""Seeded inputs for the kernels, and comparisons of their results."""

import dataclasses

import numpy as np
import torch

from replique.kernels.layout import TokenLayout
from replique.kernels.linear import (
    Activation,
    DenseWeight,
    Epilogue,
    Fp8Weight,
    Mxfp4Weight,
    QuantizedWeight,
)
from replique.kernels.norm import NormSpec
from replique.kernels.sampling import LOGIT_BIAS, SAMPLING_ROW

# Of the largest expected value: a few roundings to the dtype, or a long fp32 sum.
TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 2**-17}
E2M1 = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def assert_close(actual, expected, dtype=None):
    assert actual.shape == expected.shape
    error = (actual.cpu().double() - expected.cpu()).abs().max()
    assert error <= TOLERANCES[dtype or actual.dtype] * expected.abs().max().cpu()


def to_bytes(tensor):
    return tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    same = to_bytes(actual) == to_bytes(expected)
    assert same, f"{(actual != expected).sum()} of {actual.numel()} values differ"


class Inputs:
    """Tensors for one backend. They come from raw random bits, so they are the same everywhere."""

    def __init__(self, kernels, seed=0):
        self.kernels = kernels
        self._bits = np.random.PCG64(seed)

    def integers(self, stop, *shape, dtype=torch.int32):
        values = (self._bits.random_raw(shape) % np.uint64(stop)).astype(np.int64)
        return torch.from_numpy(values).to(self.kernels.device, dtype)

    def values(self, *shape, scale=1.0, dtype=None):
        """Uniform between -2 and 2, times `scale`."""
        steps = self.integers(2**24, *shape, dtype=torch.float64)
        return ((steps / 2**22 - 2) * scale).float().to(dtype or self.kernels.dtype)

    def permutation(self, count):
        return self.integers(2**30, count).argsort(stable=True).int()

    def fp8_weight(self, outputs, inputs, block_rows=1, fp8_inputs=True, bias=False, blocks=True):
        codes = self.integers(256, outputs, inputs, dtype=torch.uint8)
        codes[codes % 128 == 127] = 0  # Those two are NaN.
        shape = outputs // block_rows, -(-inputs // 128) if blocks else 1
        scales = 2**-11 * (3 + self.values(*shape, dtype=torch.float32))
        return Fp8Weight(
            codes, scales, block_rows, fp8_inputs, self.values(outputs) if bias else None
        )

    def mxfp4_weight(self, outputs, inputs, bias=False):
        codes = self.integers(16, outputs, inputs, dtype=torch.uint8)
        scales = 119 + self.integers(5, outputs, inputs // 32, dtype=torch.uint8)
        return Mxfp4Weight(codes, scales, self.values(outputs) if bias else None)

    def weight(self, outputs, inputs, bits=None, group_size=None, order=None, bias=False):
        biases = self.values(outputs) if bias else None
        if bits is None:
            return DenseWeight(self.values(outputs, inputs, scale=1 / 16), biases)
        group_size = group_size or inputs
        groups = inputs // group_size
        return QuantizedWeight(
            codes=self.integers(2**bits, outputs, inputs, dtype=torch.uint8),
            scales=self.values(outputs, groups, scale=2.0 ** -(bits + 2)),
            zeros=self.integers(2**bits, outputs, groups, dtype=torch.int16),
            bits=bits,
            group_size=group_size,
            order=order,
            bias=biases,
        )


def pack(kernels, *parts, **epilogue):
    return kernels.linear.pack(parts, Epilogue(**epilogue))


def pack_gated(kernels, gate, up):
    return pack(kernels, gate, up, activation=Activation())


def product(kernels, x, *parts, residual=None, **epilogue):
    weight = pack(kernels, *parts, residual=residual is not None, **epilogue)
    return kernels.linear.multiply(x, weight, residual)


def gated_product(kernels, x, gate, up):
    return kernels.linear.multiply(x, pack_gated(kernels, gate, up))


def gains(kernels, values, epsilon, zero_centered=False):
    return kernels.norm.pack(NormSpec(len(values), epsilon, zero_centered), values)


def kv_cache(kernels, spec, pages, fp8_scales=(1.0, 1.0)):
    """As the middle layer of three, so that a wrong stride shows."""
    size = kernels.attention.page_size * spec.values_per_token * spec.value_bytes(kernels.dtype)
    memory = kernels.allocate(pages * 3 * size).view(pages, 3, size)
    scales = torch.as_tensor(fp8_scales, device=memory.device) if spec.fp8 else None
    return kernels.attention.attach(spec, memory[:, 1], scales)


def slice_outputs(weight, start, stop):
    """One rank's share of a weight."""
    if isinstance(weight, Fp8Weight):
        weight = dataclasses.replace(weight, scales=weight.row_scales(), block_rows=1)
    names = ("values", "codes", "scales", "zeros", "bias")
    tensors = {name: getattr(weight, name, None) for name in names}
    parts = {name: each[start:stop].clone() for name, each in tensors.items() if each is not None}
    return dataclasses.replace(weight, **parts)


def exact_linear(x, weight):
    """`x @ weight.T + bias` in float64, from the definition."""
    x = x.double()
    if isinstance(weight, DenseWeight):
        matrix = weight.values.double()
    elif isinstance(weight, Fp8Weight):
        scales = weight.row_scales().double().repeat_interleave(128, dim=1)[:, : x.shape[1]]
        matrix = weight.codes.view(torch.float8_e4m3fn).double() * scales
    elif isinstance(weight, Mxfp4Weight):
        scales = 2 ** (weight.scales.double() - 127).repeat_interleave(32, dim=1)
        matrix = x.new_tensor(E2M1)[weight.codes.long()] * scales
    else:
        zeros, scales = (
            each.double().repeat_interleave(weight.group_size, dim=1)
            for each in (weight.zeros, weight.scales)
        )
        matrix = (weight.codes.double() - zeros) * scales
        x = x if weight.order is None else x[:, weight.order.long()]
    return x @ matrix.T + (0 if weight.bias is None else weight.bias.double())


def exact_gated(x, gate, up):
    return torch.nn.functional.silu(exact_linear(x, gate)) * exact_linear(x, up)


def token_layout(page_table, singles=(), chunks=()):
    """From (slot, position) for single rows, and (slot, start, stop) for chunks."""
    places, records = list(singles), []
    for slot, start, stop in chunks:
        records.append((len(places), stop - start, slot, start))
        places += [(slot, position) for position in range(start, stop)]
    slots, positions = torch.tensor(places, dtype=torch.int32, device=page_table.device).T
    records = np.array(records, np.int32).reshape(-1, 4)
    return TokenLayout(
        slots.contiguous(), positions.contiguous(), page_table, len(singles), records
    )


def sampling_rows(count, **fields):
    """Records that sample freely at temperature 1, each in its own slot, but for `fields`."""
    rows = np.zeros(count, SAMPLING_ROW)
    defaults = {"mask_row": -1, "temperature": 1, "top_p": 1, "repetition_penalty": 1}
    places = {"seed": np.arange(count), "slot": np.arange(count), "position": 1, "prompt_length": 1}
    for name, value in (defaults | places | fields).items():
        rows[name] = value
    return rows


def sample(kernels, logits, rows, biases=(), history=None, allowed=None, kept=None):
    """Tokens as a NumPy array. `allowed` is the mask table as booleans.

    A list given as `kept` gets the scores that each row was drawn from.
    """
    device = kernels.device
    if history is None:
        shape = (rows["slot"].max() + 1, rows["position"].max() + 1)
        history = torch.zeros(shape, dtype=torch.int32, device=device)
    if allowed is None:
        allowed = np.zeros((1, logits.shape[1]), bool)
    padded = np.pad(allowed, ((0, 0), (0, -allowed.shape[1] % 32)))
    masks = torch.from_numpy(np.packbits(padded, axis=1, bitorder="little").view(np.int32))
    logits = logits.to(device, copy=True).contiguous()
    tokens = kernels.sampling.sample(
        logits,
        rows,
        np.array(list(biases), LOGIT_BIAS),
        history,
        masks.to(device),
        kept is not None,
    )
    if kept is not None:
        kept += logits.cpu()
    assert tokens.dtype == torch.int32
    return tokens.cpu().numpy()
