"""Lookbehinds, against `re` and against masks worked out from every text that it matches."""

import itertools
import json
import random
import re

import pytest
import regex

from replique import GrammarCompiler, GrammarError
from replique.core.constraints import GrammarSpec, Regex
from replique.core.vocabulary import Vocabulary
from tests.support.grammars import accepts, allowed, compiler

LONGEST = 5
TEXTS = ["".join(each) for n in range(LONGEST + 1) for each in itertools.product("ab ", repeat=n)]
TOKENS = [text for text in TEXTS if 0 < len(text) <= 3]
END = len(TOKENS)


@pytest.fixture(scope="module")
def small():
    """Its alphabet is that of `TEXTS`."""
    return GrammarCompiler(Vocabulary((*map(str.encode, TOKENS), b""), (END,)))


def fixed(rng, length, depth):
    """A pattern of exactly `length` characters."""
    if not length:
        return rng.choice(["", "", "", "^", "$", r"\b", assertion(rng, depth - 1) if depth else ""])
    if depth and rng.random() < 0.25:
        return f"(?:{fixed(rng, length, depth - 1)}|{fixed(rng, length, depth - 1)})"
    count = rng.randint(1, length)
    atom = rng.choice(["a", "b", " ", ".", "[ab]", r"\W"]) + f"{{{count}}}" * (count > 1)
    return fixed(rng, 0, depth) * (rng.random() < 0.3) + atom + fixed(rng, length - count, depth)


def assertion(rng, depth):
    kind = rng.choice(["<=", "<!", "<!", "=", "!"])
    return f"(?{kind}{fixed(rng, rng.randint(1, 3), depth)})"


def with_lookbehinds(rng, variable):
    def behind():
        body = fixed(rng, rng.randint(1, 4), 2)
        if variable:
            body = rng.choice([f"{body}|{fixed(rng, 1, 1)}", f"a+{body}", f"^|{body}b?"])
        return f"(?<{rng.choice('=!!')}{body})"

    def run():
        return rng.choice([".*", ".+", "[ab]*", "a?", ".{1,3}", "(?:ab|b )*", ""])

    forms = [
        f"{run()}{behind()}",
        f"{run()}{behind()}{run()}",
        f"(?:.{behind()}){rng.choice(['*', '{2,4}'])}{run()}",
        f"{run()}(?:{behind()}a|{behind()}){run()}",
        f"(?{rng.choice('=!')}.*{behind()}b){run()}{behind()}",
    ]
    return rng.choice(forms)


@pytest.mark.parametrize("rounds", [60, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("oracle", [re, regex], ids=["fixed length", "any length"])
def test_masks_allow_exactly_the_prefixes_of_matching_texts(small, oracle, rounds):
    walked = 0
    for rng in map(random.Random, range(rounds)):
        pattern = f"(?=.{{0,{LONGEST}}}$){with_lookbehinds(rng, variable=oracle is regex)}"
        matching = set(filter(oracle.compile(pattern).fullmatch, TEXTS))
        prefixes = {text[:end] for text in matching for end in range(len(text) + 1)}
        if not matching:
            with pytest.raises(GrammarError, match="matches no text"):
                small.regex(pattern)
            continue
        walked += 1
        pending = [("", small.regex(pattern))]
        for text, matcher in pending:
            expected = [number for number, token in enumerate(TOKENS) if text + token in prefixes]
            assert allowed(matcher) == expected + [END] * (text in matching), (pattern, text)
            for number in filter(lambda number: len(TOKENS[number]) == 1, expected):
                pending.append((text + TOKENS[number], ahead := matcher.copy()))
                ahead.advance(number)
    assert walked > rounds / 2


@pytest.mark.parametrize("rounds", [25, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_schemas_pattern_is_searched_for_as_re_does(rounds):
    texts = [text for text in TEXTS if len(text) < LONGEST]
    for rng in map(random.Random, range(rounds)):
        pattern, is_wanted = with_lookbehinds(rng, variable=False), rng.random() < 0.7
        schema = {"pattern": pattern} if is_wanted else {"not": {"pattern": pattern}}
        expected = [text for text in texts if bool(re.search(pattern, text)) == is_wanted]
        try:
            matcher = compiler().json_schema({"type": "string", **schema})
        except GrammarError:
            assert not expected, schema
            continue
        assert [text for text in texts if accepts(matcher, f'"{text}"')] == expected, schema


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[a-z.]{1,12}(?<!\.git)$", ["git", "a.gi", ".gitx"], [".git", "a.git", "a" * 13]),
        (r"^[\w.]{1,4000}(?<!\.lock)$", ["a" * 4000, "lock"], ["a" * 4001, "a" * 99 + ".lock"]),
        (r"^.*(?<=\$\d{3})$", ["a$123"], ["$1234", "123"]),
        (r"^(?i:.*(?<!日本é))$", ["日本e", "本é"], ["日本é", "a日本É"]),
        (r"^.*(?<=.{30})$", ["a" * 30, "a" * 99], ["a" * 29]),
    ],
)
def test_lookbehinds_that_people_write(pattern, good, bad):
    as_regex, as_schema = compiler().regex(pattern), compiler().json_schema({"pattern": pattern})
    for text in good + bad:
        quoted = json.dumps(text, ensure_ascii=False)
        assert bool(re.fullmatch(pattern, text)) == (text in good)
        assert accepts(as_regex, text) == accepts(as_schema, quoted) == (text in good)


def test_steering_leaves_room_to_get_past_a_lookbehind():
    matcher = compiler().compile(GrammarSpec(Regex(r"a\.gi.(?<!\.git)|a\.gitxx"), finish_within=6))
    for byte in b"a.gi":
        matcher.advance(byte)
    assert matcher.allows(ord("x"))
    assert not matcher.allows(ord("t"))
