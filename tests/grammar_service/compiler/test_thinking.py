"""Masks under `Thinking`, against trying every token and against a plain search of the bytes."""

import random

import pytest

from replique.core.constraints import Choice, Concat, GrammarSpec, JsonSchema, Regex, Thinking
from replique.errors import GrammarError
from replique.proto.grammar_conversions import (
    MAX_CONSTRAINT_PARTS,
    spec_from_message,
    spec_to_message,
)
from tests.support.grammars import (
    CONTROL,
    END,
    OTHER_END,
    VOCABULARY,
    allowed,
    compiler,
    fewest_tokens,
    pick,
    tokens_by_trial,
)

TOOL = tuple(b"<tool>")  # Tokens begin it, end it, run past it and hold all of it.
MARKERS = [TOOL, tuple(b"aab"), (CONTROL,), (CONTROL, *b"ab", CONTROL + 3)]
OBJECT = JsonSchema('{"type": "object", "required": ["a"]}')
SPACE = Regex(" ?")


def joined(tokens):
    return b"".join(VOCABULARY.tokens[token] or b"\xfe%d;" % token for token in tokens)


@pytest.mark.parametrize("end", MARKERS)
@pytest.mark.parametrize("leads", [(), ("", " ")])
def test_masks_hold_exactly_the_tokens_that_can_be_taken(end, leads):
    rng = random.Random(0)
    for then, budget, slack in [(OBJECT, None, None), (None, 3, None), (Regex(".*"), None, 6)]:
        thinking = Thinking(TOOL, end, leads, SPACE, then, may_end=then is None)
        limit = None if slack is None else fewest_tokens(thinking) + slack
        spec = GrammarSpec(thinking, limit, budget)
        assert spec_from_message(spec_to_message(spec)) == spec
        matcher, script = compiler().compile(spec), [*TOOL * bool(leads), *end[:-1], *end]
        for count in range(limit or 25):
            tokens = allowed(matcher)
            assert tokens == tokens_by_trial(matcher)
            wanted = script.pop(0) if script else None
            if (token := wanted if wanted in tokens else pick(tokens, rng)) in (END, OTHER_END):
                break
            matcher.advance(token)
            assert limit is None or count + 1 < limit


@pytest.mark.parametrize("end", MARKERS)
def test_reasoning_is_any_tokens_up_to_the_first_marker(end):
    rng, marker = random.Random(0), joined(end)
    spec = GrammarSpec(Thinking(TOOL, end, (), Concat(()), Choice(("{}",))))
    for _ in range(10):
        matcher, text = compiler().compile(spec), b""
        while marker not in text:
            rests = [
                (text + joined([token])).partition(marker)[2] for token in range(len(VOCABULARY))
            ]
            fitting = [token for token, rest in enumerate(rests) if b"{}".startswith(rest)]
            tokens = allowed(matcher)
            assert tokens == sorted(set(fitting) - {END, OTHER_END})
            for token in end[: rng.randrange(len(end) + 1)] or [pick(tokens, rng)]:
                if marker not in text:
                    matcher.advance(token)
                    text += joined([token])
        assert len(allowed(matcher)) < 5


def test_text_that_begins_with_the_start_marker_is_reasoning():
    matcher = compiler().compile(GrammarSpec(Thinking(TOOL, (CONTROL,), ("",), SPACE, Regex(".*"))))
    for token in TOOL:
        assert matcher.can_end()
        matcher.advance(token)
    assert not matcher.can_end()


@pytest.mark.parametrize("end", [(), tuple(b"ab"), (CONTROL, END), (10**6,)])
def test_a_marker_that_cannot_be_found_is_refused(end):
    with pytest.raises(GrammarError):
        compiler().compile(GrammarSpec(Thinking(TOOL, end, (), SPACE, None)))


def test_what_follows_the_reasoning_counts_towards_a_messages_limits():
    many = Concat((SPACE,) * MAX_CONSTRAINT_PARTS)
    with pytest.raises(GrammarError, match="parts at most"):
        spec_to_message(GrammarSpec(Thinking(TOOL, TOOL, (), SPACE, many)))
    message = spec_to_message(GrammarSpec(Thinking(TOOL, TOOL, (), SPACE, Concat(()))))
    for _ in range(MAX_CONSTRAINT_PARTS):
        message.constraint.thinking.then.concat.parts.add()
    with pytest.raises(GrammarError, match="parts at most"):
        spec_from_message(message)
