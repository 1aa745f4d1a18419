"""The kernels' logic on Triton's interpreter, against float64 and brute force.

Triton chooses the interpreter at import, so test_interpreter.py runs this file in a process of its
own. NumPy does the sums here. Their order is for the contract tests to check, on a GPU.
"""

import itertools

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from replique.kernels.attention import AttentionShape, AttentionSpec
from replique.kernels.cuda import decode_plan, selftest
from replique.kernels.cuda.backend import CudaKernels
from replique.kernels.cuda.launch import Chip
from replique.kernels.recurrent import DeltaNetSpec
from tests.kernels import test_contract_attention as attention_contract
from tests.kernels import test_contract_experts as experts_contract
from tests.kernels import test_contract_fp8 as fp8_contract
from tests.kernels import test_contract_linear as linear_contract
from tests.kernels import test_contract_lora as lora_contract
from tests.kernels import test_contract_recurrent as recurrent_contract
from tests.kernels import test_contract_sampling as sampling_contract
from tests.kernels import test_contract_shared_prefixes as shared_contract
from tests.support.kernels import (
    Inputs,
    assert_close,
    exact_linear,
    gains,
    kv_cache,
    pack,
    product,
    token_layout,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Masked lanes overflow.


@pytest.fixture(autouse=True)
def scalars_as_loop_bounds(monkeypatch):
    """Triton 3.6 calls `int` on one-element arrays, which NumPy 2.4 refuses."""
    patch = interpreter._patch_lang_tensor

    def patch_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index)


@pytest.fixture
def kernels():
    return CudaKernels(torch.device("cpu"), torch.float16, chip=Chip("interpreter", 90, 4))


@pytest.mark.parametrize(
    "name", ["dense-odd-with-bias", "int4-reordered-with-bias", "mxfp4-with-bias"]
)
def test_products_and_their_endings(kernels, monkeypatch, name):
    monkeypatch.setattr(linear_contract, "ROWS", 5)
    monkeypatch.setattr(linear_contract, "OUTPUTS", 67)
    linear_contract.test_products_agree_with_float64(kernels, linear_contract.Case(kernels, name))


def test_lora(kernels, monkeypatch):
    monkeypatch.setattr(lora_contract, "ROWS", 9)
    lora_contract.test_deltas_agree_with_float64_and_are_minus_zero_without_an_adapter(
        kernels, "odd"
    )
    for gated in (False, True):
        lora_contract.test_a_delta_joins_the_sums_and_leaves_other_rows_their_bits(
            kernels, "odd", gated
        )


def test_other_endings_and_added_norms(kernels, monkeypatch):
    monkeypatch.setattr(linear_contract, "ROWS", 4)
    monkeypatch.setattr(linear_contract, "OUTPUTS", 23)
    linear_contract.test_other_endings_agree_with_float64_in_any_batch(kernels)
    for scaled in (False, True):
        linear_contract.test_added_norm_agrees_with_float64_in_any_batch(kernels, scaled)


@pytest.mark.parametrize(("rows", "bits"), [(40, None), (1100, None), (3, 8), (1100, 4)])
def test_tiles_cover_the_result(kernels, rows, bits):
    inputs = Inputs(kernels)
    weight, x = inputs.weight(264, 192, bits, 64), inputs.values(rows, 192)
    assert_close(product(kernels, x, weight), exact_linear(x, weight))


@pytest.mark.parametrize("quantized", [False, True])
def test_experts(kernels, monkeypatch, quantized):
    monkeypatch.setattr(experts_contract, "ROWS", 5 if quantized else 18)
    experts_contract.test_experts_agree_with_float64(experts_contract.Layer(kernels, quantized))


def test_many_pairs_are_grouped_by_expert(kernels):
    _, expected, actual = kernels.experts._check_grouping(3, selftest.Inputs(kernels.gpu, 1))
    assert actual.equal(expected)


