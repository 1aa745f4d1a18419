"""The pool against scripted workers, over real gRPC."""

import asyncio
import socket
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from replique.core.constraints import GrammarSpec, Regex
from replique.core.request import GenerationRequest, SamplingParams
from replique.core.shared import SharedList
from replique.errors import GrammarError, OverloadedError, RequestError, UnavailableError
from replique.gateway.workers import attempt, fleet
from replique.gateway.workers.config import PoolConfig
from replique.gateway.workers.pool import WorkerPool
from replique.inference import server
from replique.inference.server import WorkerServer
from replique.proto import large_results
from replique.runtime import discovery
from replique.runtime.rpc import Security
from tests.support.mesh import start_scripted_worker
from tests.support.scripted_worker import scripted_output, serving, until

pytestmark = pytest.mark.anyio

PATIENT = {"failover_timeout": 60, "worker_timeout": 60}
"""No deadline passes on a busy machine, unless a test is about that deadline."""


def request(first_token=5, tokens=40, **sampling):
    return GenerationRequest(
        "id", [first_token, 6, 7], SamplingParams(max_tokens=tokens, **sampling)
    )


def token_ids(events):
    return [token for event in events for token in event.token_ids]


@asynccontextmanager
async def pool_of(addresses, serving_workers, **config):
    registry, config = CollectorRegistry(), PoolConfig(**PATIENT | config)
    async with WorkerPool(addresses, Security(), registry, config) as pool:
        pool.metric = lambda name, **labels: registry.get_sample_value(
            f"replique_gateway_{name}", labels
        )
        await until(lambda: pool.metric("workers", state="serving") == serving_workers)
        yield pool


@asynccontextmanager
async def cluster(*fingerprints, **config):
    async with AsyncExitStack() as stack:
        workers = [await stack.enter_async_context(serving(fingerprint=f)) for f in fingerprints]
        addresses = [worker.address for worker in workers]
        yield await stack.enter_async_context(pool_of(addresses, len(workers), **config)), workers


async def collect(stream):
    return [event async for event in stream]


async def read_tokens(stream, count):
    events = []
    while len(token_ids(events)) < count:
        events.append(await anext(stream))
    return events


async def held_midway(pool, workers, generation):
    """A stream that has given 10 tokens, those events, and the worker that holds it there."""
    for worker in workers:
        worker.hold_at = 10
    stream = pool.generate(generation)
    events = await read_tokens(stream, 10)
    (holder,) = [worker for worker in workers if worker.live]
    for worker in workers:
        worker.hold_at = 10 if worker is holder else None
    return stream, events, holder


async def test_requests_with_one_id_each_get_their_own_tokens():
    async with cluster("a", "a") as (pool, _):
        requests = [request(first_token) for first_token in range(100)]
        replies = await asyncio.gather(*(collect(pool.generate(each)) for each in requests))
    assert list(map(token_ids, replies)) == list(map(scripted_output, requests))
    assert {event.request_id for events in replies for event in events} == {"id"}


@pytest.mark.parametrize("breaks", [False, True])
async def test_a_scored_prompt_that_travels_in_parts_arrives_whole(monkeypatch, breaks):
    generations = [
        replace(request(prompt_logprobs=2), prompt_ids=list(range(1, length)))
        for length in (22, 25, 5)
    ]
    parts = []

    def split(events):
        for event in large_results.split_tables(events):
            parts.extend(filter(None, [len(event.prompt_logprobs)]))
            yield event

    async def send(self, events, *others, send=WorkerServer._to_message):
        nonlocal breaks
        if breaks and events[0].prompt_logprobs and events[0].token_ids:
            breaks = False
            raise ConnectionError("after a prompt's first parts")
        return await send(self, events, *others)

    async def scores(pool):
        replies = await asyncio.gather(*(collect(pool.generate(each)) for each in generations))
        return [[each.prompt_logprobs for each in run if each.prompt_logprobs] for run in replies]

    async with cluster("a") as (pool, _):
        whole = await scores(pool)
        assert [len(table) for (table,) in whole] == [20, 23, 3]
        monkeypatch.setattr(large_results, "_LOGPROBS_IN_A_PART", 15)
        monkeypatch.setattr(large_results, "_LARGE_BYTES", 0)
        monkeypatch.setattr(server, "split_tables", split)
        monkeypatch.setattr(WorkerServer, "_to_message", send)
        assert await scores(pool) == whole
    assert (max(parts), breaks) == (5, False)


