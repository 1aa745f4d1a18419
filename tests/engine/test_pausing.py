"""Pauses, sleep, and requests that go on across an update."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from replique import Engine
from replique.errors import RequestError, UnavailableError
from tests.support import gpu
from tests.support.checkpoints import write_checkpoint
from tests.support.mesh import wait_until
from tests.support.updates import PROMPT, SAMPLED, SIZES, bits

LONG = SAMPLED | {"max_new_tokens": 60, "repetition_penalty": 1.1}
STEP_TOKENS = 32


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [write_checkpoint(tmp_path_factory.mktemp("model"), seed=seed) for seed in (0, 1)]


@pytest.fixture(scope="module")
def started(folders):
    settings = {"max_num_batched_tokens": STEP_TOKENS, "async_scheduling": True}
    with Engine(folders[0], device="cpu", **SIZES, **settings) as engine:
        yield engine


@pytest.fixture
def engine(started, folders):
    yield started
    started.wake_up()
    started.resume()
    started.update_weights_from_disk(folders[0])
    started.flush_cache()


def generate(engine, sampling=LONG, **options):
    return engine.generate(
        input_ids=PROMPT, sampling_params=sampling, return_logprob=True, **options
    )


def logprobs(result):
    return result["meta_info"]["output_token_logprobs"]


@contextmanager
def interrupted(engine, action, steps, **options):
    """A request's future. `action` has reached the worker by the end of its first `steps` steps."""
    worker, reached = engine._model.worker, threading.Event()
    step, counter = worker._thread.loop.step, iter(range(1, 10**9))

    def counted_step():
        events = step()
        if events is not None and next(counter) == steps:
            reached.set()
            wait_until(lambda: worker._channels._inbox.jobs, interval=0.001)
        return events

    with ThreadPoolExecutor(1) as pool, pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker._thread.loop, "step", counted_step)
        future = pool.submit(generate, engine, **options)
        assert reached.wait(120)
        try:
            action()
            yield future
        finally:
            engine.wake_up()
            engine.resume()


@pytest.mark.parametrize("constraint", [{}, {"regex": "[a-z ]{400}"}], ids=["free", "regex"])
def test_each_span_of_a_kept_request_can_be_replayed(engine, folders, constraint):
    sampling, fingerprints = LONG | constraint, [engine.fingerprint]
    with interrupted(engine, lambda: engine.pause("keep"), 10, sampling=sampling) as future:
        engine.update_weights_from_disk(folders[1])
        fingerprints.append(engine.fingerprint)
        assert engine.is_paused()
        assert not future.done()
    result = future.result()
    spans = result["meta_info"]["fingerprint_spans"]
    assert result["meta_info"]["system_fingerprint"] is None
    assert [span["system_fingerprint"] for span in spans] == fingerprints
    assert 0 == spans[0]["start"] < spans[0]["end"] == spans[1]["start"] < spans[1]["end"] == 60

    for span, folder in zip(spans, folders, strict=True):
        engine.update_weights_from_disk(folder)
        engine.flush_cache()
        before = result["output_ids"][: span["start"]]
        replay = generate(engine, sampling | {"resume_token_ids": before})
        assert replay["meta_info"]["system_fingerprint"] == span["system_fingerprint"]
        assert (
            logprobs(replay)[: span["end"] - len(before)]
            == logprobs(result)[len(before) : span["end"]]
        )


def test_a_prompt_that_was_half_scored_is_scored_again(engine, folders):
    def update():
        engine.update_weights_from_disk(folders[1])

    with interrupted(engine, update, 1, logprob_start_len=0) as future:
        kept = future.result()["meta_info"]
    fresh = generate(engine, logprob_start_len=0)["meta_info"]
    for name in ("input_token_logprobs", "output_token_logprobs", "system_fingerprint"):
        assert kept[name] == fresh[name]


def test_an_aborted_request_returns_what_it_has(engine):
    with interrupted(engine, engine.pause, 10) as future:
        result = future.result()
        with pytest.raises(UnavailableError, match="is paused; resume it"):
            generate(engine)
    assert result["meta_info"]["finish_reason"] == {"type": "abort"}
    assert 0 < len(logprobs(result)) < 60
    assert logprobs(result) == logprobs(generate(engine))[: len(logprobs(result))]
    assert engine.get_server_info()["stats"]["pages_used"] == 0


@pytest.fixture
def slow_waves(monkeypatch):
    monkeypatch.setattr("replique.engine.waves._WAVE", 2)
    monkeypatch.setattr("replique.engine.waves._WAVE_SECONDS", 0.2)


def waiting(engine):
    return engine.get_server_info()["stats"]["waiting"]


def finish_reasons(results):
    return [each["meta_info"]["finish_reason"]["type"] for each in results]


