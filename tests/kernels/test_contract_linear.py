"""Products, norms and embeddings on every backend: close to float64, and the same bits anywhere."""

import itertools
from functools import partial

import pytest
import torch

from replique.kernels.linear import Activation
from replique.kernels.norm import NormSpec
from tests.support.kernels import (
    Inputs,
    assert_close,
    assert_same_bits,
    exact_gated,
    exact_linear,
    gains,
    gated_product,
    pack,
    product,
    slice_outputs,
)

# Few shapes, as each costs a GPU some compiles. None is a whole number of tiles.
ROWS, OUTPUTS = 301, 203
FORMATS = {
    "dense": {"inputs": 1152},
    "dense-odd-with-bias": {"inputs": 171, "bias": True},
    "int4": {"inputs": 1152, "bits": 4, "group_size": 128},
    "int4-reordered-with-bias": {"inputs": 160, "bits": 4, "group_size": 32, "bias": True},
    "int8-one-group": {"inputs": 160, "bits": 8},
    "mxfp4-with-bias": {"inputs": 416, "bias": True},
}
ROW_RANGES = [(0, 1), (300, 301), (5, 7), (7, 10), (10, 17), (3, 16), (50, 83), (100, 229)]


class Case:
    def __init__(self, kernels, name):
        inputs, options = Inputs(kernels), FORMATS[name]
        order = inputs.permutation(options["inputs"]) if "reordered" in name else None
        draw = inputs.mxfp4_weight if "mxfp4" in name else partial(inputs.weight, order=order)
        self.weight, self.other = draw(OUTPUTS, **options), draw(OUTPUTS, **options)
        self.x = inputs.values(ROWS, options["inputs"])
        self.residual = inputs.values(ROWS, OUTPUTS)


@pytest.fixture(params=FORMATS)
def case(request, kernels):
    return Case(kernels, request.param)


def all_products(kernels, x, weight, other, residual):
    return [
        product(kernels, x, weight),
        product(kernels, x, weight, residual=residual, scale=0.22),
        product(kernels, x, weight, scale=0.125, float32=True),
        gated_product(kernels, x, weight, other),
    ]


def test_products_agree_with_float64(kernels, case):
    plain, added, logits, gated = all_products(
        kernels, case.x, case.weight, case.other, case.residual
    )
    exact = exact_linear(case.x, case.weight)
    assert (plain.dtype, logits.dtype) == (kernels.dtype, torch.float32)
    assert_close(plain, exact)
    assert_close(added, case.residual.double() + 0.22 * exact)
    # A backend may round dequantised weights to the model's dtype.
    assert_close(logits, 0.125 * exact, kernels.dtype if hasattr(case.weight, "codes") else None)
    assert_close(gated, exact_gated(case.x, case.weight, case.other))


def test_row_bits_do_not_follow_the_batch(kernels, case):
    whole = all_products(kernels, case.x, case.weight, case.other, case.residual)
    for start, stop in ROW_RANGES:
        x, residual = case.x[start:stop].clone(), case.residual[start:stop].clone()
        parts = all_products(kernels, x, case.weight, case.other, residual)
        for part, full in zip(parts, whole, strict=True):
            assert_same_bits(part, full[start:stop])


def test_output_bits_do_not_follow_the_slice(kernels, case):
    whole = all_products(kernels, case.x, case.weight, case.other, case.residual)
    for start, stop in itertools.pairwise([0, 51, OUTPUTS]):
        weight, other = (slice_outputs(each, start, stop) for each in (case.weight, case.other))
        parts = all_products(kernels, case.x, weight, other, case.residual[:, start:stop])
        for part, full in zip(parts, whole, strict=True):
            assert_same_bits(part, full[:, start:stop])


def test_packed_parts_lie_side_by_side(kernels, case):
    parts = [slice_outputs(case.weight, *ends) for ends in itertools.pairwise([0, 70, 75, OUTPUTS])]
    assert_same_bits(
        product(kernels, case.x, *parts),
        product(kernels, case.x, case.weight),
    )


