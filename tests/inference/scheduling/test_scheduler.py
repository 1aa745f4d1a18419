from replique.core.request import GenerationRequest, WorkerInfo
from replique.inference.scheduling.plan import Capacity, Sampled
from replique.inference.scheduling.scheduler import Scheduler
from replique.inference.scheduling.sequence import Sequence

MODEL = WorkerInfo("fake", vocab_size=100, max_model_len=64, eos_token_ids=())


def scheduler_with(*prompts, salts=("", "", ""), priorities=(0, 0, 0), pages=64, step_tokens=100):
    scheduler = Scheduler(Capacity(pages, 4, sequences=8, step_tokens=step_tokens, step_drafts=8))
    for number, (prompt, salt) in enumerate(zip(prompts, salts, strict=False)):
        request = GenerationRequest(
            str(number), prompt, cache_salt=salt, priority=priorities[number]
        )
        scheduler.add(Sequence.start(number, request, MODEL))
    return scheduler


def step(scheduler):
    plan = scheduler.plan({}, ())
    scheduler.commit(plan, Sampled({piece.number: [7] for piece in plan.pieces}))
    return [(piece.number, piece.start, piece.size) for piece in plan.pieces]


def test_decode_rides_with_the_chunks_of_a_long_prompt():
    scheduler = scheduler_with([1, 2], range(10, 30), step_tokens=10)
    assert step(scheduler) == [(0, 0, 2), (1, 0, 8)]
    assert step(scheduler) == [(0, 2, 1), (1, 8, 9)]


def test_equal_prompts_share_pages_within_one_step():
    assert step(scheduler_with(range(10), range(10))) == [(0, 0, 10), (1, 8, 2)]


def test_a_fully_cached_prompt_shares_its_last_page_and_computes_one_token():
    scheduler = scheduler_with(range(8), range(8))
    pool = scheduler.cache.pool
    assert step(scheduler) == [(0, 0, 8), (1, 7, 1)]
    assert pool.capacity - pool.available == 2
    assert step(scheduler) == [(0, 8, 1), (1, 8, 1)]
    assert pool.capacity - pool.available == 4


def test_a_last_page_that_differs_in_its_last_token_is_not_shared():
    assert step(scheduler_with(range(8), [*range(7), 9])) == [(0, 0, 8), (1, 4, 4)]


def test_pages_are_shared_only_under_one_salt():
    scheduler = scheduler_with(range(10), range(10), range(10), salts=("a", "b", "b"))
    assert step(scheduler) == [(0, 0, 10), (1, 0, 10), (2, 8, 2)]


def test_the_newest_sequence_is_preempted_and_waits_first_in_line():
    scheduler = scheduler_with(range(4), range(10, 14), range(20, 40), pages=5)
    while not scheduler.counters.preemptions:
        step(scheduler)
    assert [sequence.number for sequence in scheduler.running] == [0]
    assert [sequence.number for sequence in scheduler.waiting] == [1, 2]


def test_a_lower_priority_value_starts_first_and_is_preempted_last():
    scheduler = scheduler_with(
        range(4), range(10, 14), range(20, 24), priorities=(5, -1, 0), pages=6
    )
    assert [number for number, _, _ in step(scheduler)] == [1, 2, 0]
    while not scheduler.counters.preemptions:
        step(scheduler)
    assert [sequence.number for sequence in scheduler.running] == [1, 2]
    assert [sequence.number for sequence in scheduler.waiting] == [0]