def test_an_abort_ends_all_of_a_call_that_is_still_starting(folders, slow_waves):
    with ThreadPoolExecutor(1) as pool, Engine(folders[0], device="cpu", **SIZES) as engine:
        engine.pause("keep")
        future = pool.submit(engine.generate, None, LONG, [PROMPT] * 8)
        wait_until(lambda: waiting(engine), interval=0.001)
        engine.pause()
        assert finish_reasons(future.result(30)) == ["abort"] * 8


@pytest.mark.parametrize("on_a_thread", [False, True])
def test_an_event_loop_can_abort_its_own_calls_as_they_start(engine, slow_waves, on_a_thread):
    async def abort_two_calls():
        engine.pause("keep")
        calls = asyncio.gather(*(engine.async_generate(None, LONG, [PROMPT] * 8) for _ in "ab"))
        while waiting(engine) <= 8:  # Then both have begun.
            await asyncio.sleep(0.001)
        if on_a_thread:
            await asyncio.to_thread(engine.pause)
        else:
            engine.pause()
        return await asyncio.wait_for(calls, 30)

    for _ in range(2):  # Each has a new loop.
        first, second = asyncio.run(abort_two_calls())
        assert finish_reasons(first + second) == ["abort"] * 16


def test_an_aborted_prompt_is_not_passed_off_as_scored(engine):
    with (
        interrupted(engine, engine.pause, 1, logprob_start_len=0) as future,
        pytest.raises(UnavailableError, match="before its prompt was scored"),
    ):
        future.result()


def test_waiting_lets_running_requests_finish(engine):
    with interrupted(engine, lambda: engine.pause("wait"), 10) as future:
        assert engine.get_server_info()["stats"]["running"] == 0
        result = future.result()
    assert logprobs(result) == logprobs(generate(engine))


def test_requests_that_are_kept_or_arrive_during_sleep_keep_their_bits(engine):
    with ThreadPoolExecutor(1) as pool:
        with interrupted(engine, lambda: engine.sleep(mode="keep"), 10) as kept:
            steps = engine.get_server_info()["stats"]["steps"]
            late = pool.submit(generate, engine)
            wait_until(lambda: waiting(engine) == 2)
            assert not engine.wake_up(["weights"])
            assert engine.get_server_info()["stats"]["steps"] == steps
        assert logprobs(kept.result()) == logprobs(late.result()) == logprobs(generate(engine))


def test_flushing_and_releasing_leave_nothing_cached(engine):
    def cached():
        return generate(engine, SAMPLED)["meta_info"]["cached_tokens"]

    assert (cached(), cached() > 0) == (0, True)
    engine.flush_cache()
    assert (cached(), cached() > 0) == (0, True)
    engine.release_memory_occupation(["kv_cache"])
    with pytest.raises(UnavailableError, match="is asleep; wake it up"):
        cached()
    engine.resume_memory_occupation()
    assert cached() == 0


def test_an_engine_with_no_room_to_wake_stays_asleep(engine, monkeypatch):
    def allocate(size):
        raise torch.OutOfMemoryError

    expected = bits(engine)
    engine.sleep()
    with monkeypatch.context() as patch:
        patch.setattr(engine._model.worker.replica.shard.kernels, "allocate", allocate)
        with pytest.raises(RequestError, match="too little free memory"):
            engine.wake_up()
    assert engine.is_sleeping()
    assert engine.wake_up()
    assert bits(engine) == expected


def test_wrong_arguments_are_refused_by_name(engine):
    for field, call in {
        "mode": lambda: engine.pause("freeze"),
        "level": lambda: engine.sleep(3),
        "tags": lambda: engine.wake_up("weights"),
        "model_path": lambda: engine.update_weights_from_disk(None),
        "named_tensors": lambda: engine.update_weights_from_tensor(iter(())),
        "sampling_params.resume_token_ids": lambda: generate(
            engine, SAMPLED | {"resume_token_ids": [5] * 8}
        ),
    }.items():
        with pytest.raises(RequestError) as refusal:
            call()
        assert refusal.value.field == field
    assert not engine.is_paused()
    assert not engine.is_sleeping()


@pytest.mark.gpu
def test_sleep_frees_the_weights_and_the_cache(folders):
    with Engine(folders[0], device="cuda", **SIZES, disable_tma=not gpu.tma) as engine:
        expected, awake = bits(engine), torch.cuda.memory_allocated()
        engine.sleep()
        weights, cache = engine._model.worker.model.weight_bytes(1), 2048 * 2 * 2 * 64 * 2
        assert awake - torch.cuda.memory_allocated() >= weights + cache
        engine.wake_up()
        assert bits(engine) == expected