def test_a_broken_row_leaves_its_neighbours_alone(kernels, case):
    broken = case.x.clone()
    broken[1::2] = torch.nan
    result = product(kernels, broken, case.weight)
    assert result[1::2].isnan().all()
    assert_same_bits(result[::2], product(kernels, case.x, case.weight)[::2])


def test_extreme_gates_stay_finite(kernels):
    case = Case(kernels, "dense-odd-with-bias")
    case.weight.bias[:4] = torch.tensor([-3000.0, -100, 100, 1000])
    result = gated_product(kernels, case.x, case.weight, case.other)
    assert_close(result, exact_gated(case.x, case.weight, case.other))


def test_other_endings_agree_with_float64_in_any_batch(kernels):
    case, gelu = Case(kernels, "dense-odd-with-bias"), Activation("gelu")
    case.weight.bias[:4] = torch.tensor([-3000.0, -100, 100, 1000])
    parts = case.weight, case.other

    def run(rows):
        x, other = case.x[rows].clone(), case.residual[rows].clone()
        return [
            product(kernels, x, *parts, activation=gelu),
            product(kernels, x, *parts, activation=Activation("clamped", 1.5)),
            product(kernels, x, case.weight, residual=other, scale=0.5, gating=gelu),
            product(kernels, x, case.weight, scale=0.5, soft_cap=3.0, float32=True),
        ]

    gate, up = (exact_linear(case.x, each) for each in parts)
    exact_gelu, held = partial(torch.nn.functional.gelu, approximate="tanh"), gate.clamp(max=1.5)
    expected = [
        exact_gelu(gate) * up,
        held * (1.702 * held).sigmoid() * (up.clamp(-1.5, 1.5) + 1),
        exact_gelu(gate / 2) * case.residual,
        3 * (gate / 6).tanh(),
    ]
    for result, exact, alone in zip(run(slice(None)), expected, run(slice(2, 3)), strict=True):
        for columns in (
            slice(4),
            slice(4, None),
        ):  # Apart, or the extremes would set the tolerance.
            assert_close(result[:, columns], exact[:, columns])
        assert_same_bits(alone, result[2:3])


def test_embedding_returns_rows_of_the_packed_weight(kernels):
    inputs = Inputs(kernels)
    weight, token_ids = inputs.weight(OUTPUTS, 171), inputs.permutation(OUTPUTS)
    table, expected = pack(kernels, weight), weight.values[token_ids.long()]
    assert_same_bits(kernels.linear.embed(token_ids, table), expected)
    assert_same_bits(kernels.linear.embed(token_ids, table, 12.0), expected * 12)


@pytest.mark.parametrize("width", [171, 1152])
def test_norm_agrees_with_float64_in_any_batch(kernels, width):
    inputs = Inputs(kernels)
    x, values = inputs.values(ROWS, width, scale=300), inputs.values(width)
    x[1] = inputs.values(width, scale=1e-3)  # Small enough for epsilon to matter.
    x[2] = 0
    norm = gains(kernels, values, 1e-5)
    result = kernels.norm.normalize(x, norm)
    assert_close(result, torch.nn.functional.rms_norm(x.double(), [width], values.double(), 1e-5))
    for start, stop in ROW_RANGES:
        assert_same_bits(kernels.norm.normalize(x[start:stop].clone(), norm), result[start:stop])


@pytest.mark.parametrize("scaled", [False, True])
def test_added_norm_agrees_with_float64_in_any_batch(kernels, scaled):
    inputs, width = Inputs(kernels), 171
    x, residual = inputs.values(ROWS, width, scale=300), inputs.values(ROWS, width)
    norm = kernels.norm.pack(NormSpec(width, 1e-5, not scaled, True, scaled), inputs.values(width))
    scale = inputs.values(1, dtype=torch.float32) if scaled else None
    result = kernels.norm.add(residual, x, norm, scale)
    weight = norm.values.double() + (not scaled)
    exact = residual + torch.nn.functional.rms_norm(x.double(), [width], weight, 1e-5)
    assert_close(result, exact * scale if scaled else exact)
    alone = kernels.norm.add(residual[3:4].clone(), x[3:4].clone(), norm, scale)
    assert_same_bits(alone, result[3:4])