async def lose(worker):
    await worker.rpc.stop()


async def stall(worker):
    worker.stall = 100


async def fail(worker):
    worker.fail(RuntimeError("CUDA error"))


async def drain_at_once(worker):
    await worker.server.drain(0, asyncio.Event())


@pytest.mark.parametrize("fault", [lose, stall, fail, drain_at_once])
async def test_failover_is_invisible_to_the_reader(fault):
    generation = request(logprobs=2, prompt_logprobs=0)
    async with cluster("a", "a") as (pool, workers):
        undisturbed = await collect(pool.generate(generation))
        stream, events, holder = await held_midway(pool, workers, generation)
        await fault(holder)
        events += await collect(stream)
        reason = "drained" if fault is drain_at_once else "lost"
        assert pool.metric("failovers_total", reason=reason) == 1

    assert token_ids(events) == scripted_output(generation)
    for name in ("logprobs", "prompt_logprobs", "fingerprint"):
        joined = [
            [x for event in run for x in getattr(event, name)] for run in (events, undisturbed)
        ]
        assert joined[0] == joined[1] != []
    assert [event.finish_reason for event in events if event.finish_reason] == ["length"]
    assert {event.cached_tokens for event in events} == {0}


async def test_request_leaves_a_paused_worker():
    generation = request()
    with start_scripted_worker("--hold-at", 3) as paused:
        async with serving() as spare:
            spare.stall = 100
            async with pool_of([paused.address, spare.address], 1, worker_timeout=2) as pool:
                stream = pool.generate(generation)
                events = await read_tokens(stream, 3)
                spare.stall = 0
                paused.pause()
                events += await collect(stream)
                assert pool.metric("failovers_total", reason="lost") == 1
                paused.resume()
                await until(lambda: pool.metric("workers", state="serving") == 2)
    assert token_ids(events) == scripted_output(generation)


async def test_two_fingerprints_are_never_spliced():
    async with cluster("a", "b", failover_timeout=0.2) as (pool, workers):
        stream, _, holder = await held_midway(pool, workers, request())
        await lose(holder)
        with pytest.raises(UnavailableError, match="same fingerprint"):
            await anext(stream)
        (survivor,) = set(workers) - {holder}
        assert (await collect(pool.generate(request())))[0].fingerprint == survivor.info.fingerprint


async def test_new_requests_all_get_the_fingerprint_of_most_workers():
    async with cluster("z", "a", "a") as (pool, _):
        replies = await asyncio.gather(*(collect(pool.generate(request())) for _ in range(12)))
        assert {events[0].fingerprint for events in replies} == {"a"} == {pool.info().fingerprint}


async def test_request_that_kills_workers_is_not_given_all_of_them():
    async with cluster(*"aaaa", max_failovers=1) as (pool, workers):
        for worker in workers:
            worker.hold_at = 0
        reply = asyncio.create_task(collect(pool.generate(request())))
        for _ in range(2):
            await until(lambda: any(worker.live for worker in workers))
            await fail(next(worker for worker in workers if worker.live))
        with pytest.raises(UnavailableError, match="2 times"):
            await reply
        assert not any(worker.live for worker in workers)


async def test_request_that_kills_two_workers_at_one_token_is_not_given_the_last():
    async with cluster(*"aaa", failover_timeout=0.2) as (pool, workers):
        stream, _, first = await held_midway(pool, workers, request())
        for worker in workers:
            worker.hold_at = 10
        reply = asyncio.create_task(collect(stream))
        await lose(first)
        await until(lambda: any(worker.live for worker in workers if worker is not first))
        await lose(next(worker for worker in workers if worker.live and worker is not first))
        with pytest.raises(UnavailableError, match="the last one"):
            await reply


