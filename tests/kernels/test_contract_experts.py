"""Routing and the experts' products on every backend."""

import pytest
import torch

from replique.kernels.experts import Routes, Routing
from tests.support.kernels import (
    Inputs,
    assert_close,
    assert_same_bits,
    exact_gated,
    exact_linear,
    pack,
    pack_gated,
    slice_outputs,
)

ROWS, HIDDEN, INNER, EXPERTS, TOP_K = 211, 160, 96, 6, 3
ROUTING = Routing(EXPERTS, TOP_K, renormalize=True)


class Layer:
    def __init__(self, kernels, quantized):
        self.kernels, inputs = kernels, Inputs(kernels)

        def weights(count, outputs, width):
            if not quantized:
                return [inputs.weight(outputs, width) for _ in range(count)]
            order = inputs.permutation(width)
            return [inputs.weight(outputs, width, 4, 32, order) for _ in range(count)]

        self.ups = [weights(2, INNER, HIDDEN) for _ in range(EXPERTS)]
        self.downs = [weights(1, HIDDEN, INNER)[0] for _ in range(EXPERTS)]
        self.x, self.residual = inputs.values(ROWS, HIDDEN), inputs.values(ROWS, HIDDEN)
        self.inner = inputs.values(ROWS, TOP_K, INNER)
        scores = inputs.values(ROWS, EXPERTS, dtype=torch.float32)
        scores[:, 1], scores[:, 4] = -9, scores[:, 4] + 3  # One idle expert, and one crowded.
        routes = kernels.experts.route(scores, ROUTING)
        self.experts, self.weights = routes.experts, routes.weights

    def routes(self, rows):
        return Routes(self.experts[rows].clone(), self.weights[rows].clone())

    def up(self, rows=slice(None), columns=(0, INNER)):
        kernels = self.kernels
        slices = ([slice_outputs(weight, *columns) for weight in pair] for pair in self.ups)
        packed = kernels.experts.pack([pack_gated(kernels, *pair) for pair in slices], ROUTING)
        result = kernels.experts.up(self.x[rows].clone(), self.routes(rows), packed)
        return result.view(-1, TOP_K, columns[1] - columns[0])

    def down(self, rows=slice(None), columns=(0, HIDDEN)):
        kernels = self.kernels
        packed = [
            pack(kernels, slice_outputs(weight, *columns), float32=True) for weight in self.downs
        ]
        return kernels.experts.down(
            self.inner[rows].flatten(0, 1).clone(),
            self.routes(rows),
            kernels.experts.pack(packed, ROUTING),
            self.residual[rows].clone()[:, slice(*columns)],
            0.22,
        )


@pytest.fixture(params=["dense", "int4-reordered"])
def layer(request, kernels):
    return Layer(kernels, quantized=request.param != "dense")


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("experts", "top_k"), [(EXPERTS, TOP_K), (40, 8)])
def test_routing_takes_the_likeliest_and_the_lower_of_ties(
    fp32_kernels, experts, top_k, renormalize
):
    scores = Inputs(fp32_kernels).integers(9, ROWS, experts).float() * 0.7
    routing = Routing(experts, top_k, renormalize)
    routes = fp32_kernels.experts.route(scores, routing)
    chosen, weights = routes.experts, routes.weights
    ranked = scores.double().softmax(1).sort(dim=1, descending=True, stable=True)
    expected = ranked.values[:, :top_k]
    assert_same_bits(chosen, ranked.indices[:, :top_k].int())
    assert_close(weights, expected / expected.sum(1, keepdim=True) if renormalize else expected)
    assert_same_bits(fp32_kernels.experts.route(scores[7:8].clone(), routing).weights, weights[7:8])


def test_nan_scores_route_to_experts_that_exist(fp32_kernels):
    scores = torch.full((2, EXPERTS), torch.nan, device=fp32_kernels.device)
    scores[1, 2] = 1
    chosen = fp32_kernels.experts.route(scores, ROUTING).experts
    assert ((chosen >= 0) & (chosen < EXPERTS)).all()


def test_experts_agree_with_float64(layer):
    up = torch.zeros(ROWS, TOP_K, INNER, dtype=torch.float64, device=layer.x.device)
    down = layer.residual.double()
    for expert in range(EXPERTS):
        rows, places = torch.where(layer.experts == expert)
        up[rows, places] = exact_gated(layer.x[rows], *layer.ups[expert])
        product = exact_linear(layer.inner[rows, places], layer.downs[expert])
        down[rows] += 0.22 * layer.weights[rows, places, None] * product
    assert_close(layer.up(), up)
    assert_close(layer.down(), down)


def test_row_bits_do_not_follow_the_batch(layer):
    up, down = layer.up(), layer.down()
    for rows in (slice(0, 1), slice(4, 9), slice(100, 140)):
        assert_same_bits(layer.up(rows), up[rows])
        assert_same_bits(layer.down(rows), down[rows])


def test_output_bits_do_not_follow_the_slice(layer):
    assert_same_bits(layer.up(columns=(24, 48)), layer.up()[..., 24:48])
    assert_same_bits(layer.down(columns=(40, 80)), layer.down()[:, 40:80])


def test_a_shared_expert_is_weighed_by_the_sigmoid_of_the_last_logit(kernels):
    layer, inputs = Layer(kernels, quantized=False), Inputs(kernels, seed=1)
    logits, shared = (inputs.values(ROWS, n, dtype=torch.float32) for n in (EXPERTS + 1, HIDDEN))
    routes = kernels.experts.route(logits, Routing(EXPERTS, TOP_K, True, shared=True))
    alone = kernels.experts.route(logits[:, :-1].contiguous(), ROUTING)
    assert_same_bits(routes.weights[:, :-1], alone.weights)
    downs = kernels.experts.pack(
        [pack(kernels, each, float32=True) for each in layer.downs], ROUTING
    )
    x, residual = layer.inner.flatten(0, 1), layer.residual
    expected = kernels.experts.down(x, alone, downs, residual).double()
    expected += logits[:, -1:].double().sigmoid() * shared
    assert_close(kernels.experts.down(x, routes, downs, residual, shared=shared), expected)


def test_scales_weigh_the_chosen_experts_and_a_sum_needs_no_residual(kernels):
    inputs = Inputs(kernels)
    logits, scales = (inputs.values(*n, dtype=torch.float32) for n in ((ROWS, EXPERTS), (EXPERTS,)))
    routing = Routing(EXPERTS, TOP_K, True, scaled=True)
    routes, plain = (
        kernels.experts.route(logits, routing, scales),
        kernels.experts.route(logits, ROUTING),
    )
    assert_same_bits(routes.experts, plain.experts)
    assert_same_bits(routes.weights, plain.weights * scales[plain.experts.long()])

    downs = [inputs.mxfp4_weight(HIDDEN, INNER, bias=True) for _ in range(EXPERTS)]
    packed = kernels.experts.pack([pack(kernels, each, float32=True) for each in downs], routing)
    x = inputs.values(ROWS * TOP_K, INNER)
    products = torch.stack([exact_linear(x, each) for each in downs], 1)
    chosen = products[range(len(x)), routes.experts.flatten().long()].view(ROWS, TOP_K, HIDDEN)
    expected = (chosen * routes.weights[..., None]).sum(1)
    assert_close(kernels.experts.down(x, routes, packed, None), expected)
