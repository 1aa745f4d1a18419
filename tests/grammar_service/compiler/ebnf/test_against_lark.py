"""Random grammars, with the lark library as the judge of their languages."""

import functools
import itertools
import json
import random

import lark
import pytest

from replique.core.constraints import Choice, Concat, Ebnf, GrammarSpec
from replique.errors import GrammarError
from replique.grammar_service.compiler import Cache, GrammarCompiler, Limits
from tests.support.ebnf import Judge, random_grammar, shortest_ending
from tests.support.grammars import (
    END,
    OTHER_END,
    VOCABULARY,
    accepts,
    allowed,
    fewest_tokens,
    pick,
    tokens_by_trial,
    walk,
)

LIMITS = Limits(mask_work=15_000)
SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 60))]


@functools.cache
def compiler():
    """Its low limit stops the most ambiguous grammars early, over which lark takes minutes."""
    return GrammarCompiler(VOCABULARY, LIMITS)


def on_grammars(seed, count, check):
    """Run `check` on so many grammars that lark takes and that match some text."""
    rng, past_the_limit = random.Random(seed), 0
    while count:
        grammar = random_grammar(rng, ignores=count % 2)
        try:
            judge = Judge(grammar.lark)
        except lark.GrammarError:
            continue
        if grammar.sample(rng) is None:
            with pytest.raises(GrammarError, match="matches no text"):
                compiler().grammar(grammar.lark)
            continue
        try:
            check(rng, grammar, judge)
            count -= 1
        except GrammarError as error:
            past_the_limit += 1
            if "mask_work" not in error.reason or past_the_limit > 5:
                raise


def near(text, rng):
    at = rng.randint(0, len(text))
    return text[:at] + rng.choice(["", "", *"ab1,[] "]) + text[at + rng.randrange(2) :]


@pytest.mark.parametrize("seed", SEEDS)
def test_language_is_larks(seed):
    verdicts = set()

    def check(rng, grammar, judge):
        matchers = [compiler().grammar(source) for source in (grammar.lark, grammar.gbnf) if source]
        samples = [grammar.sample(rng) for _ in range(8)]
        for text in dict.fromkeys(["", *samples, *(near(text, rng) for text in samples * 2)]):
            for matcher in matchers if len(text) < 16 else ():
                verdicts.add(verdict := accepts(matcher, text))
                if verdict:
                    assert judge.can_parse(text), (grammar.lark, text)
                elif grammar.gbnf:
                    assert not judge.can_parse(text), (grammar.lark, text)
                else:
                    assert not judge.parses_by_default(text), (grammar.lark, text)

    on_grammars(seed, 12, check)
    assert verdicts == {False, True}


@pytest.mark.parametrize("seed", SEEDS)
def test_every_allowed_token_leads_to_a_text_that_lark_parses(seed):

    def check(rng, grammar, judge):
        matcher = compiler().grammar(grammar.lark)
        for text in walk(matcher, rng, 4):
            tokens = allowed(matcher)
            assert tokens == tokens_by_trial(matcher), (grammar.lark, text)
            for token in rng.sample(tokens, min(len(tokens), 12)):
                ahead = matcher.copy()
                ahead.advance(token)
                whole = text + VOCABULARY.tokens[token] + shortest_ending(ahead)
                assert judge.can_parse(whole.decode()), (grammar.lark, whole)

    on_grammars(1000 + seed, 6, check)


def placed(source, place):
    """A constraint that holds the grammar, and how to find the grammar's text in its output."""
    if place == "alone":
        return Ebnf(source), str
    inner = Ebnf(source, as_json_string=place == "json")
    decode = json.loads if place == "json" else str
    constraint = Concat((Choice(("[",)), inner, Choice((",", "]"))))
    return constraint, lambda text: decode(text[1:-1])


@pytest.mark.parametrize("seed", SEEDS)
def test_steered_output_finishes_and_parses_wherever_the_grammar_stands(seed):
    places = itertools.cycle(["alone", "between", "json"])

    def check(rng, grammar, judge):
        place = next(places)
        constraint, text_of = placed(grammar.lark, place)
        limit = fewest_tokens(constraint) + rng.randrange(5)
        matcher, text = compiler().compile(GrammarSpec(constraint, limit)), b""
        for step in range(limit):
            tokens = allowed(matcher)
            assert step > 5 or tokens == tokens_by_trial(matcher), (grammar.lark, place, text)
            if (token := pick(tokens, rng)) in (END, OTHER_END):
                break
            matcher.advance(token)
            text += VOCABULARY.tokens[token]
        else:
            pytest.fail(f"{text} did not end within {limit} tokens")
        assert judge.can_parse(text_of(text.decode())), (grammar.lark, text)

    on_grammars(2000 + seed, 12, check)


@pytest.mark.parametrize("seed", SEEDS)
def test_json_string_holds_the_same_language(seed):

    def check(rng, grammar, _):
        plain = compiler().grammar(grammar.lark)
        quoted = compiler().compile(GrammarSpec(Ebnf(grammar.lark, as_json_string=True)))
        for text in [grammar.sample(rng) for _ in range(4)]:
            for each in (text, near(text, rng)):
                written = json.dumps(each, ensure_ascii=False)
                assert accepts(quoted, written) == accepts(plain, each), (grammar.lark, each)

    on_grammars(3000 + seed, 8, check)


@pytest.mark.parametrize("seed", SEEDS[:1] + SEEDS[3:20])
def test_masks_are_the_same_from_a_tiny_cache_and_from_imported_scans(seed):
    exporter, importer = (GrammarCompiler(VOCABULARY, LIMITS, record=on) for on in (True, False))
    forgetful = GrammarCompiler(VOCABULARY, LIMITS, Cache(20_000))

    def check(rng, grammar, _):
        matcher, steps = exporter.grammar(grammar.lark), []
        for _ in range(8):
            steps.append((tokens := allowed(matcher), token := pick(tokens, rng)))
            matcher.advance(token)
        for key, states in exporter.export_scans().items():
            importer.import_scans(key, states)
        for other in (importer, forgetful):
            matcher = other.grammar(grammar.lark)
            for tokens, token in steps:
                assert allowed(matcher) == tokens, grammar.lark
                matcher.advance(token)

    on_grammars(4000 + seed, 10, check)
    assert importer.stats().masks_imported > 10