async def test_request_that_advances_between_two_losses_gets_the_last_worker():
    async with cluster(*"aaa") as (pool, workers):
        stream, events, first = await held_midway(pool, workers, request())
        others = [worker for worker in workers if worker is not first]
        for worker in others:
            worker.hold_at = 11
        await lose(first)
        events += await read_tokens(stream, 1)
        second, last = sorted(others, key=lambda worker: not worker.live)
        last.hold_at = None
        await lose(second)
        assert token_ids(events + await collect(stream)) == scripted_output(request())


async def test_request_waits_for_its_only_worker_to_return():
    async with cluster("a") as (pool, workers):
        stream, events, holder = await held_midway(pool, workers, request())
        await lose(holder)
        await until(lambda: pool.metric("workers", state="unreachable") == 1)
        with pytest.raises(UnavailableError):
            await anext(pool.generate(request()))
        async with serving(holder.address, fingerprint="a"):
            events += await collect(stream)
    assert token_ids(events) == scripted_output(request())


async def test_draining_worker_finishes_its_requests_and_takes_no_more():
    async with cluster("a", "a", max_failovers=0) as (pool, workers):
        stream, events, holder = await held_midway(pool, workers, request())
        draining = asyncio.create_task(holder.server.drain(600, asyncio.Event()))
        await asyncio.gather(*(collect(pool.generate(request())) for _ in range(6)))
        assert len(holder.live) == 1
        holder.hold_at = None
        events += await collect(stream)
        await draining
        assert pool.metric("failovers_total", reason="lost") == 0
    assert token_ids(events) == scripted_output(request())


async def test_full_worker_is_passed_over_and_a_full_fleet_refuses():
    async with cluster("a", "a") as (pool, workers):
        for full, other in (workers, workers[::-1]):
            full.places, other.places = 0, 1
            assert token_ids(await collect(pool.generate(request()))) == scripted_output(request())
        other.places = 0
        with pytest.raises(OverloadedError):
            await collect(pool.generate(request()))


async def test_resumed_request_waits_for_room_in_a_full_queue():
    async with cluster("a", "a") as (pool, workers):
        stream, events, holder = await held_midway(pool, workers, request())
        (other,) = set(workers) - {holder}
        other.places = 0
        await lose(holder)
        rest = asyncio.create_task(collect(stream))
        await until(lambda: other.refusals > 3)  # More than a new request would put up with.
        other.places = 1
        assert token_ids(events + await rest) == scripted_output(request())


async def test_two_gateways_loads_add_up_to_their_workers():
    async with cluster("a") as (first, (worker,)), pool_of([worker.address], 1) as second:
        worker.hold_at = 1
        streams = [pool.generate(request()) for pool in [first] * 6 + [second] * 3]
        await asyncio.gather(*(read_tokens(stream, 1) for stream in streams))
        cache = {"pages_used": 1, "pages_total": 4, "cache_tokens": 64}
        worker.stats = lambda: SimpleNamespace(running=3, waiting=6, **cache)
        await until(lambda: (first.load(), second.load()) == ((2, 4, 0.25), (1, 2, 0.25)))
        for stream in streams:
            await stream.aclose()
        assert first.load()[:2] == second.load()[:2] == (0, 0)


@pytest.mark.parametrize("reads_shared", [True, False], ids=["this release", "an older worker"])
async def test_choices_reach_a_worker_with_one_copy_of_their_prompt(reads_shared, monkeypatch):
    status, received = WorkerServer._status, []
    monkeypatch.setattr(WorkerServer, "_status", lambda self: cleared(status(self)))

    def cleared(message):
        message.reads_shared &= reads_shared
        return message

    generation = replace(request(tokens=2), prompt_ids=SharedList(range(5, 500)))
    async with cluster("a") as (pool, (worker,)):
        worker.on_submit = received.append
        await asyncio.gather(*(collect(pool.generate(generation)) for _ in range(50)))
    assert [each.prompt_ids for each in received] == [generation.prompt_ids] * 50
    assert len({id(each.prompt_ids) for each in received}) == (1 if reads_shared else 50)


