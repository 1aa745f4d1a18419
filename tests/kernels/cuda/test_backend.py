import dataclasses
import itertools

import pytest
import torch

from replique.errors import StartupError
from replique.inference.execution.device import shared_empty
from replique.kernels.attention import AttentionShape, AttentionSpec
from replique.kernels.experts import Routing
from replique.kernels.linear import Activation
from replique.kernels.norm import NormSpec
from replique.kernels.recurrent import DeltaNetSpec
from tests.support import gpu
from tests.support.kernels import (
    Inputs,
    gains,
    kv_cache,
    pack,
    pack_gated,
    product,
    sample,
    sampling_rows,
    token_layout,
)

pytest.importorskip("triton")

from replique.kernels.cuda import selftest, tiles
from replique.kernels.cuda.backend import CudaKernels
from replique.kernels.cuda.launch import Chip

SHARED_MEMORY = {
    80: 163 << 10,
    86: 99 << 10,
    89: 99 << 10,
    90: 227 << 10,
    100: 227 << 10,
    120: 99 << 10,
}
TENSOR_MEMORY_COLUMNS = 512
SHAPE = AttentionShape(8, 2, 128)
SPEC = AttentionSpec(SHAPE, 0.1)


def without_a_gpu(capability, dtype=torch.bfloat16):
    return CudaKernels(torch.device("cpu"), dtype, chip=Chip("GPU", capability, 100))


def gated(kernels, bits=None):
    weight = Inputs(kernels).weight(256, 512, bits, 128)
    return pack_gated(kernels, weight, weight)


def assert_fits(kernels):
    binaries = kernels.gpu.launch.compiled.values()
    assert {"_attend", "pointer_matmul"} <= {binary.name for binary in binaries}
    limit = SHARED_MEMORY[kernels.gpu.launch.chip.capability]
    assert [binary.name for binary in binaries if binary.metadata.shared > limit] == []
    assert max(binary.metadata.tmem_size for binary in binaries) <= TENSOR_MEMORY_COLUMNS


@pytest.mark.parametrize("capability", [80, 86, 89])
def test_the_path_without_tma_compiles_within_shared_memory(capability):
    kernels = without_a_gpu(capability)
    kv_cache(kernels, SPEC, 1)
    _alive = gated(kernels), gated(kernels, bits=4)
    kernels.compile(8192)
    assert_fits(kernels)


@pytest.mark.parametrize("outputs", [512, 8])
def test_the_largest_hopper_tile_fits_with_every_ending(outputs):
    kernels = without_a_gpu(90)
    inputs = Inputs(kernels)
    x, weight = inputs.values(1024, 512), inputs.weight(outputs, 512)
    with kernels.gpu.launch.rehearsal():
        product(kernels, x, weight, residual=inputs.values(1024, outputs))
        product(kernels, x, weight, float32=True)
    sizes = [binary.metadata.shared for binary in kernels.gpu.launch.compiled.values()]
    assert len(sizes) == 2
    assert max(sizes) <= SHARED_MEMORY[90]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype"),
    [
        *((capability, "bfloat16") for capability in SHARED_MEMORY),
        *itertools.product((86, 90), ("float16", "float32")),
    ],
)
def test_every_format_compiles_within_shared_memory(capability, dtype):
    kernels = without_a_gpu(capability, getattr(torch, dtype))
    kv_cache(kernels, SPEC, 1)
    weights = [Inputs(kernels).weight(16384, 256, bits, 32, bias=True) for bits in (None, 4, 8)]
    packed = [pack(kernels, weight, float32=True) for weight in weights]
    _alive = [kernels.experts.pack([each, each], Routing(2, 1, True)) for each in packed]
    _alive += [pack(kernels, each, residual=added) for each in weights for added in (False, True)]
    kernels.compile(8192)
    assert_fits(kernels)


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_delta_net_wide_heads_and_fp8_compile_within_shared_memory(capability):
    kernels = without_a_gpu(capability)
    wide = AttentionSpec(AttentionShape(16, 4, 256), 0.1, 0, NormSpec(256, 1e-6, True), 192, True)
    kv_cache(kernels, wide, 1)
    kernels.recurrent.attach(DeltaNetSpec(16, 32, 128, 128, 4, 1e-6), None)
    inputs = Inputs(kernels)
    weights = [inputs.fp8_weight(256, 512, *kind) for kind in ((128, True), (1, True), (1, False))]
    alive = [pack_gated(kernels, each, each) for each in weights]
    alive += [kernels.experts.pack([alive[0]] * 2, Routing(2, 1, True))]
    gains(kernels, inputs.values(512), 1e-6)
    kernels.compile(8192)
    assert_fits(kernels)


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_what_gemma_and_gpt_oss_need_compiles_within_shared_memory(capability):
    kernels, gelu = without_a_gpu(capability), Activation("gelu")
    inputs, shape = Inputs(kernels), AttentionShape(16, 2, 512)
    kv_cache(
        kernels, AttentionSpec(shape, 1, 0, NormSpec(512, 1e-6), value_norm=True, shared=True), 1
    )
    kv_cache(kernels, AttentionSpec(AttentionShape(64, 8, 64), 0.125, 128, sinks=True), 1)
    kernels.norm.pack(NormSpec(5376, 1e-6, residual=True, scaled=True), inputs.values(5376))
    # 2,880 inputs, as in gpt-oss, end inside a step of most tiles.
    dense, mxfp4 = inputs.weight(512, 2880), inputs.mxfp4_weight(64, 2880, bias=True)
    experts = [
        pack(kernels, mxfp4, mxfp4, activation=Activation("clamped", 7.0)),
        pack(kernels, mxfp4, float32=True),
    ]
    alive = [
        kernels.experts.pack([experts.pop()] * 2, Routing(2, 1, True, scaled=True)) for _ in "ud"
    ]
    alive += [
        pack(kernels, dense, dense, activation=gelu),
        pack(kernels, dense, residual=True, gating=gelu),
        pack(kernels, dense, soft_cap=30.0, float32=True),
        pack(kernels, *[inputs.fp8_weight(256, 512, 128)] * 2, activation=gelu),
    ]
    kernels.compile(8192)
    assert_fits(kernels)


