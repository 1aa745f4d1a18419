"""FP8 products on every backend."""

import itertools

import pytest
import torch

from replique.kernels.experts import Routing
from tests.kernels.test_contract_linear import all_products
from tests.support.kernels import (
    Inputs,
    assert_close,
    assert_same_bits,
    exact_gated,
    exact_linear,
    gains,
    pack,
    pack_gated,
    slice_outputs,
)

ROWS, OUTPUTS = 301, 256
FORMATS = {
    "blocks": {"inputs": 640, "block_rows": 128},
    "channels-ragged-with-bias": {"inputs": 208, "bias": True},
    "weights-only": {"inputs": 208, "block_rows": 128, "fp8_inputs": False},
    "half-blocks": {"inputs": 320, "block_rows": 64},
    "one-scale-for-all-inputs": {"inputs": 384, "block_rows": 128, "blocks": False},
}


class Case:
    def __init__(self, kernels, name):
        inputs, width = Inputs(kernels), FORMATS[name]["inputs"]
        self.weights = [inputs.fp8_weight(OUTPUTS, **FORMATS[name]) for _ in range(2)]
        self.x, self.residual = exact_in_fp8(inputs, ROWS, width), inputs.values(ROWS, OUTPUTS)


def exact_in_fp8(inputs, rows, width):
    """Rows that lose nothing when quantised, with another scale in each block."""
    x = inputs.values(rows, width, scale=200).to(torch.float8_e4m3fn).float()
    x[:, 5::128] = 448
    exponents = inputs.integers(3, rows, -(-width // 128)).repeat_interleave(128, 1)[:, :width]
    return (x / 2 ** (9 + exponents)).to(inputs.kernels.dtype)


@pytest.fixture(params=FORMATS)
def case(request, kernels):
    return Case(kernels, request.param)


def test_products_agree_with_float64(kernels, case):
    plain, added, logits, gated = all_products(kernels, case.x, *case.weights, case.residual)
    exact = exact_linear(case.x, case.weights[0])
    assert_close(plain, exact)
    assert_close(added, case.residual.double() + 0.22 * exact)
    assert_close(logits, 0.125 * exact, kernels.dtype)
    assert_close(gated, exact_gated(case.x, *case.weights))


def test_row_bits_do_not_follow_the_batch_nor_a_broken_neighbour(kernels, case):
    x = Inputs(kernels).values(*case.x.shape)
    x[[1, 20, 299]] = torch.tensor([torch.nan, torch.inf, 0], dtype=x.dtype, device=x.device)[
        :, None
    ]
    whole = all_products(kernels, x, *case.weights, case.residual)
    for start, stop in [(0, 1), (299, 301), (2, 19), (50, 83), (100, 229)]:
        parts = all_products(
            kernels, x[start:stop].clone(), *case.weights, case.residual[start:stop]
        )
        for part, full in zip(parts, whole, strict=True):
            assert part.isfinite().all()
            assert_same_bits(part, full[start:stop])


def test_output_bits_do_not_follow_the_slice(kernels, case):
    whole = all_products(kernels, case.x, *case.weights, case.residual)
    for start, stop in itertools.pairwise([0, 96, OUTPUTS]):
        weights = [slice_outputs(each, start, stop) for each in case.weights]
        parts = all_products(kernels, case.x, *weights, case.residual[:, start:stop])
        for part, full in zip(parts, whole, strict=True):
            assert_same_bits(part, full[:, start:stop])


def test_a_norm_may_quantise_for_its_readers(kernels, case):
    inputs, width = Inputs(kernels), case.x.shape[1]
    x, norm = inputs.values(ROWS, width), gains(kernels, inputs.values(width), 1e-6)
    fp8, dense = pack(kernels, case.weights[0]), pack(kernels, inputs.weight(32, width))
    for readers in ([fp8], [fp8, dense]):
        operand = kernels.norm.normalize(x, norm, *readers)
        for each in readers:
            apart = kernels.linear.multiply(kernels.norm.normalize(x, norm), each)
            assert_close(kernels.linear.multiply(operand, each), apart.double())


def test_an_expert_gives_the_bits_of_its_own_product(kernels):
    inputs, routing = Inputs(kernels), Routing(5, 2, True)
    pairs = [[inputs.fp8_weight(128, 384, 128) for _ in range(2)] for _ in range(5)]
    experts = [pack_gated(kernels, *pair) for pair in pairs]
    stacked, x = kernels.experts.pack(experts, routing), inputs.values(ROWS, 384)
    logits = inputs.values(ROWS, 5, dtype=torch.float32)
    products = torch.stack([kernels.linear.multiply(x, each) for each in experts], 1)
    for rows in (1, ROWS // 15 + 2, ROWS):
        routes = kernels.experts.route(logits[:rows], routing)
        expected = products[torch.arange(rows)[:, None], routes.experts.long()]
        assert_same_bits(kernels.experts.up(x[:rows], routes, stacked), expected.flatten(0, 1))
