"""Counted repeats whose rounds can be divided in many ways."""

import functools
import itertools
import json
import random
import re

import pytest
import regex

from replique import GrammarCompiler, GrammarError
from replique.core.constraints import GrammarSpec, Regex
from replique.core.vocabulary import Vocabulary
from replique.grammar_service.compiler import Limits
from replique.grammar_service.compiler.automata import walker
from tests.support.grammars import allowed, spec_of

WORDS = [
    *("".join(each) for n in (2, 3) for each in itertools.product("t .", repeat=n)),
    *("t" * 7, "t" * 40, "t " * 3, "t " * 6, " t" * 35, "t." * 5, "t" * 12 + ".", "é", " té"),
    *('t"', '."', 'tttt."', ' t t"', 't" ', "t" * 20 + '"'),
]
TOKENS = (*(bytes([byte]) for byte in range(256)), *map(str.encode, WORDS), b"t\xc3")
END = len(TOKENS)
VOCABULARY = Vocabulary((*TOKENS, b""), (END,))
TEXTS = {ord(each): each for each in 't ."'} | dict(enumerate(WORDS, 256))
BODIES = [r"\S+\s*", r"t+ ?", r" ?[^ ]+", r"t{1,9} *", r"t{2,3} ?", r"t|ttt| ", r"t*\.?", "t+ "]


def compiler(**limits):
    return GrammarCompiler(VOCABULARY, Limits(**limits))


shared_compiler = functools.cache(compiler)


def matches(matcher, text):
    matcher = matcher.copy()
    fits = all(matcher.allows(byte) and not matcher.advance(byte) for byte in text.encode())
    return fits and matcher.can_end()


def nested(rng, depth):
    if not depth:
        return rng.choice(["t", "t", "tt", "[t ]", "t?", " ?", "t+", "(?:t|ttt)", r"\b", "(?!tt)"])
    least = rng.randrange(4)
    counts = f"{{{least},{rng.choice([least, least + 1, least + 2, ''])}}}"
    first, second = nested(rng, depth - 1), nested(rng, rng.randrange(depth))
    return rng.choice([f"(?:{first}){counts}", f"(?:{first}{second}){counts}", first + second])


@pytest.mark.parametrize("rounds", [100, pytest.param(3000, marks=pytest.mark.slow)])
def test_nested_counts_match_what_re_does(rounds):
    texts = ["".join(each) for n in range(6) for each in itertools.product("t ", repeat=n)]
    texts += ["t" * n for n in range(6, 10)]
    for rng in map(random.Random, range(rounds)):
        pattern = nested(rng, 2)
        expected = [text for text in texts if re.fullmatch(pattern, text)]
        try:
            matcher = shared_compiler().regex(pattern)
        except GrammarError as error:
            assert "matches no text" in error.reason and not expected, pattern
            continue
        assert [text for text in texts if matches(matcher, text)] == expected, pattern


def test_counts_with_gaps_between_them_are_not_merged():
    matcher = shared_compiler().regex("(t|ttt){9}")
    assert [n for n in range(30) if matches(matcher, "t" * n)] == list(range(9, 28, 2))


class Rounds:
    """Judges `(body){least,most}tail` by listing the counts at each position of a text.

    `re` would try every way to divide the text, which takes exponential time.
    """

    def __init__(self, body, least, most, tail):
        self.pattern = f"(?:{body}){{{least},{most}}}{tail}"
        self._body, self._tail = regex.compile(body), regex.compile(tail)
        self._least, self._most = 0 if self._body.fullmatch("") else least, most
        self._counts = functools.cache(self._counts)
        self._is_round = functools.cache(
            lambda *given, **k: bool(self._body.fullmatch(*given, **k))
        )

    def _counts(self, text):
        starts = [start for start in range(len(text)) if self._is_round(text[start:])]
        return {n + 1 for start in starts for n in self._counts(text[:start])} if text else {0}

    def fits(self, text, partial):
        for start in range(len(text), -1, -1):
            rest = text[start:]
            in_tail = self._tail.fullmatch(rest, partial=partial)
            in_round = partial and self._is_round(rest, partial=True)
            for count in self._counts(text[:start]) if in_tail or in_round else ():
                if in_tail and self._least <= count <= self._most:
                    return True
                if in_round and count < self._most:
                    return True
        return False


@pytest.mark.parametrize("rounds", [12, pytest.param(400, marks=pytest.mark.slow)])
def test_masks_equal_a_count_of_the_rounds(rounds):
    for seed in range(rounds):
        rng, is_quoted = random.Random(seed), seed % 3 == 0
        least = rng.choice([0, 1, 6, 12, 20])
        most = max(least + rng.choice([0, 1, 9]), 9)
        oracle = Rounds(BODIES[seed % len(BODIES)], least, most, rng.choice(["", r"\.", r"\.t?"]))
        if is_quoted:
            matcher = shared_compiler().json_schema({"pattern": f"^{oracle.pattern}$"})
            matcher.advance(ord('"'))
        else:
            matcher = shared_compiler().regex(oracle.pattern)

        def fits(text, oracle=oracle, is_quoted=is_quoted):
            inside, quote, after = text.partition('"') if is_quoted else (text, "", "")
            return not after and oracle.fits(inside, partial=not quote)

        text, texts = "", {n: each for n, each in TEXTS.items() if not is_quoted or "é" not in each}
        while len(text) < 40:
            expected = [token for token in sorted(texts) if fits(text + texts[token])]
            assert [each for each in allowed(matcher) if each in texts] == expected, (seed, text)
            assert matcher.can_end() == (not is_quoted and oracle.fits(text, partial=False))
            if not (short := [n for n in expected if len(texts[n]) < 8 and '"' not in texts[n]]):
                break
            matcher.advance(token := rng.choice(short))
            text += texts[token]


