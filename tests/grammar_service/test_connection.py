"""A real pod, with each field of its stream taken to the limit beside an ordinary worker."""

import contextlib

import pytest

from replique.core.constraints import Choice, GrammarSpec, JsonSchema, Regex
from replique.errors import RequestError
from replique.grammar_service.connection import parse_message
from replique.grammar_service.protocol.limits import MAX_CALLS, MAX_SPEC_BYTES
from replique.proto.grammar_conversions import MAX_CHOICES
from replique.proto.grammar_pb2 import Failure
from replique.runtime.rpc import Security, open_blocking_channel
from tests.support import pod_extremes
from tests.support.masks import VOCABULARY, connected, people
from tests.support.mesh import start_grammar, wait_until
from tests.support.pod_stream import Stream, opening

SESSION_BYTES = 32 << 20
CALLS = pod_extremes.calls(VOCABULARY, scale=1 / 64)
VOCABULARIES = pod_extremes.vocabularies(scale=1 / 256)


@pytest.fixture(scope="module")
def pod():
    with start_grammar(f"--grammar-session-bytes={SESSION_BYTES}") as service:
        yield service
        assert "Traceback" not in service.log()


@pytest.fixture(scope="module")
def bystander(pod):
    with connected(pod) as decoder:
        yield decoder


@pytest.fixture
def stream(pod, bystander):
    """Another worker's session is under way throughout, and must get its usual masks."""
    bystander.start(people(), length=6)
    bystander.run_to(3)
    with (
        open_blocking_channel(pod.address, Security()) as channel,
        contextlib.closing(Stream(channel)) as stream,
    ):
        yield stream
        bystander.finish()
    wait_until(lambda: pod.metric("replique_grammar_session_bytes") == 0, interval=0.01)


@pytest.mark.parametrize("name", CALLS)
def test_a_field_at_its_limit_is_served_or_refused_by_name(stream, name):
    make, expected = CALLS[name]
    stream.handshake(slots=2**16)
    assert pod_extremes.outcome_of_calls(stream, make()) == expected


@pytest.mark.parametrize(
    ("data", "field"),
    [
        (pod_extremes.nested([3], b"\n\0" * 2**20), "opens"),
        (pod_extremes.nested([3], b"\n\0") * 2**19, "opens"),
        (pod_extremes.nested([3, 2], bytes(2**20)), "sessions"),
        (pod_extremes.nested([3, 8], bytes(2**10)) * 2**10, "closed"),
    ],
    ids=["opens", "opens in many messages", "sessions", "closed in many messages"],
)
def test_a_million_entries_are_refused_unparsed(data, field):
    with pytest.raises(RequestError, match=f"calls.{field}"):
        parse_message(data)


@pytest.mark.parametrize("name", VOCABULARIES)
def test_a_vocabulary_at_its_limit_is_learnt_or_refused_by_name(stream, name):
    make, expected = VOCABULARIES[name]
    assert pod_extremes.outcome_of_vocabulary(stream, make()) == expected


def test_sessions_with_one_spec_are_refused_by_one_compilation(pod, stream):
    stream.handshake()
    before = pod.metric("replique_grammar_compile_seconds_count")
    message = pod_extremes.opens(pod_extremes.serialised(Regex("a" * 5000 + "(")), 50)
    assert pod_extremes.outcome_of_calls(stream, message) == "regex"
    assert pod.metric("replique_grammar_compile_seconds_count") == before + 1


def test_large_sessions_fill_their_budget_and_leave_room_for_small_ones(pod, stream):
    stream.handshake()
    kinds = []
    for session in range(12):
        spec = GrammarSpec(JsonSchema(f'{{"title": "{session:>{2**20}}"}}'))
        kinds += [failure.kind for failure in stream.ask(opening(session, spec)).failures]
    assert 2 < kinds.count(Failure.KIND_UNAVAILABLE) == len(kinds) < 10
    assert pod.metric("replique_grammar_session_bytes") <= SESSION_BYTES
    assert stream.ask(opening(99, people())).sessions == [99]


def test_a_worker_sends_more_than_one_message_holds(pod):
    large = [GrammarSpec(Choice(("a",), f"{n}" * (MAX_SPEC_BYTES * 6 // 10))) for n in range(2)]
    specs = [*large, GrammarSpec(Choice(("a",), "b" * MAX_SPEC_BYTES)), large[0]]
    specs += [GrammarSpec(Choice(("a",) * (MAX_CHOICES + 1)))]
    specs += [GrammarSpec(Regex("a"))] * MAX_CALLS
    with connected(pod, rows=2 * MAX_CALLS) as decoder:
        source, ready, failed = decoder.source, set(), {}
        streams = source.pods.usable()
        for session, spec in enumerate(specs):
            source.open(session, spec, [])
        source.flush()
        while len(ready) + len(failed) < len(specs):
            update = source.poll(120)
            ready.update(masks.session for masks in update.ready)
            failed.update((session, error.field) for session, error in update.failed)
        for session in ready:
            source.close(session)
        source.flush()
        wait_until(lambda: pod.metric("replique_grammar_sessions") == 0, interval=0.01)
        assert failed == {2: "grammar", 4: "choice"}
        assert source.pods.usable() == streams
