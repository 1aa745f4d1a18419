"""Counting the pages of windowed layers. test_loop.py checks what is in them."""

import pytest

from replique.core.request import GenerationRequest, SamplingParams, WorkerInfo
from replique.inference.scheduling.plan import Capacity, PageGroup, Sampled
from replique.inference.scheduling.scheduler import Scheduler
from replique.inference.scheduling.sequence import Sequence

PAGE, LONGEST = 16, 2048
MODEL = WorkerInfo("fake", vocab_size=LONGEST, max_model_len=LONGEST, eos_token_ids=())
FULL = PageGroup()


def scheduler_for(*groups, blocks=4096, step_tokens=64):
    return Scheduler(Capacity(1 + blocks, PAGE, 8, step_tokens, 8, LONGEST // PAGE, 0, groups))


def used(scheduler):
    return scheduler.cache.pool.capacity - scheduler.cache.pool.available


def run(scheduler, prompt, max_tokens=1):
    """The pieces of one request, each with the blocks that were in use during its step."""
    request = GenerationRequest("", list(prompt), SamplingParams(max_tokens=max_tokens))
    scheduler.add(sequence := Sequence.start(scheduler.counters.steps, request, MODEL))
    steps = []
    while not sequence.finished:
        plan = scheduler.plan({}, ())
        (piece,) = plan.pieces
        steps.append((piece, used(scheduler)))
        scheduler.commit(plan, Sampled({piece.number: [7]}))
    return steps


def cached(scheduler, prompt):
    return run(scheduler, prompt)[0][0].start


@pytest.mark.parametrize("window", [64, 50])
@pytest.mark.parametrize("full_tables", [0, 1])
def test_a_sequence_of_20_windows_holds_only_the_pages_that_it_reads(window, full_tables):
    scheduler = scheduler_for(*[FULL] * full_tables, PageGroup(window, tables=5))
    steps = run(scheduler, [1], max_tokens=20 * window)
    assert len(steps) == 20 * window
    for piece, blocks in steps:
        seen = {at // PAGE for at in range(piece.end)[-window:]}
        assert blocks == 5 * len(seen) + full_tables * (piece.start // PAGE + 1)
    assert used(scheduler) == 0


def test_a_prompt_of_20_windows_holds_one_window_and_a_piece():
    scheduler = scheduler_for(PageGroup(100), step_tokens=400)
    steps = run(scheduler, range(2000))
    assert [piece.size for piece, _ in steps] == [400] * 5
    assert max(blocks for _, blocks in steps) == 32  # 499 positions, from the middle of a page.
    assert used(scheduler) == 0


def test_a_short_pool_shortens_a_prompts_pieces():
    scheduler = scheduler_for(PageGroup(100), blocks=24, step_tokens=2000)
    *pieces, _ = (piece for piece, _ in run(scheduler, range(2000)))
    assert all(256 <= piece.size <= 24 * PAGE for piece in pieces)
    assert scheduler.counters.preemptions == 0


@pytest.mark.parametrize("groups", [(PageGroup(50),), (FULL, PageGroup(50, tables=2))])
def test_pages_that_left_the_window_still_give_prefix_hits(groups):
    scheduler = scheduler_for(*groups)
    run(scheduler, range(1000))
    assert cached(scheduler, [*range(500), 0]) == 496
    assert cached(scheduler, range(1000)) == 992
    assert cached(scheduler, range(496)) == 495


def test_a_hit_needs_only_its_last_window():
    scheduler = scheduler_for(FULL, PageGroup(50), blocks=63 + 24)
    run(scheduler, range(1000))
    assert cached(scheduler, range(1000)) == 992
    assert cached(scheduler, [*range(500), 0]) == 0  # Full pages alone are not enough.


def test_the_end_of_a_prompt_outlives_the_start_of_its_reply():
    scheduler = scheduler_for(PageGroup(50), blocks=40)
    run(scheduler, range(200), max_tokens=400)
    run(scheduler, range(1000, 1300))
    assert cached(scheduler, [*range(190), 0]) == 176


def test_pages_that_were_computed_again_replace_their_older_copies():
    scheduler = scheduler_for(PageGroup(50), blocks=30)
    run(scheduler, range(200))
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
    scheduler.add(again := Sequence.start(99, GenerationRequest("", range(200), scoring), MODEL))
    while not again.finished:
        scheduler.commit(scheduler.plan({}, ()), Sampled(prompt_logprobs={99: []}))
    run(scheduler, range(1000, 1200))
    assert cached(scheduler, range(200)) == 192
