"""LoRA's deltas, and the products that take them."""

import pytest
import torch

from replique.kernels.linear import Activation
from replique.kernels.lora import LoraStack
from tests.support.kernels import (
    Inputs,
    assert_close,
    assert_same_bits,
    exact_linear,
    gains,
    pack,
)

ROWS = 600
SHAPES = {"aligned": ((256, 64, 64), 2304), "odd": ((37, 5), 1100)}
"""The parts' outputs, and the inputs: several of a GPU's segments."""
RANKS = [(16, 3, 8), (0, 20, 1), (33, 0, 0)]


class Case:
    def __init__(self, kernels, shape):
        self.kernels, (self.sizes, self.width) = kernels, SHAPES[shape]
        inputs = Inputs(kernels)
        self.adapters = [
            [
                (inputs.values(rank, self.width, scale=1 / 32), inputs.values(rank, size))
                if rank
                else None
                for rank, size in zip(ranks, self.sizes, strict=False)
            ]
            for ranks in RANKS
        ]
        self.x = inputs.values(ROWS, self.width)
        self.slots = inputs.integers(1 + len(RANKS), ROWS)
        self.stack = self.stack_of(self.adapters)

    def stack_of(self, adapters, rank=33):
        kernels = self.kernels
        stack = LoraStack.empty(
            self.sizes, self.width, len(adapters), rank, kernels.dtype, kernels.device
        )
        for unread in (stack.a, stack.b):
            unread.fill_(torch.nan)
        for slot, parts in enumerate(adapters, 1):
            stack.put(slot, parts)
        return stack

    def delta(self, rows=slice(None)):
        return self.kernels.lora.delta(self.x[rows], self.stack, self.slots[rows])


@pytest.mark.parametrize("shape", SHAPES)
def test_deltas_agree_with_float64_and_are_minus_zero_without_an_adapter(kernels, shape):
    case = Case(kernels, shape)
    deltas = case.delta().split(case.sizes, 1)
    for slot, parts in enumerate([[None] * len(case.sizes), *case.adapters]):
        rows = case.slots == slot
        for part, delta in zip(parts, deltas, strict=True):
            if part is None:
                assert_same_bits(delta[rows], torch.full_like(delta[rows], -0.0))
            elif rows.any():
                a, b = (each.double() for each in part)
                assert_close(delta[rows], case.x[rows].double() @ a.T @ b)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_delta_follows_neither_its_neighbours_nor_its_slot(kernels, shape):
    case = Case(kernels, shape)
    whole = case.delta()
    for rows in (slice(0, 1), slice(7, 8), slice(3, 40), slice(90, 300)):
        assert_same_bits(case.delta(rows), whole[rows])
    roomy = case.stack_of([case.adapters[0], *case.adapters[::-1], case.adapters[0]], rank=64)
    moved = torch.where(case.slots > 0, 5 - case.slots, 0)
    assert_same_bits(kernels.lora.delta(case.x, roomy, moved), whole)
    for slot, parts in enumerate(case.adapters, 1):
        alone = kernels.lora.delta(case.x, case.stack_of([parts]), torch.ones_like(case.slots))
        assert_same_bits(alone[case.slots == slot], whole[case.slots == slot])


WEIGHTS = {
    "dense": lambda inputs: inputs.weight(128, 256, bias=True),
    "odd": lambda inputs: inputs.weight(37, 100),
    "int4": lambda inputs: inputs.weight(128, 256, 4, 64),
    "fp8": lambda inputs: inputs.fp8_weight(128, 256, 128),
}


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_delta_joins_the_sums_and_leaves_other_rows_their_bits(kernels, kind, gated):
    inputs, multiply = Inputs(kernels), kernels.linear.multiply
    parts = [WEIGHTS[kind](inputs) for _ in range(2)]
    ending = {"activation": Activation()} if gated else {"scale": 0.5, "residual": True}
    weight, size = pack(kernels, *parts, **ending), 37 if kind == "odd" else 128
    x = inputs.values(ROWS, weight.inputs)
    residual = None if gated else inputs.values(ROWS, 2 * size)
    delta = inputs.values(ROWS, 2 * size, scale=4)
    delta[::2] = -0.0
    whole = multiply(x, weight, residual, delta)

    assert_same_bits(whole[::2], multiply(x, weight, residual)[::2])
    sums = torch.cat([exact_linear(x, each) for each in parts], 1) + delta.double()
    gate, up = sums.chunk(2, 1)
    expected = torch.nn.functional.silu(gate) * up if gated else sums / 2 + residual.double()
    if kind == "fp8":  # A GPU rounds the inputs to FP8 too.
        assert (whole - expected).abs().max() < 0.05 * expected.abs().max()
    else:
        assert_close(whole, expected, torch.bfloat16)
    for count in (1, 30, 100):
        added = None if gated else residual[:count]
        assert_same_bits(multiply(x[:count], weight, added, delta[:count]), whole[:count])


@pytest.mark.parametrize("width", [256, 4096])
def test_a_norm_that_an_adapter_reads_too_gives_an_fp8_product_the_same_bits(kernels, width):
    inputs = Inputs(kernels)
    weight = pack(kernels, inputs.fp8_weight(128, width, 128))
    stack = LoraStack.empty([128], width, 1, 8, kernels.dtype, kernels.device)
    x, norm = inputs.values(ROWS, width), gains(kernels, inputs.values(width), 1e-5)
    alone, shared = (
        kernels.linear.multiply(kernels.norm.normalize(x, norm, *readers), weight)
        for readers in ([weight], [weight, stack])
    )
    assert_same_bits(shared, alone)
