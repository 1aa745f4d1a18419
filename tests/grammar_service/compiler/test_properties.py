"""Seeded random schemas and patterns, against jsonschema, `re`, interegular and brute force."""

import itertools
import json
import random
import re
import signal

import interegular
import pytest
import regex

from replique.core.constraints import (
    Choice,
    Concat,
    ControlToken,
    Either,
    FreeText,
    GrammarSpec,
    Regex,
    Repeat,
)
from replique.core.vocabulary import Vocabulary
from replique.errors import GrammarError
from replique.grammar_service.compiler import Cache, GrammarCompiler, Limits
from tests.support.grammars import (
    CONTROL,
    END,
    VOCABULARY,
    Validator,
    accepts,
    allowed,
    compiler,
    fewest_tokens,
    is_exact,
    random_pattern,
    random_schema,
    random_value,
    seeds,
    spec_of,
    tokens_by_trial,
    walk,
)


def compiled(seeds, make):
    """Each seed's generator, source and constraint, less those that are refused. Most are not."""
    usable = 0
    for seed in seeds:
        rng = random.Random(seed)
        source, constraint = make(rng)
        try:
            compiler().compile(GrammarSpec(constraint))
        except GrammarError as error:
            if error.reason.startswith("no JSON value") and source is not None and is_exact(source):
                values = [random_value(rng) for _ in range(20)] * (not constraint.listed_keys_only)
                assert not list(filter(Validator(source).is_valid, values)), source
            continue
        usable += 1
        print(seed, json.dumps(source))
        yield rng, source, constraint
    assert usable > len(seeds) * 0.6


def a_schema(rng):
    schema, is_served = random_schema(rng), rng.random() < 0.3
    options = {"listed_keys_only": is_served, "plain_integers": is_served}
    return schema, spec_of(schema, any_key_order=rng.random() < 0.4, **options).constraint


def a_library_schema(rng):
    schema = random_schema(rng)
    return schema, spec_of(schema).constraint


def a_pattern(rng):
    pattern = random_pattern(rng)
    return pattern, Regex(pattern)


def a_plain_pattern(rng):
    pattern = random_pattern(rng, assertions=False)
    return pattern, Regex(pattern)


def a_composition(rng):
    value, text = a_schema(rng)[1], a_plain_pattern(rng)[1]
    calls = Concat((value, Repeat(Concat((Choice((",", ", ")), value))), Choice(("", "]"))))
    options = [
        FreeText("<tool>", calls),
        FreeText(ControlToken(CONTROL), calls),
        Either((calls, Concat((text, text, ControlToken(CONTROL), value)))),
    ]
    return None, rng.choice(options)


def limited(constraint, rng):
    limit = fewest_tokens(constraint) + rng.choice([0, 1, 2, 5, 12, 30])
    return compiler().compile(GrammarSpec(constraint, limit)), limit


@seeds(40, 600)
@pytest.mark.parametrize("make", [a_schema, a_pattern, a_composition])
@pytest.mark.parametrize("steering", [False, True])
def test_masks_equal_a_trial_of_every_token(seeds, make, steering):
    for rng, _, constraint in compiled(seeds, make):
        plain = compiler().compile(GrammarSpec(constraint))
        matcher = limited(constraint, rng)[0] if steering else plain
        for text in walk(matcher, rng, 12):
            packed, can_end = matcher.packed_mask()
            assert tokens_by_trial(matcher) == allowed(matcher), text
            assert packed.unpack().tobytes() == matcher.mask().tobytes(), text
            assert can_end == (END in allowed(matcher)), text


@seeds(30, 400)
def test_a_token_is_allowed_exactly_when_its_bytes_are(seeds):
    for rng, _, constraint in compiled(seeds, a_schema):
        matcher = compiler().compile(GrammarSpec(constraint))
        for text in walk(matcher, rng, 12):
            mask = set(allowed(matcher))
            for token in range(256, CONTROL):
                bytewise = matcher.copy()
                fits = all(
                    bytewise.allows(byte) and not bytewise.advance(byte)
                    for byte in VOCABULARY.tokens[token]
                )
                assert fits == (token in mask), (text, VOCABULARY.tokens[token])


