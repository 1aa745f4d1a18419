"""The contract of `MaskSource`, for both implementations."""

import contextlib
import threading

import pytest

from replique.core.constraints import Choice, GrammarSpec, Regex
from replique.errors import GrammarError
from replique.grammar_service.in_process import InProcessPod
from replique.inference.masks.local import LocalMasks
from replique.inference.masks.remote import RemoteMasks
from tests.support.masks import (
    END,
    SPECS,
    VOCABULARY,
    Decoder,
    allowed_tokens,
    people,
    reference,
    schema,
    slow_spec,
)
from tests.support.mesh import start_grammar


@pytest.fixture(scope="module")
def pod():
    with start_grammar() as service:
        yield service


@pytest.fixture(params=["local", "remote"])
def new_source(request):
    def build(rows=256, wake=lambda: None):
        if request.param == "local":
            source = LocalMasks(VOCABULARY, rows, wake, pod=InProcessPod)
        else:
            addresses = [request.getfixturevalue("pod").address]
            source = RemoteMasks(VOCABULARY, rows, wake, addresses=addresses)
        stack.callback(source.shutdown)
        return source

    with contextlib.ExitStack() as stack:
        yield build


def ask(source, spec, tokens=(), draft=(), max_forced=0):
    source.open(0, spec, tokens, draft, max_forced)
    source.flush()
    return source.poll(120)


@pytest.mark.parametrize(("rows", "drafting"), [(256, False), (256, True), (6, True)])
def test_masks_are_the_compilers_own(new_source, rows, drafting):
    decoder = Decoder(new_source(rows), rows, drafting)
    for spec in SPECS * 3:
        decoder.start(spec)
    decoder.finish()
    assert any(steered for steps in decoder.steps.values() for *_, steered in steps)
    assert bool(decoder.accepted_drafts) == drafting


def test_session_opens_after_output_and_checks_a_long_draft(new_source):
    steps = reference(people(), 0, 600)
    tokens = [step[0] for step in steps]
    update = ask(new_source(4096), people(), tokens[:87], tokens[87:599])
    [masks] = update.ready
    assert list(masks.draft) == tokens[87:599]
    assert [allowed_tokens(update.writes[row]) for row in masks.rows] == [
        step[1] for step in steps[87:]
    ]


@pytest.mark.parametrize(
    ("draft", "max_forced", "expected"),
    [
        (b"xyq", 8, b"xy"),
        ([*b"xyz", END], 0, b"xyz"),
        (b"q", 8, b"xyz"),
        ([len(VOCABULARY)], 2, b"xy"),
        (b"q", 0, b""),
    ],
)
def test_draft_is_cut_to_the_grammar_or_else_forced(new_source, draft, max_forced, expected):
    spec = GrammarSpec(Choice(("xyz",)))
    [masks] = ask(new_source(), spec, draft=list(draft), max_forced=max_forced).ready
    assert bytes(masks.draft) == expected
    assert masks.complete == (*[False] * len(expected), expected == b"xyz")


@pytest.mark.parametrize(
    ("spec", "tokens", "field"),
    [
        (schema({"properties": {"a": {"type": "strnig"}}}), [], "schema.properties.a"),
        (GrammarSpec(Regex("(", "guided_regex")), [], "guided_regex"),
        (GrammarSpec(Choice(("\ud800",))), [], "choice"),
        (people(), [len(VOCABULARY)], "tokens"),
        (people(), [ord("x")], ""),
    ],
)
def test_refusal_names_the_field_and_spares_other_sessions(new_source, spec, tokens, field):
    decoder = Decoder(new_source())
    decoder.start(people())
    decoder.source.open(99, spec, tokens)
    decoder.live.add(99)
    decoder.run_until(lambda: decoder.errors)
    error = decoder.errors.pop(99)
    assert isinstance(error, GrammarError)
    assert error.field.startswith(field)
    decoder.finish()


def test_answers_wake_the_loop(new_source):
    woken = threading.Event()
    source = new_source(wake=woken.set)
    source.open(0, people(), [])
    source.flush()
    while not source.poll(0).ready:
        assert woken.wait(120)
        woken.clear()
    assert source.available()


def test_slow_grammars_hold_up_neither_masks_nor_quick_grammars(new_source):
    decoder = Decoder(new_source())
    decoder.start(people())
    decoder.finish()
    slow = {decoder.start(slow_spec(index), valid=False) for index in range(6)}
    decoder.step(timeout=0)
    quick = {decoder.start(people()), decoder.start(people("never seen before"))}
    decoder.run_until(lambda: not quick & decoder.live)
    assert decoder.live == slow
    assert not any(decoder.steps[session] for session in slow)

    for session in slow:
        decoder.source.close(session)
    decoder.live.clear()
    decoder.start(people())
    decoder.finish()
