import asyncio
from collections import UserDict
from contextlib import aclosing
from dataclasses import replace

import psutil
import pytest

from replique.core.constraints import Choice, GrammarSpec, Regex
from replique.core.vocabulary import Vocabulary
from replique.errors import (
    GrammarError,
    OverloadedError,
    RequestError,
    StartupError,
    UnavailableError,
)
from replique.inference.config import WorkerConfig
from replique.inference.execution.ranks import Followers
from replique.inference.local import LocalStream
from replique.inference.worker import Worker
from tests.support.checkpoints import write_checkpoint
from tests.support.invariance import local_masks
from tests.support.mesh import wait_until
from tests.support.worker import Caller, generate, request

END = 2
PROMPT = [40, 41, 42]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("tiny"))
    return WorkerConfig(str(folder), device="cpu", max_num_seqs=2, max_queued_requests=2)


@pytest.fixture(scope="module")
def worker(config):
    with Worker(config, local_masks, progress=False) as worker:
        yield worker


def reply_to(worker, **options):
    return generate(worker, [request(PROMPT, **options)])[0]


def endless(name):
    return request(PROMPT, name, ignore_eos=True)


def settled(worker):
    """The statistics once the worker has nothing left to do."""
    wait_until(lambda: not ((now := worker.stats()).running or now.waiting or worker.stalled_for()))
    return worker.stats()


def test_an_end_token_stops_output_unless_it_is_ignored_or_too_early(worker):
    eager = {"logit_bias": {END: 100}, "max_tokens": 5}
    assert reply_to(worker, **eager).token_ids == [END]
    assert reply_to(worker, ignore_eos=True, **eager).token_ids == [END] * 5
    patient = reply_to(worker, min_tokens=3, **eager)
    assert (patient.token_ids.index(END), patient.finish_reason) == (3, "stop")


def test_a_long_logit_bias_is_not_read_again_for_each_token_before_min_tokens(worker):
    class CountedBias(UserDict):
        reads = 0

        def __getitem__(self, token):
            self.reads += 1
            return super().__getitem__(token)

    def reads(length):
        bias = CountedBias(dict.fromkeys(range(100), 1.0))
        reply_to(worker, logit_bias=bias, min_tokens=length, max_tokens=length)
        return bias.reads

    assert reads(20) == reads(2)


def test_no_token_limit_means_the_rest_of_the_context(worker):
    prompt = [7] * (worker.info.max_model_len - 3)
    (reply,) = generate(worker, [request(prompt, ignore_eos=True)])
    assert (len(reply.token_ids), reply.finish_reason) == (3, "length")


def test_logprobs_are_taken_before_biases_penalties_and_temperature(worker):
    plain = reply_to(worker, max_tokens=1, logprobs=5).logprobs[0]
    bent = {"logit_bias": {9: 100}, "temperature": 0.3, "repetition_penalty": 2}
    biased = reply_to(worker, max_tokens=1, logprobs=5, **bent).logprobs[0]
    assert (biased.token_id, biased.top) == (9, plain.top)
    assert biased.logprob < plain.logprob == plain.top[0][1]


def test_a_stop_token_ends_constrained_output_only_where_the_grammar_may_end(worker):
    letter = Vocabulary.from_folder(worker.folder).tokens.index(b"a")
    grammar, bias = GrammarSpec(Regex("a{3,9}")), {letter: 100}
    reply = reply_to(worker, grammar=grammar, logit_bias=bias, stop_token_ids=(letter,))
    assert (reply.token_ids, reply.finish_reason) == ([letter] * 4, "stop")


def test_ignoring_end_tokens_adds_no_text_to_constrained_output(worker):
    reply = reply_to(worker, grammar=GrammarSpec(Choice(("ab",))), ignore_eos=True, max_tokens=9)
    token_bytes = Vocabulary.from_folder(worker.folder).tokens
    assert b"".join(token_bytes[token] for token in reply.token_ids) == b"ab"
    assert len(reply.token_ids) == 9


def test_a_right_draft_is_confirmed_in_one_step(worker):
    options = {"temperature": 1, "seed": 3, "max_tokens": 100, "ignore_eos": True}
    slow = reply_to(worker, **options)
    steps = settled(worker).steps
    assert reply_to(worker, draft_ids=slow.token_ids, **options) == slow
    assert settled(worker).steps == steps + 1


def test_a_broken_grammar_harms_no_neighbour(worker):
    good, alone = request(PROMPT, "good", max_tokens=8), reply_to(worker, max_tokens=8)
    bad, beside = generate(worker, [request(PROMPT, grammar=GrammarSpec(Regex("("))), good])
    assert isinstance(bad.error, GrammarError)
    assert beside == alone


@pytest.mark.parametrize(
    ("field", "bad"),
    [
        ("prompt", request([])),
        ("prompt", request([512])),
        ("prompt", request([1] * 2048)),
        ("max_tokens", request(PROMPT, max_tokens=2046)),
        ("temperature", request(PROMPT, temperature=float("nan"))),
        ("seed", request(PROMPT, seed=2**63)),
        ("logit_bias", request(PROMPT, logit_bias={-1: 1})),
        ("logit_bias.4", request(PROMPT, logit_bias={4: float("inf")})),
        ("min_tokens", request(PROMPT, min_tokens=5, max_tokens=4)),
        ("min_tokens", request(PROMPT, min_tokens=1, grammar=GrammarSpec(Regex("a")))),
        ("resume_ids", replace(request(PROMPT, max_tokens=1), resume_ids=[5])),
    ],
)
def test_a_bad_request_is_refused_by_field(worker, field, bad):
    with pytest.raises(RequestError) as refusal:
        Caller(worker).submit(bad)
    assert refusal.value.field == field