@seeds(60, 1500)
def test_pattern_masks_equal_partial_matches_by_the_regex_package(seeds):
    whole = {
        token: text.decode()
        for token, text in enumerate(VOCABULARY.tokens)
        if 0 < len(text) < 7 and text.decode(errors="ignore").encode() == text
    }
    for rng, pattern, constraint in compiled(seeds, a_plain_pattern):
        matcher, oracle, text = (
            compiler().compile(GrammarSpec(constraint)),
            regex.compile(pattern),
            "",
        )
        for _ in range(6):
            viable = [each for each in whole if oracle.fullmatch(text + whole[each], partial=True)]
            assert [token for token in allowed(matcher) if token in whole] == viable, text
            assert matcher.can_end() == bool(oracle.fullmatch(text))
            if not viable or len(text) > 5:  # The oracle backtracks, at a cost that soon explodes.
                break
            matcher.advance(token := rng.choice(viable))
            text += whole[token]


@seeds(400, 5000)
def test_walks_end_in_valid_json_within_any_limit_that_is_accepted(seeds):
    for rng, schema, constraint in compiled(seeds, a_schema):
        for _ in range(4):
            matcher, limit = limited(constraint, rng)
            texts = list(walk(matcher, rng, limit + 1))
            assert len(texts) <= limit  # With the end token.
            assert Validator(schema).is_valid(json.loads(texts[-1].decode())), texts[-1]


@seeds(150, 5000)
def test_unsteered_walks_meet_no_dead_end_and_may_end_only_in_valid_json(seeds):
    for rng, schema, constraint in compiled(seeds, a_schema):
        matcher = compiler().compile(GrammarSpec(constraint))
        for text in walk(matcher, rng, 60):
            if END in allowed(matcher):
                assert Validator(schema).is_valid(json.loads(text.decode())), text


def verdict_of_re(pattern, text):
    """None if it is still backtracking after a fifth of a second, as it might for ever."""

    def give_up(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGVTALRM, give_up)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
        verdict = bool(re.fullmatch(pattern, text))
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except TimeoutError:
        verdict = None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    return verdict


@seeds(200, 5000)
def test_walks_end_in_text_that_re_matches(seeds):
    undecided = 0
    for rng, pattern, constraint in compiled(seeds, a_pattern):
        matcher, limit = limited(constraint, rng)
        texts = list(walk(matcher, rng, limit + 1))
        assert len(texts) <= limit
        verdict = verdict_of_re(pattern, texts[-1].decode())
        assert verdict is not False, texts[-1]
        undecided += verdict is None
    assert undecided < len(seeds) / 20


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"items": {"type": "string", "pattern": "^[ab]$"}}, '["b","'),
        ({"items": {"anyOf": [{"type": "string"}, {"const": 1}]}, "maxItems": 2}, '[1,"'),
    ],
)
def test_no_token_runs_past_the_last_unique_item(schema, text):
    vocabulary = Vocabulary((*VOCABULARY.tokens, b'a",'), VOCABULARY.eos_token_ids)
    matcher = GrammarCompiler(vocabulary).json_schema({**schema, "uniqueItems": True})
    for byte in text.encode():
        matcher.advance(byte)
    assert ord("a") in allowed(matcher)
    assert len(VOCABULARY) not in allowed(matcher)


def orders(value):
    if isinstance(value, list):
        yield from map(list, itertools.product(*map(orders, value)))
    elif isinstance(value, dict):
        for keys in itertools.permutations(value):
            for values in itertools.product(*(orders(value[key]) for key in keys)):
                yield dict(zip(keys, values, strict=True))
    else:
        yield value


@seeds(250, 8000)
def test_values_are_accepted_in_some_key_order_exactly_when_they_are_valid(seeds):
    for rng, schema, constraint in compiled(seeds, a_library_schema):
        matcher = compiler().compile(GrammarSpec(constraint))
        for value in (random_value(rng) for _ in range(12)):
            texts = (json.dumps(each, ensure_ascii=False) for each in orders(value))
            is_accepted = any(accepts(matcher, text) for text in texts)
            if is_accepted or can_be_written(schema, value):
                assert is_accepted == Validator(schema).is_valid(value), value


