"""Hopper's kernels for few rows and for experts, against the fixed tile."""

import itertools

import pytest
import torch

from replique.kernels.experts import Routing
from replique.kernels.linear import Activation, Epilogue
from tests.support import gpu
from tests.support.kernels import Inputs, assert_same_bits, exact_linear, pack, product

pytest.importorskip("triton")

from replique.kernels.cuda import few_rows_tiles
from replique.kernels.cuda.weights import Matrix

WEIGHTS = {
    "dense": lambda inputs: inputs.weight(208, 4672, bias=True),
    "int4": lambda inputs: inputs.weight(208, 4672, 4, 32),
    "int8": lambda inputs: inputs.weight(208, 1152, 8, 128, bias=True),
    "mxfp4": lambda inputs: inputs.mxfp4_weight(208, 2880, bias=True),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", WEIGHTS)
def test_every_row_count_gives_the_bits_of_the_fixed_tile(name):
    kernels = gpu.kernels(torch.bfloat16)
    inputs, experts, routing = Inputs(kernels), kernels.experts, Routing(4, 2, True, scaled=True)
    weights = [WEIGHTS[name](inputs) for _ in range(4)]
    added = pack(kernels, weights[0], residual=True, scale=0.3)
    gated = [pack(kernels, each, weights[1], activation=Activation("gelu")) for each in weights]
    stacked = experts.pack(gated, routing)
    x, residual = inputs.values(500, added.inputs), inputs.values(500, 208)
    logits, scales = (inputs.values(*n, dtype=torch.float32) for n in ((500, 4), (4,)))
    downs = experts.pack(
        [pack(kernels, inputs.weight(400, 192), float32=True) for _ in gated], routing
    )

    def run(rows):
        routes, inner = experts.route_up(x[:rows], logits[:rows], routing, stacked, scales)
        mixed = experts.down(inner[:, :192], routes, downs, None)
        return kernels.linear.multiply(x[:rows], added, residual[:rows]), inner, mixed

    results = [run(rows) for rows in (1, 3, 8, 500)]
    kernels.gpu.tiles = kernels.gpu.fixed_tiles
    whole = run(500)
    for result in results:
        for part, full in zip(result, whole, strict=True):
            assert_same_bits(part, full[: len(part)])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_code_is_unpacked_to_its_exact_weight(dtype):
    kernels = gpu.kernels(dtype)
    inputs, identity = Inputs(kernels), torch.eye(256, dtype=dtype, device=kernels.device)
    for weight in (inputs.weight(64, 256, 4, 32), inputs.mxfp4_weight(64, 256)):
        exact = exact_linear(identity, weight).to(dtype)
        assert product(kernels, identity, weight).equal(exact)
        assert product(kernels, identity[8:16], weight).equal(exact[8:16])


def test_rings_fit_in_shared_memory_at_any_size():
    sizes, chosen = (64, 704, 1024, 2880, 4096, 14336, 53248), 0
    cases = itertools.product(sizes, sizes, (0, 4, 8), (1, 128), (1, 8))
    for outputs, inputs, bits, experts, rows in cases:
        shape = (outputs * experts, inputs)
        values = torch.empty((1, shape[0], 16) if bits else shape, device="meta").bfloat16()
        matrix = Matrix(values, inputs, Epilogue(), None, experts > 1, experts, bits, 32)
        if tile := few_rows_tiles.choose(matrix, rows, min(experts, 8), 132):
            weights = tile.stages * tile.outputs * tile.depth * (bits + 1 if bits else 16) // 8
            assert weights + few_rows_tiles.X_STAGES * tile.rows * tile.depth * 2 < 226 << 10
            chosen += 1
    assert chosen > 200