def test_embedding_and_norm(kernels):
    inputs = Inputs(kernels)
    table, values, ids = inputs.weight(9, 1100), inputs.values(1100), inputs.integers(9, 3)
    x = kernels.linear.embed(ids, pack(kernels, table), 12.0)
    assert_close(x, table.values[ids].double() * 12)
    expected = torch.nn.functional.rms_norm(x.double(), [1100], values.double(), 1e-5)
    assert_close(kernels.norm.normalize(x, gains(kernels, values, 1e-5)), expected)


@pytest.mark.parametrize(
    ("size", "unrotated", "flag"), [(80, 0, "sinks"), (80, 60, None), (512, 0, "value_norm")]
)
def test_rotary_and_cache(kernels, monkeypatch, size, unrotated, flag):
    monkeypatch.setattr(attention_contract, "LENGTHS", (7, 2))
    sequences = attention_contract.Sequences(
        kernels, AttentionShape(3, 1, size), 4, True, unrotated, flag
    )
    steps = [([(1, 0), (1, 1)], [(0, 0, 5)]), ([(0, 5), (0, 6)], [])]
    for slot, result in enumerate(sequences.run(steps)):
        assert_close(result, sequences.exact(slot))


def test_pairs_that_never_turn(kernels):
    attention_contract.test_pairs_that_never_turn_need_no_angles(kernels)


@pytest.mark.parametrize("window", [0, 300])
def test_attention_over_segments(kernels, window):
    inputs, shape = Inputs(kernels), AttentionShape(3, 1, 16)
    cache = kv_cache(kernels, AttentionSpec(shape, 0.25, window, sinks=window > 0), 12)
    sinks = torch.tensor([6.0, 3, 0] if window else [-torch.inf] * 3)
    for half in cache.by_page():
        half.copy_(inputs.values(*half.shape))
    table = inputs.permutation(12)[None]
    layout = token_layout(table, [(0, 700), (0, 3)], [(0, 490, 540)])
    queries = inputs.values(52, 3, 16)
    plan = kernels.attention.plan(layout, cache.spec)
    assert plan.singles.cuts[0, 1] > 0
    result = kernels.attention.attend(queries.flatten(1), cache, plan, sinks if window else None)

    keys, values = (half[table[0]].flatten(0, 2).double() for half in cache.by_page())
    ages = (layout.positions[:, None] - torch.arange(len(keys)))[:, None]
    hidden = (ages < 0) | (ages >= (window or len(keys)))
    scores = (queries.double() @ keys.T * 0.25).masked_fill(hidden, -torch.inf)
    scores = torch.cat([scores, sinks[:, None].expand(52, 3, 1)], 2)
    assert_close(result, (scores.softmax(2)[..., :-1] @ values).flatten(1))


SEGMENT_STARTS = [*range(0, 64, 4), *(page << n for n in range(3, 9) for page in range(8, 16))]


