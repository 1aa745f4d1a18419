import dataclasses

import pytest
import torch

from replique.errors import StartupError
from replique.inference.execution.device import shared_empty
from replique.kernels.attention import AttentionShape, AttentionSpec
from replique.kernels.experts import Routing
from tests.support import gpu
from tests.support.kernels import (
    Inputs,
    gains,
    kv_cache,
    pack,
    pack_gated,
    sample,
    sampling_rows,
    token_layout,
)

pytest.importorskip("triton")

from replique.kernels.cuda import selftest, tiles
from tests.support.chips import without_a_gpu

SHAPE = AttentionShape(8, 2, 128)
SPEC = AttentionSpec(SHAPE, 0.1)


def gated(kernels, bits=None):
    weight = Inputs(kernels).weight(256, 512, bits, 128)
    return pack_gated(kernels, weight, weight)


@pytest.mark.parametrize("outputs", [1024, 1536, 2048, 4096])
@pytest.mark.parametrize("rows", [256, 512, 1024])
def test_a_narrow_product_fills_the_chip_once(rows, outputs):
    tile = tiles.choose(tiles.HOPPER.dense, rows, outputs)
    assert 66 < rows // tile.rows * outputs // tile.outputs <= 132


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
def test_int4_experts_keep_their_bits_where_programs_crowd_a_processor():
    """At Qwen3-30B-A3B's size, a `wgmma` waits long enough for the next step to overtake it."""
    kernels = gpu.kernels(torch.bfloat16)
    weight, chosen_tiles = Inputs(kernels).weight(768, 2048, 4, 128), kernels.gpu.tiles
    experts = [pack_gated(kernels, weight, weight)] * 128
    _alive = kernels.experts.pack(experts, Routing(128, 8, True))
    kernels.prepare(8192)
    assert kernels.gpu.tiles == chosen_tiles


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
