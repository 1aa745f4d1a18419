"""Hostile and broken input is refused, and memory is bounded, whatever has been cached."""

import gc
import json
import random
import re
import tracemalloc
import warnings

import pytest

from replique import GrammarCompiler, GrammarError
from replique.core.constraints import GrammarSpec, JsonSchema, Regex
from replique.grammar_service.compiler import Cache, Limits
from replique.grammar_service.compiler.work import checkpoint_hook
from tests.support.grammars import (
    END,
    VOCABULARY,
    Validator,
    accepts,
    allowed,
    compiler,
    random_pattern,
    random_schema,
    spec_of,
    spoil,
    walk,
)

META = Validator(Validator.META_SCHEMA)
ROUNDS = pytest.mark.parametrize("rounds", [1500, pytest.param(50_000, marks=pytest.mark.slow)])


def nested(depth):
    return '{"items":' * depth + "{}" + "}" * depth


@pytest.mark.parametrize(
    ("constraint", "limit"),
    [
        (JsonSchema(json.dumps({"title": "a" * (2 << 20)})), "source_bytes"),
        (JsonSchema(nested(300)), "depth"),
        (JsonSchema(nested(100_000)), "depth"),
        (Regex("(" * 101 + ")" * 101), "depth"),
        (spec_of({"dependentRequired": {f"a{n}": [f"b{n}"] for n in range(40)}}), "alternatives"),
        (spec_of({"contains": {"const": 1}, "maxItems": 10**9}), "compile_work"),
        (spec_of({"pattern": "^(a|b)*a(a|b){30}$", "not": {"pattern": "b.{30}$"}}), "compile_work"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_input_past_a_limit_is_refused_by_its_name(constraint, limit):
    spec = constraint if isinstance(constraint, GrammarSpec) else GrammarSpec(constraint)
    with pytest.raises(GrammarError, match=f"grammar limit {limit} "):
        compiler().compile(spec)


def test_refusals_do_not_depend_on_what_is_cached():
    limits = Limits(compile_work=150, mask_work=60)
    warm, outcomes = GrammarCompiler(VOCABULARY, limits), set()

    def outcome(chosen, spec):
        try:
            return len(list(walk(chosen.compile(spec), random.Random(0), 10)))
        except GrammarError as error:
            return str(error)

    for seed in range(60):
        rng = random.Random(seed)
        for spec in (spec_of(random_schema(rng)), GrammarSpec(Regex(random_pattern(rng, 4)))):
            cold = outcome(GrammarCompiler(VOCABULARY, limits), spec) if seed % 2 else None
            first, again = outcome(warm, spec), outcome(warm, spec)
            assert first == again == (cold or first)
            outcomes.update(re.findall("compile_work|mask_work", str(first)))
    assert outcomes == {"compile_work", "mask_work"}


def test_alternative_patterns_share_one_masks_work_whatever_is_cached():
    limited = GrammarCompiler(VOCABULARY, Limits(mask_work=5000))
    options = [{"type": "string", "pattern": f"^(?:[^a]{{0,9}}a{n})*$"} for n in range(60)]

    def first_mask(chosen):
        matcher = limited.json_schema({"anyOf": chosen})
        matcher.advance(ord('"'))
        return allowed(matcher)

    for _ in ("cold", "warm"):
        with pytest.raises(GrammarError, match="grammar limit mask_work "):
            first_mask(options)
        for start in range(0, 60, 10):
            assert ord("a") in first_mask(options[start : start + 10])


def test_patterns_that_only_a_longer_token_reaches_count_towards_the_mask():
    options = [{"type": "string", "pattern": f"(?s)[a-m].{{{n}}}$"} for n in range(20, 120)]
    matcher = GrammarCompiler(VOCABULARY, Limits(mask_work=2000)).json_schema({"anyOf": options})
    with pytest.raises(GrammarError, match="alternatives take too much work"):
        matcher.mask()


def test_alternatives_that_share_a_walk_pay_for_it_once():
    schema = {"pattern": "^(?:[^a]{0,9}a1)*$", "anyOf": [{"maxLength": n} for n in range(50, 150)]}
    assert accepts(GrammarCompiler(VOCABULARY, Limits(mask_work=2000)).json_schema(schema), '"ba1"')


def test_steering_round_listed_keys_takes_little_work():
    schema = {"type": "object", "properties": {name: {"const": 1} for name in ("a", "ab", "b")}}
    matcher = GrammarCompiler(VOCABULARY, Limits(mask_work=100)).compile(spec_of(schema, 8))
    assert accepts(matcher, '{"a":1}')


def test_a_count_that_is_ambiguous_takes_little_work():
    matcher = GrammarCompiler(VOCABULARY, Limits(mask_work=1000)).regex(r"([a-z]+ ?){1,50}")
    assert accepts(matcher, "abcdefgh " * 50)
    assert not accepts(matcher, "abcdefgh " * 51)


def test_work_interrupted_anywhere_leaves_later_masks_right():
    fresh, rng = GrammarCompiler(VOCABULARY), random.Random(0)
    spec = spec_of(
        {"minProperties": 3, "additionalProperties": {"pattern": "a.b"}, "type": "object"}
    )

    def interrupt():
        if rng.random() < 0.1:
            raise TimeoutError

    for _ in range(30):
        with pytest.raises(TimeoutError), checkpoint_hook(interrupt):
            for seed in range(1000):
                list(walk(fresh.compile(spec), random.Random(seed), 40))
    for seed in range(10):
        matchers = fresh.compile(spec), compiler().compile(spec)
        ours, theirs = (
            [m.mask().tobytes() for _ in walk(m, random.Random(seed), 40)] for m in matchers
        )
        assert ours == theirs


def retained(work):
    gc.collect()
    tracemalloc.start()
    try:
        kept = work()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], kept
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["schemas", "patterns"])
def test_the_cache_holds_no_more_memory_than_it_counts(kind):
    cache = Cache(300_000)
    bounded = GrammarCompiler(VOCABULARY, cache=cache)

    def work(chosen):
        for rng in map(random.Random, range(50)):
            is_schema = kind == "schemas"
            constraint = (
                spec_of(random_schema(rng)).constraint if is_schema else Regex(random_pattern(rng))
            )
            try:
                list(walk(chosen.compile(GrammarSpec(constraint)), rng, 20))
            except GrammarError:
                continue

    work(compiler())  # Loads the compiled loops and the Unicode tables.
    size, _ = retained(lambda: work(bounded))
    assert cache.budget * 0.7 < cache.size <= cache.budget
    assert size < cache.size * 1.1


def test_a_long_array_costs_no_more_than_a_short_one():
    sizes = []
    for count in (100, 3000):
        cache = Cache(1 << 30)
        schema = {"items": {"type": "string", "maxLength": count}, "minItems": count}
        assert accepts(
            GrammarCompiler(VOCABULARY, cache=cache).json_schema(schema), json.dumps(["ab"] * count)
        )
        sizes.append(cache.size)
    assert sizes[1] < sizes[0] * 1.2


@ROUNDS
def test_fuzzed_patterns_are_refused_or_agree_with_re(rounds):
    pieces = [
        *r"ab()[]{}|*+?.^$-,019\:=!<>#iPdwsbBxuZ é",
        "(?",
        "[^",
        r"\p{L}",
        "{2,",
        "\ud800",
        "\0",
    ]
    rng, compared = random.Random(0), 0
    for _ in range(rounds):
        pattern = "".join(rng.choices(pieces, k=rng.randint(1, 8)))
        try:
            matcher = compiler().regex(pattern)
            text = list(walk(matcher, rng, 12))[-1]
        except GrammarError as error:
            assert error.field == "regex"
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                oracle = re.compile(pattern)
        except re.error:
            continue  # ECMAScript's syntax, or no one's.
        if text.decode(errors="ignore").encode() == text:
            compared += 1
            found = accepts(compiler().regex(pattern), text)
            assert found == bool(oracle.fullmatch(text.decode())), (pattern, text)
    assert compared > rounds / 10


@ROUNDS
def test_fuzzed_schemas_are_refused_or_enforced(rounds):
    rng, checked = random.Random(0), 0
    for _ in range(rounds):
        schema = spoil(random_schema(rng, 2), rng)
        try:
            matcher = compiler().compile(spec_of(schema, finish_within=400))
        except GrammarError as error:
            assert re.match("schema|finish_within", str(error).encode().decode())
            continue
        text, may_end = [(text, END in allowed(matcher)) for text in walk(matcher, rng, 20)][-1]
        is_plain = not re.search(r'"\$(id|schema)|"dependencies', json.dumps(schema))
        if is_plain and may_end and META.is_valid(schema):
            try:
                is_valid = Validator(schema).is_valid(json.loads(text))
            except Exception:
                continue  # The oracle tripped over a part that no value of ours can reach.
            checked += 1
            assert is_valid, (schema, text)
    assert checked > rounds / 50