def test_a_full_queue_refuses_and_aborts_free_every_page(worker):
    caller = Caller(worker)
    caller.submit(*map(endless, "abcd"))
    with pytest.raises(OverloadedError):
        caller.channel.submit(endless("e"))
    while not caller.replies["a"].token_ids:
        caller.read()
    assert worker.stats().pages_used
    caller.channel.close()
    assert settled(worker).pages_used == 0


def test_a_local_stream_serves_several_event_loops_and_aborts_when_closed(worker):
    stream = LocalStream(worker)

    async def first_tokens():
        tokens = []
        async with aclosing(stream.generate(endless("same id"))) as events:
            async for event in events:
                tokens += event.token_ids
                if len(tokens) >= 4:
                    return tokens[:4]
        return None

    async def twice():
        return await asyncio.gather(first_tokens(), first_tokens())

    expected = reply_to(worker, max_tokens=4, ignore_eos=True).token_ids
    assert asyncio.run(twice()) + asyncio.run(twice()) == [expected] * 4
    assert settled(worker).pages_used == 0


def test_closing_fails_running_requests(config):
    with Worker(config, progress=False) as worker:
        caller = Caller(worker)
        caller.submit(*map(endless, "abc"))
    caller.finish()
    assert isinstance(caller.replies["c"].error, UnavailableError)


def test_the_fingerprint_follows_weights_and_dtype_but_not_capacity(tmp_path, config, worker):
    def fingerprint(**changes):
        with Worker(replace(config, **changes), progress=False) as other:
            return other.info.fingerprint

    same, other = write_checkpoint(tmp_path / "same"), write_checkpoint(tmp_path / "other", seed=1)
    assert fingerprint(model=str(same), max_num_seqs=7, threads=1) == worker.info.fingerprint
    assert fingerprint(model=str(other)) != worker.info.fingerprint
    assert fingerprint(dtype="float32") != worker.info.fingerprint


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"memory_fraction": 1e-9}, "--gpu-memory-utilization"),
        ({"max_model_len": 4096}, "2048"),
        ({"kv_cache_tokens": 100, "max_model_len": 200}, "--max-model-len"),
        ({"kv_cache_tokens": 10**12}, "--kv-cache-tokens"),
        ({"tp_size": 3}, "1, 2"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"dtype": "int8"}, "bfloat16"),
    ],
)
def test_a_setting_that_cannot_work_stops_the_start(config, changes, advice):
    with pytest.raises(StartupError, match=advice):
        Worker(replace(config, **changes), progress=False)


def test_the_default_context_is_the_longest_that_fits(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("replique.inference.execution.memory.available_memory", lambda: 2 << 20)
    folder = write_checkpoint(tmp_path, max_position_embeddings=1 << 16)
    config = WorkerConfig(str(folder), device="cpu", max_num_seqs=2, max_num_batched_tokens=64)
    with Worker(config, progress=False) as worker:
        longest = worker.info.max_model_len
        (reply,) = generate(worker, [request([40] * (longest - 2), max_tokens=2, ignore_eos=True)])
    assert len(reply.token_ids) == 2
    assert f"The context is {longest} tokens" in caplog.text
    with pytest.raises(StartupError, match=f"a cache of {longest} tokens"):
        Worker(replace(config, max_model_len=longest + 16), progress=False)


def test_a_dead_rank_fails_callers_and_leaves_no_process(config):
    before = set(psutil.Process().children())
    with Worker(replace(config, tp_size=2), progress=False) as worker:
        (rank,) = set(psutil.Process().children()) - before
        caller = Caller(worker)
        caller.submit(endless("victim"))
        while not caller.replies["victim"].token_ids:
            caller.read()
        rank.kill()
        caller.finish()
        assert "rank 1" in str(caller.replies["victim"].error)
        with pytest.raises(UnavailableError):
            caller.submit(endless("later"))
    assert set(psutil.Process().children()) == before


def test_a_rank_that_dies_before_the_ranks_meet_stops_the_start(config, monkeypatch):
    before, await_start = set(psutil.Process().children()), Followers.await_start

    def start_and_kill(followers):
        await_start(followers)
        (rank,) = set(psutil.Process().children()) - before
        rank.kill()

    monkeypatch.setattr(Followers, "await_start", start_and_kill)
    with pytest.raises(StartupError, match="rank 1"):
        Worker(replace(config, tp_size=2), progress=False)


def test_closing_does_not_wait_for_a_frozen_rank(config):
    before = set(psutil.Process().children())
    worker = Worker(replace(config, tp_size=2), progress=False)
    (rank,) = set(psutil.Process().children()) - before
    rank.suspend()
    Caller(worker).submit(endless("stuck"))
    wait_until(lambda: worker.stats().running)
    worker.close()
    assert not rank.is_running()
