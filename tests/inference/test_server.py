"""The worker's gRPC service, as a caller's own client sees it."""

import asyncio
import gc
import threading
import weakref

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from replique.errors import RequestError, UnavailableError
from replique.inference import connection, server
from replique.proto.worker_conversions import events_from_message, request_from_message
from replique.proto.worker_pb2 import Commands, Error, GenerateRequest, GetStatusRequest, TokenEvent
from replique.proto.worker_pb2_grpc import WorkerStub
from replique.runtime.rpc import Security, open_channel
from tests.support.scripted_worker import scripted_output, serving, until

pytestmark = pytest.mark.anyio


@pytest.fixture
async def worker():
    async with serving() as worker, open_channel(worker.address, Security()) as channel:
        worker.channel, worker.stub = channel, WorkerStub(channel)
        yield worker


def message(request_id="", **sampling):
    return GenerateRequest(
        request_id=request_id, prompt_ids=[5, 6], sampling={"max_tokens": 20, **sampling}
    )


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as error:
        async for _ in call:
            pass
    return error.value.code().name, error.value.details()


async def is_serving(worker):
    reply = await HealthStub(worker.channel).Check(HealthCheckRequest())
    return reply.status == HealthCheckResponse.SERVING


async def test_generate_streams_an_acceptance_then_tokens_then_a_reason(worker):
    first, *rest = [event async for event in worker.stub.Generate(message(seed=4))]
    assert first == TokenEvent(fingerprint="scripted", seed=4)
    tokens = [token for event in rest for token in event.token_ids]
    assert tokens == scripted_output(request_from_message(message()))
    assert rest[-1].finish_reason == TokenEvent.FINISH_REASON_LENGTH


async def test_request_without_a_seed_is_told_the_one_it_got(worker):
    used = []
    worker.on_submit = lambda request: used.append(request.sampling.seed)
    told = [(await worker.stub.Generate(message()).read()).seed for _ in range(2)]
    assert told == used
    assert used[0] != used[1]


async def test_refusals_have_standard_codes(worker):
    code, details = await failure(worker.stub.Generate(message(temperature=float("nan"))))
    assert (code, details.split(":")[0]) == ("INVALID_ARGUMENT", "temperature")
    raw = worker.channel.unary_stream("/replique.worker.v1.Worker/Generate")
    assert (await failure(raw(b"\xff\xff")))[0] == "INVALID_ARGUMENT"
    raw = worker.channel.stream_stream("/replique.worker.v1.Worker/Multiplex")
    assert (await failure(raw(iter([b"\xff\xff"]))))[0] == "INVALID_ARGUMENT"
    worker.places = 0
    assert (await failure(worker.stub.Generate(message())))[0] == "RESOURCE_EXHAUSTED"


async def test_cancelling_a_call_aborts_its_requests(worker):
    worker.hold_at = 1
    single, shared = worker.stub.Generate(message()), worker.stub.Multiplex()
    await shared.write(Commands(submit=[message("a"), message("b")]))
    await until(lambda: len(worker.live) == 3)
    single.cancel()
    await until(lambda: len(worker.live) == 2)
    shared.cancel()
    await until(lambda: not worker.live)


async def test_one_message_carries_a_step_of_all_requests(worker):
    worker.hold_at = 0
    call = worker.stub.Multiplex()
    await call.write(Commands(submit=[message(str(index)) for index in range(50)]))
    await until(lambda: len(worker.live) == 50)
    worker.hold_at = None
    events = carriers = 0
    while events < 50 * 21:
        count = len((await call.read()).request_ids)
        events, carriers = events + count, carriers + bool(count)
    assert carriers <= 25


async def test_a_refused_request_is_freed_without_a_collection(worker, monkeypatch):
    class Parsed:
        sampling = message(seed=1).sampling

    def refuse(parsed, _):
        held.append(weakref.ref(parsed))
        raise RequestError("prompt", "is refused")

    held = []
    monkeypatch.setattr(server, "parse_request", lambda _: Parsed())
    monkeypatch.setattr(server, "request_from_message", refuse)
    gc.disable()
    try:
        await failure(worker.stub.Generate(message()))
        assert [each() for each in held] == [None]
    finally:
        gc.enable()


