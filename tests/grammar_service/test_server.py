"""A real pod, spoken to message by message."""

import contextlib
import random

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from replique.core.vocabulary import Vocabulary
from replique.proto.grammar_conversions import spec_to_message, vocabulary_to_message
from replique.proto.grammar_pb2 import Failure
from replique.runtime.rpc import Security, open_blocking_channel
from tests.support.masks import (
    END,
    SPECS,
    VOCABULARY,
    connected,
    people,
    reference,
    schema,
    slow_spec,
)
from tests.support.mesh import start_grammar, wait_until
from tests.support.pod_stream import Stream, hello, opening


@pytest.fixture(scope="module")
def pod():
    with start_grammar("--grammar-max-vocabularies=2") as service:
        yield service


@pytest.fixture
def new_stream(pod):
    with open_blocking_channel(pod.address, Security()) as channel, contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(Stream(channel)))
    wait_until(lambda: pod.metric("replique_grammar_streams") == 0)
    assert pod.metric("replique_grammar_sessions") == 0
    assert "Traceback" not in pod.log()


def test_one_message_answers_a_step_and_a_mask_travels_once(pod, new_stream):
    stream = new_stream()
    stream.handshake()
    first = stream.ask(opening(0, people()))
    assert len(first.writes) == len(first.slots) == 1
    others = stream.ask(*(opening(session, people()) for session in range(1, 4)))
    assert (others.sessions, others.slots, others.writes) == ([1, 2, 3], [*first.slots] * 3, [])
    assert "request_id=ticket-7" in pod.log()


def test_vocabularies_are_learnt_once_and_unused_ones_make_room(pod, new_stream):
    first, second, third = (
        Vocabulary((*VOCABULARY.tokens, word), (END,)) for word in (b"x1", b"x2", b"x3")
    )
    streams = [new_stream() for _ in range(3)]
    asked = [s.handshake(v) for s, v in zip(streams, (first, first, second), strict=True)]
    assert asked == [True, False, True]
    with pytest.raises(grpc.RpcError, match="--grammar-max-vocabularies"):
        new_stream().handshake(third)
    streams[2].close()
    wait_until(lambda: pod.metric("replique_grammar_streams") == 2)
    assert new_stream().handshake(third)
    assert pod.metric("replique_grammar_vocabularies") == 2


@pytest.mark.parametrize(
    ("messages", "field"),
    [
        ([{"calls": {}}], "hello"),
        ([{"raw": b"\xff\xff"}], "message"),
        ([{"hello": hello() | {"grammar_version": "0"}}], "hello.grammar_version"),
        ([{"hello": hello() | {"slots": 0}}], "hello.slots"),
        ([{"hello": hello() | {"slots": 2**31}}], "hello.slots"),
        ([{"hello": hello() | {"vocabulary_digest": "*"}}], "hello.vocabulary_digest"),
        ([{"hello": hello() | {"vocabulary_digest": "0" * 32}}, {"calls": {}}], "vocabulary"),
        (
            [
                {"hello": hello() | {"vocabulary_digest": "0" * 32}},
                {"vocabulary": vocabulary_to_message(VOCABULARY)},
            ],
            "vocabulary",
        ),
    ],
)
def test_bad_handshake_is_refused_by_name(new_stream, messages, field):
    stream = new_stream()
    for message in messages:
        stream.send(**message)
    code, details = stream.refusal()
    assert (code, details.partition(":")[0]) == ("INVALID_ARGUMENT", field)


@pytest.mark.parametrize(
    ("calls", "field"),
    [
        ([{"session": 1}], "session"),
        ([opening(1, b"\xff")], "spec"),
        ([opening(1, b"")], "grammar"),
        ([opening(1, people(), tokens=[2**32 - 1])], "tokens"),
        ([opening(1, slow_spec(0)), {"session": 1}], "session"),
    ],
)
def test_bad_call_ends_its_session_and_not_the_stream(new_stream, calls, field):
    stream = new_stream()
    stream.handshake()
    [failure] = stream.ask(*calls).failures
    assert (failure.session, failure.kind, failure.field) == (1, Failure.KIND_REFUSED, field)
    assert stream.ask(opening(2, people())).sessions == [2]


@pytest.mark.parametrize("column", ["sessions", "token_counts", "max_forced", "tokens", "drafts"])
def test_columns_that_disagree_end_the_stream(new_stream, column):
    stream = new_stream()
    stream.handshake()
    stream.send(calls={column: [1]})
    code, details = stream.refusal()
    assert (code, details.partition(":")[0]) == ("INVALID_ARGUMENT", "calls")


def test_draft_is_cut_to_the_streams_slots(new_stream):
    stream = new_stream()
    stream.handshake(slots=3)
    draft = [step[0] for step in reference(people(), 0, 40)]
    answers = stream.ask(opening(0, people(), draft=draft, max_forced=2**32 - 1))
    assert answers.drafts == draft[:2]


def test_random_calls_harm_no_other_worker(pod, new_stream):
    rng, stream = random.Random(0), new_stream()
    stream.handshake()
    specs = [spec_to_message(spec).SerializeToString() for spec in SPECS]

    def spoilt(spec):
        at = rng.randrange(len(spec))
        return spec[:at] + rng.randbytes(rng.randrange(2)) + spec[at + rng.randrange(2) :]

    def numbers():
        return [rng.choice([rng.randrange(400), 2**32 - 1]) for _ in range(rng.choice([0, 0, 3]))]

    with connected(pod) as decoder:
        for spec in SPECS:
            decoder.start(spec)
        for session in range(1000):
            call = (
                opening(session, spoilt(rng.choice(specs))) if session % 4 else {"session": 2**60}
            )
            call |= {"tokens": numbers(), "draft": numbers(), "max_forced": rng.choice([0, 2**31])}
            outcome = stream.ask(call)
            failed = [failure.session for failure in outcome.failures]
            assert [*outcome.sessions, *failed] == [call["session"]]
            decoder.step(timeout=0)
        decoder.finish()


def test_health_metrics_and_logs_tell_what_happened(pod):
    names = ("masks_total", "compile_seconds_count", "mask_seconds_count", "refusals_total")
    before = [pod.metric(f"replique_grammar_{name}") for name in names]
    with connected(pod) as decoder:
        health = health_pb2_grpc.HealthStub(open_blocking_channel(pod.address, Security()))
        status = health.Check(health_pb2.HealthCheckRequest(), timeout=30).status
        assert status == health_pb2.HealthCheckResponse.SERVING
        for _ in range(3):
            decoder.start(people("a private name"), length=10)
        decoder.start(schema({"properties": {"a private name": {"type": 7}}}), valid=False)
        decoder.run_until(lambda: not decoder.live)
    after = [pod.metric(f"replique_grammar_{name}") for name in names]
    assert [now - then for then, now in zip(before, after, strict=True)] == [30, 2, 30, 1]
    assert pod.metric("replique_grammar_cache_bytes") > 0
    assert "grammar refused request_id=request-3" in pod.log()
    assert "private" not in pod.log()