def test_heads_too_wide_for_shared_memory_are_refused():
    for dtype, size in ((torch.bfloat16, 520), (torch.float32, 512)):
        with pytest.raises(StartupError, match=f"up to 512, or 256 in float32, not {size}"):
            kv_cache(without_a_gpu(90, dtype), AttentionSpec(AttentionShape(1, 1, size), 1), 1)


def test_a_gpu_before_ampere_is_refused():
    with pytest.raises(StartupError, match="too old"):
        without_a_gpu(75)


def test_parts_of_different_formats_are_refused():
    kernels = without_a_gpu(90)
    with pytest.raises(ValueError, match="one format"):
        pack(kernels, *(Inputs(kernels).weight(8, 128, bits) for bits in (4, 8)))


@pytest.mark.gpu
def test_tiles_pass_the_self_test_and_nothing_compiles_after_it():
    kernels = gpu.kernels(torch.bfloat16)
    inputs, chosen_tiles = Inputs(kernels), kernels.gpu.tiles
    linear, experts, attention = kernels.linear, kernels.experts, kernels.attention
    up, weight, routing = gated(kernels, bits=4), inputs.weight(512, 256), Routing(4, 2, True)
    head, down = pack(kernels, weight, float32=True), pack(kernels, weight, residual=True)
    stacked = experts.pack([gated(kernels)] * 4, routing), experts.pack([head] * 4, routing)
    norm, cache = gains(kernels, inputs.values(512), 1e-5), kv_cache(kernels, SPEC, 20)
    kernels.prepare(1200)
    assert kernels.gpu.tiles == chosen_tiles
    compiled = len(kernels.gpu.launch.compiled)

    table, rotary = inputs.permutation(21).clamp(max=19)[1:][None], inputs.values(1200, 128).float()
    for rows in (1, 2, 16, 17, 33, 64, 100, 129, 257, 513, 1200):
        x = linear.embed(inputs.integers(512, rows + 1)[1:], head).repeat(1, 2)
        inner = linear.multiply(kernels.norm.normalize(x, norm), up)
        logits = linear.multiply(inner, head)
        linear.multiply(inner, down, x.repeat(1, 2)[:, 512:])
        routes = experts.route(logits[:, :4], routing)
        experts.down(experts.up(x, routes, stacked[0]), routes, stacked[1], x)
        plan = attention.plan(token_layout(table, [(0, 0)], [(0, 1, rows)][: rows - 1]), SPEC)
        attention.attend(
            attention.rotate_and_store(x.repeat(1, 3), rotary, cache, plan), cache, plan
        )
        sample(kernels, logits, sampling_rows(rows, top_p=0.5, presence_penalty=1), [(0, 1, 2.0)])
        kernels.sampling.logprobs(logits, routes.experts[:, 0], rows % 20)
        kernels.sampling.fetch_masks(table, inputs.integers(1, rows + 1)[1:], rows * 1e-6)
    assert len(kernels.gpu.launch.compiled) == compiled


@pytest.mark.gpu
def test_a_tile_that_changes_bits_is_dropped_for_the_fixed_one(caplog):
    kernels = gpu.kernels(torch.bfloat16)
    kv_cache(kernels, SPEC, 1)
    # Four warps on sixteen rows share each row's sum, and so reorder it.
    shared_rows = tiles.AttentionTile(rows=16, stages=2, warps=4)
    heads = tiles.FIXED.narrow_heads._replace(single_rows=shared_rows)
    kernels.gpu.tiles = dataclasses.replace(tiles.FIXED, narrow_heads=heads)
    kernels.prepare(64)
    assert kernels.gpu.tiles == tiles.FIXED
    assert "one fixed tile" in caplog.text


@pytest.mark.gpu
def test_a_launched_fetch_waits_for_the_host_and_gives_up_on_what_never_comes():
    kernels = gpu.kernels(torch.bfloat16)
    table, wanted = shared_empty(kernels.device, 2, 600), shared_empty(kernels.device, 3)
    wanted.zero_()
    kernels.sampling.fetch_masks(table, wanted, 0)[0].cpu()  # Compiles it.
    for turn in range(3):  # The same rows again, so that a stale cache would show.
        wanted.fill_(-1)
        (reached := torch.cuda.Event()).record()
        masks, taken = kernels.sampling.fetch_masks(table, wanted, 2)
        reached.synchronize()
        assert not torch.cuda.current_stream().query()
        table[0], table[1] = turn + 1, turn + 10
        wanted[0], wanted[1], wanted[2] = 1, 1, 0
        assert taken.tolist() == [1, 1, 0]
        assert masks.tolist() == [[turn + 10] * 600] * 2 + [[turn + 1] * 600]
    wanted[1] = -1
    masks, taken = kernels.sampling.fetch_masks(table, wanted, 0.001)
    assert (taken.tolist(), masks[1].any()) == ([1, -1, 0], False)


def test_start_up_stops_if_even_the_fixed_tile_fails(monkeypatch):
    monkeypatch.setattr(selftest, "compile_all", lambda *arguments: None)
    monkeypatch.setattr(selftest, "first_fault", lambda *arguments: "a product changes")
    with pytest.raises(StartupError, match="a product changes, so replies would follow the load"):
        without_a_gpu(86).prepare(64)