async def test_closing_a_stream_aborts_its_request():
    async with cluster("a") as (pool, (worker,)):
        async with aclosing(pool.generate(request(tokens=10**6))) as stream:
            await read_tokens(stream, 1)
            assert worker.live
        await until(lambda: not worker.live)


async def test_slow_reader_leaves_the_worker_and_misses_nothing(monkeypatch):
    monkeypatch.setattr(attempt, "MAX_UNREAD", 20)
    generation = request(tokens=300)
    async with cluster("a", max_failovers=0) as (pool, (worker,)):
        worker.hold_at = 200
        stream = pool.generate(generation)
        events = [await anext(stream)]
        await until(lambda: not worker.live)
        worker.hold_at = None
        events += await collect(stream)
    assert token_ids(events) == scripted_output(generation)


async def test_bad_requests_keep_their_field_and_spare_the_stream():
    def refuse_grammars(generation):
        if generation.grammar:
            raise GrammarError("schema.\ud800", "is wrong")

    async with cluster("a") as (pool, workers):
        stream, events, holder = await held_midway(pool, workers, request())
        holder.on_submit = refuse_grammars
        for bad, kind, field in (
            (request(first_token=-1), RequestError, "prompt"),
            (request(seed=2**64), RequestError, "seed"),
            (replace(request(), cache_salt="\ud800"), RequestError, "cache_salt"),
            (replace(request(), grammar=GrammarSpec(Regex("a"))), GrammarError, "schema."),
        ):
            with pytest.raises(kind) as refusal:
                await collect(pool.generate(bad))
            assert refusal.value.field.startswith(field)
        holder.hold_at = None
        assert token_ids(events + await collect(stream)) == scripted_output(request())
        assert pool.metric("failovers_total", reason="lost") == 0


async def test_constrained_requests_go_to_a_worker_that_has_a_pod():
    async with serving() as without, serving() as with_pod:
        without.has_masks = False
        without.hold_at = 0
        async with pool_of([without.address, with_pod.address], 2) as pool, asyncio.timeout(60):
            constrained = replace(request(), grammar=GrammarSpec(Regex("a")))
            replies = await asyncio.gather(*(collect(pool.generate(constrained)) for _ in range(4)))
    assert [token_ids(events) for events in replies] == [scripted_output(request())] * 4


async def test_workers_come_and_go_with_their_name(monkeypatch):
    listed = []

    def look_up(host, port):
        if not listed:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [discovery.Endpoint(worker.address, host) for worker in listed]

    monkeypatch.setattr(discovery, "_look_up", look_up)
    monkeypatch.setattr(fleet, "discover", lambda names: discovery.discover(names, interval=0.01))
    async with serving() as old, serving() as new, pool_of(["workers:1"], 0) as pool:
        listed.append(old)
        await until(lambda: pool.metric("workers", state="serving") == 1)
        stream, events, _ = await held_midway(pool, [old], request())
        listed[:] = [new]
        await until(lambda: pool.metric("worker_running_requests", worker=new.address) is not None)
        assert token_ids(await collect(pool.generate(request()))) == scripted_output(request())
        old.hold_at = None
        assert token_ids(events + await collect(stream)) == scripted_output(request())
        assert pool.metric("failovers_total", reason="lost") == 0


@pytest.mark.parametrize(
    ("mode", "state"), [("raw_logprobs", "serving"), ("processed_logprobs", "mismatched")]
)
async def test_an_older_worker_serves_only_raw_logprobs(mode, state, monkeypatch):
    status = WorkerServer._status

    def older_status(server):
        message = status(server)
        message.reads_shared = False
        return message

    monkeypatch.setattr(WorkerServer, "_status", older_status)
    async with serving() as worker, pool_of([worker.address], 0, logprobs_mode=mode) as pool:
        await until(lambda: pool.metric("worker_running_requests", worker=worker.address) == 0)
        assert pool.metric("workers", state=state) == 1


async def test_worker_with_another_tokenizer_is_never_used():
    async with (
        serving(tokenizer_digest="theirs") as worker,
        pool_of([worker.address], 0, tokenizer_digest="ours") as pool,
    ):
        await until(lambda: pool.metric("workers", state="mismatched") == 1)
        with pytest.raises(UnavailableError):
            pool.info()
