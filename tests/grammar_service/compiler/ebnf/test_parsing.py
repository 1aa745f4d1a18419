"""Real grammars, long outputs, composition, drafts and limits."""

import gc
import itertools
import json
import random

import pytest

from benchmarks.costly_grammars import GRAMMARS
from benchmarks.ebnf_cases import CASES, PATCH, SQL
from replique.core.constraints import (
    Choice,
    Concat,
    ControlToken,
    Ebnf,
    Either,
    FreeText,
    GrammarSpec,
    Repeat,
)
from replique.errors import GrammarError
from replique.grammar_service.compiler import Cache, GrammarCompiler, Limits
from replique.grammar_service.compiler.work import checkpoint_hook
from tests.support.ebnf import Judge
from tests.support.grammars import (
    CONTROL,
    VOCABULARY,
    accepts,
    allowed,
    compiler,
    fewest_tokens,
    tokens_by_trial,
    walk,
)

NESTED = 'start: "[" (start | /[ab]+/)* "]" | "1"\n%ignore " "'


def text_of(matcher, rng):
    *_, text = walk(matcher, rng, 1000)
    assert matcher.can_end()
    return text.decode()


@pytest.mark.parametrize("name", CASES)
def test_benchmarks_texts_pass_plain_and_as_json(name):
    source, text = CASES[name].grammar, CASES[name].text(random.Random(1))
    assert accepts(compiler().grammar(source), text)
    assert not accepts(compiler().grammar(source), text + " (")
    quoted = compiler().compile(GrammarSpec(Ebnf(source, as_json_string=True)))
    assert accepts(quoted, json.dumps(text, ensure_ascii=False))


def test_steered_sql_is_what_larks_default_parser_takes():
    judge, rng, fewest = Judge(SQL), random.Random(0), fewest_tokens(Ebnf(SQL))
    for spare in range(0, 40, 4):
        text = text_of(compiler().compile(GrammarSpec(Ebnf(SQL), fewest + spare)), rng)
        assert judge.parses_by_default(text), text


@pytest.mark.parametrize(
    ("source", "piece", "last"),
    [
        ('start: start "," x | x\nx: "a" | "[" start "]"', "a,", "a"),
        ('start: x rest\nrest: "," start |\nx: "a" | "[" start "]"', "a,", "a"),
        ('start: start start | "[" start "]" |', "[[]]", ""),
        ('start: sum | "1" | "[" start "]"\nsum: start "+" start', "1+", "1"),
    ],
)
def test_recursion_and_ambiguity_cost_no_more_as_a_list_grows(source, piece, last):
    small = GrammarCompiler(VOCABULARY, Limits(mask_work=1500))
    assert accepts(small.grammar(source), piece * 2000 + last)


def test_nesting_is_limited_by_mask_work_alone():
    assert accepts(compiler().grammar(NESTED), "[" * 1500 + "]" * 1500)
    with pytest.raises(GrammarError, match=r"nests too deeply.*mask_work"):
        accepts(GrammarCompiler(VOCABULARY, Limits(mask_work=3000)).grammar(NESTED), "[" * 1500)


@pytest.mark.parametrize(
    ("constraint", "valid", "invalid"),
    [
        (FreeText("<tool>", Ebnf(NESTED)), ["free [", "a<tool>[a [1]]"], ["a<tool>[a"]),
        (Repeat(Concat((Ebnf(NESTED), Choice((",",))))), ["", "1,[a],"], ["1,1", ","]),
        (Either((Ebnf(NESTED), Ebnf('root ::= "[" [0-9]+'))), ["[1]", "[12"], ["[a1"]),
        (Concat((Ebnf('start: /a+/ start?\n%ignore " "'), Choice(("ab",)))), ["a aab"], ["ab"]),
        (Concat((Ebnf(NESTED), ControlToken(CONTROL))), [[*b"[] ", CONTROL]], [[*b"[", CONTROL]]),
        (Ebnf(r'start: /["\n]/ start | "é"', as_json_string=True), [r'"\"\né"'], ['"\né"', '"é']),
    ],
)
def test_grammar_composes_with_other_constraints(constraint, valid, invalid):
    matcher = compiler().compile(GrammarSpec(constraint))
    assert [text for text in [*valid, *invalid] if accepts(matcher, text)] == valid
    for _ in walk(matcher, random.Random(0), 12):
        assert allowed(matcher) == tokens_by_trial(matcher)


def before_tag(source, tag, finish_within=None):
    constraint = Concat((Choice(("a",)), Ebnf(source, closing_tag=tag), Choice((tag,))))
    return compiler().compile(GrammarSpec(constraint, finish_within))