def planned_runs(kernels, table, places, window=0):
    """The pages that all jobs read, after checking that each row gets its own, cut at segments."""
    kernels.gpu.launch.chip = Chip("interpreter", 90, 132)
    spec = AttentionSpec(AttentionShape(128, 8, 16), 1, window)  # A tile has four tokens.
    singles = kernels.attention.plan(token_layout(table, places), spec).singles
    long_jobs, other_jobs, _ = singles.counters.tolist()
    runs, read = [{} for _ in places], 0
    for job in singles.jobs[len(places) - long_jobs : len(places) + other_jobs].tolist():
        _, count, slot, _, first, end = job[:6]
        read += end - first
        for row, split in zip(job[6 : 6 + count], job[10:], strict=False):
            assert split not in runs[row]
            assert torch.equal(table[slot, first:end], table[places[row][0], first:end])
            runs[row][split] = range(first, end)
    for (_, position), own, (first, count) in zip(places, runs, singles.cuts.tolist(), strict=True):
        assert sorted(own) == (list(range(first, first + count)) or [-1])
        ordered = [own[split] for split in sorted(own)]
        assert [page for run in ordered for page in run] == list(range(position // 64 + 1))
        starts = [SEGMENT_STARTS.index(run.start) for run in ordered[1:]]
        assert all(after == before + 1 for before, after in itertools.pairwise(starts))
    splits = [split for own in runs for split in own if split >= 0]
    assert sorted(splits) == list(range(len(splits)))
    assert len(splits) <= singles.max_splits
    return read, list(map(len, runs))


@pytest.mark.parametrize("max_splits", [30, 1024])
def test_jobs_cover_each_row_once_and_end_on_segments(kernels, monkeypatch, max_splits):
    monkeypatch.setattr(decode_plan, "MAX_SPLITS", max_splits)
    places = list(enumerate([20000, 0, 131071, 255, 256, 40000]))
    _, counts = planned_runs(kernels, Inputs(kernels).permutation(6 * 2048).view(6, -1), places)
    assert counts[0] > 1
    assert (counts[2] > 1) == (max_splits == 1024)


def test_a_windowed_row_is_cut_within_its_window(kernels):
    table = Inputs(kernels).permutation(64)[None]
    assert planned_runs(kernels, table, [(0, 4000)], 512)[1] == [3]


@pytest.mark.parametrize("max_splits", [20, 1024])
def test_shared_pages_are_read_once_for_each_tile_of_rows(kernels, monkeypatch, max_splits):
    monkeypatch.setattr(decode_plan, "MAX_SPLITS", max_splits)
    table = Inputs(kernels).permutation(8 * 32).view(8, -1)
    table[1:6, :16] = table[0, :16]  # Six rows, which take two tiles.
    table[4, :26] = table[2, :26]  # Two of them share more, up to the middle of a segment.
    table[7, :4] = table[0, :4]  # Too little to pay.
    places = list(enumerate([1030, 1100, 1700, 1024, 1800, 1200, 500, 2000]))
    read, _ = planned_runs(kernels, table, places)
    alone = sum(position // 64 + 1 for _, position in places)
    assert read == alone - 4 * 16 - 8 if max_splits == 1024 else alone - 4 * 16 < read < alone


def test_rows_that_share_pages_get_their_own_results(kernels):
    tree = [(None, 0, 262), (0, 256, 258), (0, 256, 257)]
    family = shared_contract.Family(kernels, AttentionSpec(AttentionShape(2, 1, 16), 0.25), tree)
    decoded, prefilled = family.decode([(2, 256), (0, 260), (0, 261), (1, 257)])
    assert_close(decoded, prefilled.double())


@pytest.mark.parametrize("capability", [80, 90])
def test_an_fp8_cache_rounds_as_torch_does(kernels, capability):
    kernels.gpu.launch.chip = Chip("interpreter", capability, 4)
    spec, scales = AttentionSpec(AttentionShape(1, 1, 128), 0.1, fp8=True), (0.5, 3.0)
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties, extremes = (codes[1:] + codes[:-1]) / 2, torch.tensor([1e4, 460.0, 1e-4])
    values = torch.cat([codes, ties, extremes])
    values = torch.cat([values, -values]).view(4, 1, 128) * torch.tensor([0, *scales])[:, None]
    qkv, cache = values.flatten(1).half(), kv_cache(kernels, spec, 1, scales)
    unrotated = torch.tensor([1.0, 0.0]).repeat_interleave(64).repeat(4, 1)
    layout = token_layout(torch.zeros(1, 1, dtype=torch.int32), (), [(0, 0, 4)])
    plan = kernels.attention.plan(layout, spec)
    queries = kernels.attention.rotate_and_store(qkv, unrotated, cache, plan)
    for half, given, scale in zip(cache.by_page(), qkv.chunk(3, 1)[1:], scales, strict=True):
        expected = (given.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float()
        assert torch.equal(half[0, 0, :4].view(torch.float8_e4m3fn).float(), expected)
    means = (expected.double() * scale).cumsum(0) / torch.arange(1, 5)[:, None]
    assert_close(kernels.attention.attend(queries, cache, plan), means)


def test_a_shared_expert(kernels, monkeypatch):
    monkeypatch.setattr(experts_contract, "ROWS", 1)
    experts_contract.test_a_shared_expert_is_weighed_by_the_sigmoid_of_the_last_logit(kernels)


def test_scaled_experts_in_mxfp4(kernels, monkeypatch):
    monkeypatch.setattr(experts_contract, "ROWS", 2)
    experts_contract.test_scales_weigh_the_chosen_experts_and_a_sum_needs_no_residual(kernels)


@pytest.mark.parametrize("name", fp8_contract.FORMATS)
def test_fp8_products(kernels, monkeypatch, name):
    monkeypatch.setattr(fp8_contract, "ROWS", 3)
    fp8_contract.test_products_agree_with_float64(kernels, fp8_contract.Case(kernels, name))


def test_fp8_experts(kernels, monkeypatch):
    monkeypatch.setattr(fp8_contract, "ROWS", 3)
    fp8_contract.test_an_expert_gives_the_bits_of_its_own_product(kernels)


def test_delta_net(kernels, monkeypatch):
    monkeypatch.setattr(recurrent_contract, "LENGTHS", (53, 2))
    sequences = recurrent_contract.Sequences(kernels, DeltaNetSpec(1, 2, 16, 32, 4, 1e-6))
    steps = [
        [(1, 0, 0, 2, 0), (0, 0, 0, 18, 16)],
        [(0, 16, 18, 51, 16)],  # As with a long draft, of which only some inputs are kept.
        [(0, 16, 44, 52, 48)],
        [(0, 48, 52, 53, 48)],
    ]
    for slot, result in enumerate(sequences.run(steps)):
        assert_close(result, sequences.exact(slot))


def test_greedy_sampling(kernels):
    batch = sampling_contract.Batch(8, temperature=0)
    assert batch.sample(kernels).tolist() == [batch.scores(row).argmax() for row in range(8)]


def test_filters_leave_only_what_they_should(kernels):
    """So hot that any token that a filter failed to drop would be as likely as those it kept."""
    filters = {"top_k": [3, 0, 40], "top_p": [1, 0.0005, 0.04], "mask_row": [0, -1, 1]}
    batch = sampling_contract.Batch(3, temperature=50, min_p=0, **filters)
    for row, token in enumerate(batch.sample(kernels)):
        odds = sampling_contract.exact_probabilities(batch.scores(row), batch.rows[row])
        assert 1 < np.count_nonzero(odds) < 5
        assert odds[token] > 0


def test_kept_scores(kernels):
    options = {"temperature": [0.6, 0, 1.7], "top_k": [5, 5, 0], "min_p": [0, 0.2, 0.2]}
    sampling_contract.check_kept_scores(kernels, sampling_contract.Batch(3, top_p=1, **options))


def test_fetching_masks(kernels):
    sampling_contract.test_fetched_masks_are_the_wanted_rows_and_missing_ones_are_empty(kernels)


def test_ranks(kernels):
    sampling_contract.test_a_rank_is_the_tokens_place_with_ties_to_the_lower_id(kernels)


def test_logprobs(kernels):
    logits = sampling_contract.random_logits(2).round()
    result = kernels.sampling.logprobs(logits, torch.tensor([5, 5000], dtype=torch.int32), 5)
    exact = logits.double().log_softmax(1)
    ranked = exact.sort(dim=1, descending=True, stable=True)
    assert_close(result.chosen, exact[[0, 1], [5, 5000]])
    assert_close(result.top_values, ranked.values[:, :5])
    assert result.top_ids.tolist() == ranked.indices[:, :5].tolist()