def can_be_written(schema, value):
    """Python's `$` matches before a last newline, and a unique integer is never `1.0`."""
    text, is_unique = json.dumps(value), "uniqueItems" in json.dumps(schema)
    return is_exact(schema) and r"\n" not in text and not (is_unique and "1.0" in text)


def an_unordered_schema(rng):
    schema = random_schema(rng)
    while "properties" not in schema:
        schema = random_schema(rng)
    return schema, spec_of(schema, any_key_order=True).constraint


@seeds(80, 4000)
def test_with_any_key_order_every_order_of_a_valid_value_is_accepted(seeds):
    reordered = 0
    for rng, schema, constraint in compiled(seeds, an_unordered_schema):
        matcher = compiler().compile(GrammarSpec(constraint))
        for _ in range(4):
            names = [name for name in (*schema["properties"], "c") if rng.random() < 0.7]
            value = {name: random_value(rng, 1) for name in names + schema.get("required", [])}
            is_valid = Validator(schema).is_valid(value)
            for each in itertools.islice(orders(value), 0, 40, 1 + len(value) // 3):
                is_accepted = accepts(matcher, json.dumps(each, ensure_ascii=False))
                assert is_accepted == is_valid or not (is_accepted or can_be_written(schema, value))
                reordered += is_accepted and list(each) != list(value)
    assert reordered > len(seeds) / 3


@seeds(80, 4000)
def test_with_any_key_order_no_key_is_written_twice(seeds):
    def check(pairs):
        assert len(dict(pairs)) == len(pairs), pairs

    for rng, _, constraint in compiled(seeds, an_unordered_schema):
        matcher = compiler().compile(GrammarSpec(constraint, fewest_tokens(constraint) + 40))
        json.loads(list(walk(matcher, rng, 1000))[-1], object_pairs_hook=check)


@seeds(100, 3000)
def test_patterns_accept_the_short_texts_that_re_does(seeds):
    texts = ["".join(each) for size in range(4) for each in itertools.product("abé0 ", repeat=size)]
    for _, pattern, constraint in compiled(seeds, a_pattern):
        matcher = compiler().compile(GrammarSpec(constraint))
        for text in texts:
            assert accepts(matcher, text) == bool(re.fullmatch(pattern, text)), text


@seeds(80, 2000)
def test_pattern_languages_equal_those_of_interegular(seeds):
    for _, pattern, constraint in compiled(seeds, a_plain_pattern):
        machine = interegular.parse_pattern(pattern).to_fsm()
        pending, visits = [(machine.initial, compiler().compile(GrammarSpec(constraint)))], {}
        for state, matcher in pending:  # Every edge of its automaton, by several ways there.
            assert matcher.can_end() == (state in machine.finals)
            visits[state] = visits.get(state, 0) + 1
            for character in "abc0é日z\n" * (visits[state] <= 3):
                target = machine.map.get(state, {}).get(machine.alphabet[character])
                after = matcher.copy()
                fits = all(after.allows(b) and not after.advance(b) for b in character.encode())
                assert fits == (target is not None and machine.islive(target))
                pending += [(target, after)] * fits


@seeds(30, 400)
@pytest.mark.parametrize("make", [a_schema, a_pattern])
def test_a_tiny_cache_gives_the_masks_of_a_large_one(seeds, make):
    cache = Cache(30_000)
    forgetful = GrammarCompiler(VOCABULARY, Limits(state_bytes=4000), cache)
    for rng, _, constraint in compiled(seeds, make):
        spec = GrammarSpec(constraint, rng.choice([None, fewest_tokens(constraint) + 8]))
        runs = [
            [matcher.mask().tobytes() for _ in walk(matcher, random.Random(0), 30)]
            for matcher in (compiler().compile(spec), forgetful.compile(spec))
        ]
        assert runs[0] == runs[1]
        assert cache.size <= cache.budget


@seeds(60, 1500)
@pytest.mark.parametrize("make", [a_schema, a_composition])
def test_forced_tokens_are_always_allowed(seeds, make):
    for rng, _, constraint in compiled(seeds, make):
        plain = compiler().compile(GrammarSpec(constraint))
        matcher = rng.choice([plain, limited(constraint, rng)[0]])
        for _ in walk(matcher, rng, 20):
            ahead = matcher.copy()
            for token in matcher.forced_tokens(4):
                assert token in allowed(ahead)
                ahead.advance(token)