@pytest.mark.parametrize("source", ["start: /[ab,]+/", 'start: /[ab]/ start? | "," start'])
@pytest.mark.parametrize("tag", ["ab", "aab", "ba,"])
def test_text_holds_no_closing_tag_within_or_across_terminals(source, tag):
    judge, matcher = Judge(source), before_tag(source, tag)
    for size in range(5):
        for text in map("".join, itertools.product("ab,", repeat=size)):
            is_valid = tag not in text and judge.can_parse(text)
            assert accepts(matcher, f"a{text}{tag}") == is_valid, text
    for seed, limit in itertools.product(range(3), (None, 9)):
        for _ in walk(matcher := before_tag(source, tag, limit), random.Random(seed), 8):
            assert allowed(matcher) == tokens_by_trial(matcher)


@pytest.mark.parametrize(
    ("source", "limit", "reason"),
    [('start: "<b>"', None, "needs the text <b>"), ("start: /<b+>/", 8, "has no ending that fits")],
)
def test_output_that_can_only_go_on_with_the_closing_tag_is_refused(source, limit, reason):
    with pytest.raises(GrammarError, match=reason):
        accepts(before_tag(source, "<b>", limit), "a<b>")


@pytest.mark.parametrize(
    ("source", "begun", "forced"),
    [
        (PATCH, "", "*** Begin Patch\n*** "),
        (PATCH, "*** Begin Patch\n*** U", "pdate File: "),
        ('root ::= "if " root " then " root | "x"', "if x", " then "),
        ('root ::= "if " root " then " root | "x"', "x", ""),
        ('start: "begin" start? "end"\n%ignore " "', "b", "egin"),
    ],
)
def test_forced_text_is_drafted(source, begun, forced):
    matcher = compiler().grammar(source)
    for byte in begun.encode():
        matcher.advance(byte)
    assert (
        b"".join(VOCABULARY.tokens[token] for token in matcher.forced_tokens(32)) == forced.encode()
    )


@pytest.mark.parametrize("family", GRAMMARS)
def test_costly_grammar_is_refused_or_served_within_small_limits(family):
    """benchmarks/grammar_limits.py measures the same families against the default limits."""
    limits, checkpoints = Limits(compile_work=4000, mask_work=4000), []
    small = GrammarCompiler(VOCABULARY, limits, compiler().cache)
    for size in (30, 3000):
        try:
            with checkpoint_hook(lambda: checkpoints.append(None)):
                assert small.grammar(GRAMMARS[family](size)).mask().any()
        except GrammarError as error:
            assert "grammar limit" in error.reason or error.reason.startswith("line ")
    assert len(checkpoints) < 1000


@pytest.mark.parametrize("finish_within", [None, 60])
def test_warm_compiler_refuses_what_a_cold_one_does(finish_within):
    def steps_until_refused(compiler):
        source = 'start: start start start | /[ab]+/ "," | "a" | "[" start "]"'
        matcher = compiler.compile(GrammarSpec(Ebnf(source), finish_within))
        for count in range(59):
            try:
                matcher.mask()
                matcher.advance(ord("a"))
            except GrammarError as error:
                assert "mask_work" in error.reason
                return count
        return None

    limits = Limits(mask_work=7000)
    warm = GrammarCompiler(VOCABULARY, limits)
    first = steps_until_refused(warm)
    assert first
    assert steps_until_refused(warm) == first
    assert steps_until_refused(GrammarCompiler(VOCABULARY, limits, Cache(30_000))) == first


def test_many_grammars_at_one_place_share_the_limit():
    options = tuple(Ebnf(f'{NESTED}\n%extend start: "{number}"') for number in range(40))
    small = GrammarCompiler(VOCABULARY, Limits(mask_work=3000))
    assert small.compile(GrammarSpec(Either(options[:8]))).mask().any()
    with pytest.raises(GrammarError, match="mask_work"):
        small.compile(GrammarSpec(Either(options))).mask()


def test_work_that_is_interrupted_anywhere_leaves_the_masks_right():
    class Stop(BaseException):
        pass

    def hook():
        if rng.random() < 0.05:
            raise Stop

    rng, stops = random.Random(0), 0
    matcher, reference = GrammarCompiler(VOCABULARY).grammar(SQL), compiler().grammar(SQL)
    for byte in b"SELECT (a + 1) FROM t":
        while True:
            try:
                with checkpoint_hook(hook):
                    assert allowed(matcher) == allowed(reference)
                break
            except Stop:
                stops += 1
        matcher.advance(byte)
        reference.advance(byte)
    assert stops


def test_dropped_grammar_leaves_no_cycle_for_the_collector():
    """A pod freezes what survives a collection, so a cycle there would never be freed."""
    forgetful = GrammarCompiler(VOCABULARY, cache=Cache(1))
    source = (
        'start: start "," x | x\nx: WORD | "(" start ")"\n%import common (WORD, WS)\n%ignore WS'
    )
    accepts(forgetful.grammar(source), "(a)")
    gc.collect()
    gc.disable()
    try:
        assert accepts(forgetful.grammar(source), "(a, b), c")
        assert gc.collect() == 0
    finally:
        gc.enable()