async def test_no_message_carries_two_long_scored_prompts(worker):
    worker.hold_at = 0
    call = worker.stub.Multiplex()
    requests = [message(name, prompt_logprobs=128) for name in "abc"]
    for request in requests:
        request.prompt_ids.extend([5] * 256)
    await call.write(Commands(submit=requests))
    await until(lambda: len(worker.live) == 3)
    worker.hold_at = None
    counts = []
    while sum(counts) < 3:
        events = events_from_message(await call.read())
        counts.append(sum(bool(event.prompt_logprobs) for event in events))
    assert max(counts) == 1


async def test_heartbeats_go_on_while_a_long_scored_prompt_is_converted(worker, monkeypatch):
    began, may_finish, convert = threading.Event(), threading.Event(), server.events_to_message

    def slow(events, *options):
        if any(event.prompt_logprobs for event in events):
            began.set()
            may_finish.wait(30)
        return convert(events, *options)

    monkeypatch.setattr(server, "events_to_message", slow)
    monkeypatch.setattr(server, "HEARTBEAT_SECONDS", 0.01)
    request, call = message("a", prompt_logprobs=1, max_tokens=1), worker.stub.Multiplex()
    request.prompt_ids.extend([5] * 2000)
    await call.write(Commands(submit=[request]))
    beats, scored = 0, []
    while not scored:
        events = await call.read()
        scored = [each for each in events.details if each.prompt_logprobs]
        beats += began.is_set() and events.HasField("status")
        if beats == 20:
            may_finish.set()
    assert (may_finish.is_set(), len(scored[0].prompt_logprobs)) == (True, 2001)


async def test_a_messages_requests_are_queued_together_or_else_as_far_as_there_is_room(worker):
    worker.hold_at, worker.places = 0, 300
    call = worker.stub.Multiplex()
    await call.write(Commands(submit=[message(f"a{index}") for index in range(200)]))
    await until(lambda: len(worker.live) == 200)
    assert worker.submissions == 1
    await call.write(Commands(submit=[message(f"b{index}") for index in range(200)]))
    await until(lambda: worker.refusals == 100)
    assert len(worker.live) == 300
    call.cancel()


async def test_bug_in_one_submission_spares_the_stream(worker):
    worker.on_submit = lambda request: 1 / (request.request_id != "bad")
    call = worker.stub.Multiplex()
    await call.write(Commands(submit=[message("bad"), message("good", max_tokens=1)]))
    details = []
    while len(details) < 3:
        details += (await call.read()).details
    assert details[0].error.kind == Error.KIND_UNAVAILABLE
    assert details[2].finish_reason == TokenEvent.FINISH_REASON_LENGTH


async def test_health_follows_the_step_loop(worker):
    assert await is_serving(worker)
    worker.stall = 11
    assert not await is_serving(worker)
    worker.stall = 0
    assert await is_serving(worker)


async def test_drain_refuses_new_calls_and_finishes_the_running_one(worker):
    worker.hold_at = 1
    running = worker.stub.Generate(message())
    await until(lambda: worker.live)
    draining = asyncio.create_task(worker.server.drain(30, asyncio.Event()))
    assert not await is_serving(worker)
    assert (await failure(worker.stub.Generate(message())))[0] == "UNAVAILABLE"
    assert (await worker.stub.GetStatus(GetStatusRequest())).running == 1
    worker.hold_at = None
    assert [event async for event in running][-1].finish_reason
    await draining


async def test_failure_ends_the_server_with_its_cause(worker):
    worker.hold_at = 1
    running = worker.stub.Generate(message())
    await until(lambda: worker.live)
    worker.fail(MemoryError("no room"))
    await worker.server.wait_for(asyncio.Event())
    with pytest.raises(UnavailableError, match="MemoryError: no room"):
        await worker.server.drain(30, asyncio.Event())
    assert (await failure(running))[0] == "UNAVAILABLE"


async def test_caller_that_does_not_read_is_dropped(worker, monkeypatch):
    monkeypatch.setattr(connection, "MAX_BACKLOG", 50)
    unread = connection.Connection(worker, on_close=lambda _: None)
    unread.submit(request_from_message(message("a", max_tokens=10**6)))
    await until(lambda: not worker.live)
    assert 50 < len(await unread.take()) < 60
    assert await unread.take() is None