@pytest.mark.parametrize("rounds", [40, pytest.param(600, marks=pytest.mark.slow)])
def test_masks_under_lengths_and_limits_equal_a_trial_of_every_token(rounds, monkeypatch):
    monkeypatch.setattr(walker, "_MIN_RECORDED_WORK", 0)  # This vocabulary's walks are all short.
    fresh, walked = compiler(), 0
    tried = [*TEXTS, 0xC3, 0xA9, END - 1, END]
    for rng in map(random.Random, range(rounds)):
        body = rng.choice([*BODIES, r"\w+\b\W*", r"(t+ ?){2,9}\.?", "é+t?"])
        pattern = f"(?:{body}){{{rng.choice([0, 10, 20])},{rng.choice([20, 45])}}}"
        pattern += rng.choice(["", r"\.", "é{3}", r"\.t{9,12}"])
        bounds = rng.choice([{}, {"maxLength": rng.choice([60, 110])}])
        schema = {"type": "string", "pattern": f"^{pattern}$", **bounds}
        constraint = rng.choice([Regex(pattern), spec_of(schema).constraint])
        limit = rng.choice([None, 30, 50, 70])
        try:
            matcher = fresh.compile(GrammarSpec(constraint, limit))
        except GrammarError as error:
            assert re.search("sure to fit|no JSON value", error.reason)
            continue
        walked += 1
        for _ in range(limit or 30):
            expected = sorted(filter(matcher.allows, tried))
            assert [each for each in allowed(matcher) if each in tried] == expected, constraint
            if allowed(matcher) == [END]:
                break
            short = [n for n in expected if n != END and len(TEXTS.get(n, "")) < 8]
            matcher.advance(rng.choice(short or allowed(matcher)))
        assert limit is None or matcher.can_end()
    assert walked > rounds / 2


@pytest.mark.parametrize(
    "pattern",
    [
        r"(\S+\s*){50,100}\.",
        r"(\s*\S+){100}\.",
        r"(\w+\W*){50,}\.",
        r"(\w{1,20}\s*){50,100}\.",
        r"((\w+ ?){5,9},?){9,12}\.",
    ],
)
def test_counting_words_takes_little_work(pattern):
    matcher = shared_compiler(mask_work=30_000).regex(pattern)
    for token in map(TOKENS.index, [b"ttt", *[b" tt"] * 52]):
        assert token in allowed(matcher)
        matcher.advance(token)
    assert matches(matcher, ".")


def test_words_are_counted_exactly_beside_a_minimum_length():
    schema = {"type": "string", "pattern": r"^(\S+\s*){50,100}$", "minLength": 150}
    matcher = shared_compiler().json_schema(schema)
    good = ["t" * 150, "t " * 100, "t " * 49 + "t" * 52]
    bad = ["t" * 149, "t " * 101, "t" * 49 + " " * 101]
    assert [text for text in good + bad if matches(matcher, json.dumps(text))] == good


@pytest.mark.parametrize("rounds", [20, pytest.param(600, marks=pytest.mark.slow)])
def test_a_minimum_length_gives_the_same_masks_by_arithmetic_as_by_table(rounds, monkeypatch):
    tabulating, counting = compiler(), compiler()
    for rng in map(random.Random, range(rounds)):
        body = rng.choice([*BODIES, "t?", "t{1,2}", "é|t"])
        pattern = f"^(?:{body}){{{rng.randrange(4)},10}}" + rng.choice(["", r"\.", r"(\.|\.{4})"])
        least, most = rng.randint(4, 24), rng.randrange(3)
        schema = {"pattern": f"{pattern}$", "minLength": least, "maxLength": least + most}
        spec = spec_of(schema | {"type": "string"}, rng.choice([None, least + 9]))
        runs = []
        for chosen, work in ((tabulating, 10**6), (counting, 0)):
            monkeypatch.setattr(f"{walker.__package__}.lengths._SMALL_TABLE_WORK", work)
            picks, masks = random.Random(0), []
            try:
                matcher = chosen.compile(spec)
                while (mask := allowed(matcher)) != [END]:
                    masks.append(mask)
                    matcher.advance(picks.choice([each for each in mask if each in TEXTS] or mask))
            except GrammarError as error:
                masks.append(error.reason)
            runs.append(masks)
        assert runs[0] == runs[1], schema


def test_counts_that_multiply_past_any_text_are_refused():
    with pytest.raises(GrammarError, match="multiply"):
        shared_compiler().regex("t|(t{4294967296}){4294967296}")
