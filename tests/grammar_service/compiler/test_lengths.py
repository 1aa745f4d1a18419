"""Bounds on a whole string's length, beside lookaheads, formats and other patterns."""

import itertools
import json
import random
import re

import pytest

from replique import GrammarError
from replique.core.constraints import GrammarSpec, Regex
from tests.support.grammars import (
    accepts,
    allowed,
    compiler,
    fewest_tokens,
    random_pattern,
    spec_of,
    tokens_by_trial,
    walk,
)

PASSWORD = r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[@$!%*?&])[A-Za-z\d@$!%*?&]{8,128}$"
DOMAIN = r"^(?=.{1,253}$)([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?\.)+[a-z]{2,63}$"


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (PASSWORD, ["aB3$" * 2, "a" * 125 + "B3$"], ["aB3$aaa", "a" * 126 + "B3$", "aB34" * 2]),
        (r"^(?!\s*$).{1,5000}$", ["a", " " * 4999 + "é"], ["", "  ", "a" * 5001]),
        (r"^(?!.*--)[a-z-]{1,2048}$", ["a-" * 1024], ["", "a--b", "a" * 2049]),
        (DOMAIN, ["a." * 125 + "org"], ["a." * 125 + "info", "a.b", "a" * 64 + ".org"]),
    ],
    ids=["password", "not blank", "no double dash", "domain"],
)
def test_a_long_count_beside_lookaheads_is_enforced(pattern, good, bad):
    as_regex, as_schema = compiler().regex(pattern), compiler().json_schema({"pattern": pattern})
    for text in good + bad:
        assert bool(re.fullmatch(pattern, text)) == (text in good)
        assert accepts(as_regex, text) == accepts(as_schema, f'"{text}"') == (text in good)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"format": "uri", "minLength": 30}, ["a:" + "b" * 28], ["a:" + "b" * 27, "b" * 30]),
        ({"format": "uri", "pattern": "^.{1,1024}$"}, ["a:" + "b" * 1022], ["a:" + "b" * 1023]),
        ({"pattern": "^[a-z ]+$", "minLength": 5000}, ["a " * 2500], ["a" * 4999, "A" * 5000]),
        ({"pattern": "^(ab)+$", "minLength": 10**9}, [], ["ab"]),
        ({"pattern": "^(?!b).{1,2}$", "enum": ["aa", "aaa", "b"]}, ["aa"], ["aaa", "b"]),
        ({"pattern": "^[ab]{1,4}$", "not": {"pattern": "a.{40}$"}}, ["abab"], ["ababa"]),
    ],
)
def test_a_long_bound_beside_a_format_or_pattern_is_enforced(schema, good, bad):
    matcher = compiler().json_schema(schema)
    assert [text for text in good + bad if accepts(matcher, json.dumps(text))] == good


def bounded_pattern(rng, counts):
    least, most = sorted(rng.choices(counts, k=2))
    run = rng.choice([".", "[abé]", "[^a]", "(?s:.)"]) + f"{{{least},{rng.choice([most, ''])}}}"
    other = rng.choice([random_pattern(rng, 2), f"(?:{random_pattern(rng, 2)})+", "(?:ab|é{3})*c?"])
    forms = [f"(?={run}$){other}", rf"(?=^{run}\Z){other}", f"^(?!{other}){run}$"]
    return rng.choice([*forms, f"(?={other}$){run}"])


def test_bounded_patterns_accept_the_short_texts_that_re_does():
    texts = ["".join(each) for size in range(5) for each in itertools.product("abé\n", repeat=size)]
    for seed in range(80):
        pattern = bounded_pattern(random.Random(seed), range(5))
        expected = [text for text in texts if re.fullmatch(pattern, text)]
        try:
            matcher = compiler().regex(pattern)
        except GrammarError:
            assert not expected, pattern
            continue
        assert [text for text in texts if accepts(matcher, text)] == expected, pattern


@pytest.mark.parametrize("rounds", [60, pytest.param(600, marks=pytest.mark.slow)])
def test_masks_under_long_bounds_equal_a_trial_and_end_within_any_limit(rounds):
    walked = 0
    for rng in map(random.Random, range(rounds)):
        pattern = bounded_pattern(rng, [0, 3, 25, 26, 40])
        schema = {"type": "string", "pattern": f"^(?:{pattern})$"}
        constraint = rng.choice([Regex(pattern), spec_of(schema).constraint])
        try:
            limit = rng.choice([None, fewest_tokens(constraint) + rng.choice([0, 3, 20])])
        except GrammarError:
            continue
        walked += 1
        matcher = compiler().compile(GrammarSpec(constraint, limit))
        for count, text in enumerate(walk(matcher, rng, limit or 30)):
            if count % 4 == 0:
                assert tokens_by_trial(matcher) == allowed(matcher), (pattern, text)
        assert limit is None or matcher.can_end(), (pattern, text)
    assert walked > rounds / 3
