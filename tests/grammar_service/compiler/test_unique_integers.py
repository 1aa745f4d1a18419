"""`uniqueItems` over ranges of integers that are too large to list."""

import json
import random

import pytest

from replique.grammar_service.compiler import GrammarCompiler
from replique.grammar_service.compiler.schema import arrays
from tests.support.grammars import (
    VOCABULARY,
    Validator,
    allowed,
    compiler,
    expected,
    fewest_tokens,
    seeds,
    spec_of,
    tokens_by_trial,
    verdicts,
    walk,
)

INTEGER = {"type": "integer"}


def set_of(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


@pytest.mark.parametrize(
    ("items", "good", "bad"),
    [
        (INTEGER, ["[1,10,-1,100,0]", "[ 12 , 1 ]"], ["[1,1]", "[7,8,7]", "[1,1.0]", "[0,-0]"]),
        (INTEGER | {"minimum": 10**12}, [f"[{10**12},{10**13}]"], [f"[{10**12},{10**12}]", "[1]"]),
        ({"multipleOf": 7, "type": "number"}, ["[7,70,-7]"], ["[14,14]", "[8]"]),
        ({"type": ["integer", "string", "null"]}, ['[1,"1",null]'], ['["1",1,"1"]', "[1,null,1]"]),
        ({"anyOf": [INTEGER, {"enum": [1, 1.5]}]}, ["[1.0,1.5,2]"], ["[1.0,1]", "[1,1.0]"]),
        (INTEGER | {"not": {"const": 5}}, ["[4,6]"], ["[5]", "[6,4,6]"]),
    ],
)
def test_no_integer_comes_twice(items, good, bad):
    assert verdicts(set_of(items), good + bad) == expected(good, bad)


def test_a_long_set_of_consecutive_integers():
    numbers = list(range(400))
    good, bad = json.dumps(numbers), json.dumps([*numbers, 25])
    assert verdicts(set_of(INTEGER, minItems=400), [good, bad]) == expected([good], [bad])


def a_short_range(rng):
    low = rng.choice([-12, -1, 0, 1, 8, 95])
    items = INTEGER | {"minimum": low, "maximum": low + rng.choice([3, 5, 12, 30])}
    items |= rng.choice([{}, {}, {"multipleOf": 2}, {"type": ["integer", "boolean"]}])
    return set_of(items, minItems=rng.randrange(3), **rng.choice([{}, {}, {"maxItems": 3}]))


@seeds(40, 1500)
def test_masks_equal_those_of_a_range_that_is_listed(seeds, monkeypatch):
    """Short ranges run out of values, which is where a dead end would be."""
    unlisting = GrammarCompiler(VOCABULARY)
    for seed in seeds:
        rng = random.Random(seed)
        schema = a_short_range(rng)
        spec = spec_of(schema, plain_integers=True)
        with monkeypatch.context() as patch:
            patch.setattr(arrays, "_MAX_LISTED_NUMBERS", 0)
            matcher = unlisting.compile(spec)
            limit = fewest_tokens(spec.constraint) + rng.choice([4, 8, 20])
            steered = unlisting.compile(spec_of(schema, limit))
        listed = compiler().compile(spec_of(schema, plain_integers=True, field="listed"))
        for _ in range(30):
            tokens = allowed(matcher)
            assert tokens == allowed(listed)
            going_on = [
                each for each in tokens if set(VOCABULARY.tokens[each]) <= set(b"[,-0123456789")
            ]
            token = rng.choice(going_on or tokens)
            matcher.advance(token)
            listed.advance(token)
        for count, text in enumerate(walk(steered, rng, limit + 1), 1):
            assert tokens_by_trial(steered) == allowed(steered), text
            assert count <= limit
        assert Validator(schema).is_valid(json.loads(text))
