"""The rules that all grammars over one vocabulary share, and with them their masks."""

import string
from collections.abc import Callable, Hashable
from typing import NamedTuple

from replique.grammar_service.compiler.automata import characters
from replique.grammar_service.compiler.automata.anchors import whole_text
from replique.grammar_service.compiler.automata.automaton import CHARACTER, STEP_BYTES, Automaton
from replique.grammar_service.compiler.automata.lengths import MinLengthAutomaton, lift_lengths
from replique.grammar_service.compiler.automata.numbers import (
    MAX_DIGITS,
    NumberAutomaton,
    Numerals,
)
from replique.grammar_service.compiler.automata.parser import Dialect, Parser
from replique.grammar_service.compiler.automata.patterns import PatternAutomaton
from replique.grammar_service.compiler.automata.terms import ASSERTS, Term, Terms
from replique.grammar_service.compiler.cache import Cache, Memo
from replique.grammar_service.compiler.frames.marks import WHITESPACE, Gap, Mark
from replique.grammar_service.compiler.frames.rule import NEVER, Fixed, Frame, Scope, Series
from replique.grammar_service.compiler.frames.text import Numeral, Text
from replique.grammar_service.compiler.frames.words import Ending, Literals
from replique.grammar_service.compiler.limits import Limits
from replique.grammar_service.compiler.tokens.spelling import ANY_ESCAPE, CANONICAL, RAW
from replique.grammar_service.compiler.tokens.trie import Trie
from replique.grammar_service.compiler.work import Meter

MOST_WHITESPACE = 16
"""Characters in one gap."""

_JSON_BYTES = frozenset(f'{{}}[]",:-.\\ {string.digits}{string.ascii_lowercase}'.encode())
# Two digits of exponent, or three where that cannot overflow a double.
_NUMBER = (
    rf"-?(0|[1-9][0-9]{{0,{MAX_DIGITS - 1}}})(\.[0-9]{{1,{MAX_DIGITS}}})?"
    r"([eE](-[0-9]{1,3}|\+?([0-9]{1,2}|[01][0-9]{2}|2[0-6][0-9])))?"
)
_AUTOMATON_BYTES = 4000

_MakeTerm = Callable[[Terms, Meter], Term]


class Brackets(NamedTuple):
    opening: Frame
    """With the gap after it."""
    closing: Frame
    gap_and_closing: Frame


class Punctuation(NamedTuple):
    quote: Frame
    comma: Frame
    colon: Frame
    braces: Brackets
    brackets: Brackets


class Search(NamedTuple):
    """A pattern that must be found in a string, or must not."""

    pattern: str
    wanted: bool
    surely: bool = True
    """Whether that must hold in both Python and ECMAScript, rather than in either."""


class Recipe(NamedTuple):
    """A shared rule's name, and how to build it if it is not cached."""

    name: Hashable
    build: Callable[[Scope, Meter], Text]


class Lexicon:
    def __init__(self, trie: Trie, limits: Limits, cache: Cache) -> None:
        self.trie = trie
        self.limits = limits
        self.spells_json = trie.single_bytes >= _JSON_BYTES
        self._cache = cache
        self._identity = object()  # In keys, where `self` would keep the trie alive.
        # No character is offered unless each of its bytes is a token: none is left half done.
        raw = characters.encodable_with(trie.single_bytes)
        self._alphabets = {RAW: raw, CANONICAL: characters.union([raw, characters.span(0, 0x1F)])}
        self._alphabets[ANY_ESCAPE] = self._alphabets[CANONICAL]

        scope = self.scope()
        self.ending = Ending(scope).start
        if self.spells_json:
            self._add_json(scope)

    def _add_json(self, scope: Scope) -> None:
        self.quote = Literals(scope, '"', [b'"']).start
        self.any_string = self._fixed(Text, "string", ANY_ESCAPE, "(?s).*")
        self.whole_string = Series(
            scope, "quoted", [Fixed(self.quote), Fixed(self._start(self.any_string))]
        )
        self.whole_string.weight = 2
        self.any_key = self._fixed(Text, "key", CANONICAL, "(?s).*")
        self.any_number = Fixed(self._start(self._fixed(Numeral, "number", RAW, _NUMBER)))
        blank = self._fixed(Text, "blank", RAW, f"[{WHITESPACE.decode()}]{{0,{MOST_WHITESPACE}}}")
        gap, space = (Gap(blank.scope, blank.automaton, usual) for usual in (b"", b" "))
        braces, brackets = (
            Brackets(
                Mark(scope, None, left, gap).start,
                Mark(scope, None, right, None).start,
                Mark(scope, gap, right, None).start,
            )
            for left, right in ((b"{", b"}"), (b"[", b"]"))
        )
        self.loose, self.tight = (
            Punctuation(
                self.quote,
                Mark(scope, before, b",", space).start,
                Mark(scope, before, b":", space).start,
                braces,
                brackets,
            )
            for before in (gap, None)
        )

    def scope(self) -> Scope:
        return Scope(self.trie, self.limits, Memo(self._cache, self.limits.state_bytes))

    def can_spell(self, word: bytes) -> bool:
        return self.trie.single_bytes.issuperset(word)

    def at_least(self, text: Text, least: int) -> Term:
        """The state of `any_string` or `any_key` that needs so many more characters."""
        assert isinstance(text.automaton, PatternAutomaton)
        terms = text.automaton.terms
        return terms.repeat(terms.any_character, least, None)

    def regex(self, pattern: str, is_last: bool) -> Recipe:
        def term(terms: Terms, meter: Meter) -> Term:
            return self._parse(pattern, terms, Dialect.PYTHON, meter, search=False)

        return self._pattern(("regex", pattern, is_last), RAW, term, is_last)

    def free_text(self, trigger: str, reached: bool, is_last: bool) -> Recipe:
        """Text that ends with the first `trigger`, or else holds none."""

        def term(terms: Terms, meter: Meter) -> Term:
            meter.spend(2 * len(trigger))
            ending = terms.concat(terms.any_text, terms.literal(trigger))
            beyond = [terms.any_character] if reached else []
            banned = terms.sequence([ending, *beyond, terms.any_text])
            return terms.concat(
                terms.lookahead([(banned, False)]), ending if reached else terms.any_text
            )

        return self._pattern(("free text", trigger, reached, is_last), RAW, term, is_last)

    def string(self, searches: tuple[Search, ...], least: int, excluded: tuple[str, ...]) -> Recipe:
        def term(terms: Terms, meter: Meter) -> Term:
            conditions = []
            for pattern, wanted, surely in searches:
                dialect = Dialect.BOTH if wanted == surely else Dialect.EITHER
                conditions.append((self._parse(pattern, terms, dialect, meter, True), wanted))
            sure = [
                each.weight for each, wanted in conditions if wanted and not each.traits & ASSERTS
            ]
            if least > max(sure, default=0) // CHARACTER:
                conditions.append((terms.repeat(terms.any_character, least, None), True))
            meter.spend(2 * sum(map(len, excluded)))
            conditions.append((terms.union(map(terms.literal, excluded)), False))
            return terms.concat(terms.lookahead(conditions), terms.any_text)

        return self._pattern(("string", searches, least, excluded), CANONICAL, term)

    def number(self, numerals: Numerals) -> Recipe:
        def build(scope: Scope, meter: Meter) -> Text:
            return Numeral(scope, NumberAutomaton(numerals, scope.memo, meter))

        return Recipe(("number", numerals), build)

    def shared(self, recipe: Recipe, meter: Meter) -> Text:
        """Spends the same work whether or not it has to be done."""
        key = self._identity, recipe.name
        if (rule := self._cache.get(key)) is not None:
            meter.spend(rule.automaton.work)
            return rule
        before = meter.spent
        rule = recipe.build(self.scope(), meter)
        rule.automaton.work = meter.spent - before
        self._cache.put(key, rule, size_of(rule))
        return rule

    def _parse(self, text: str, terms: Terms, dialect: Dialect, meter: Meter, search: bool) -> Term:
        parsed = Parser(text, terms, dialect, meter, self.limits.depth).parse()
        return whole_text(terms, parsed, search)

    def _pattern(
        self, name: Hashable, spelling: int, term: _MakeTerm, is_last: bool = False
    ) -> Recipe:
        def build(scope: Scope, meter: Meter) -> Text:
            return Text(scope, *self._automaton(scope, name, spelling, term, meter), is_last)

        return Recipe(name, build)

    def _fixed(self, kind: type[Text], name: str, spelling: int, pattern: str) -> Text:
        """A rule of our own, which the limits on users' patterns do not apply to."""

        def term(terms: Terms, meter: Meter) -> Term:
            return Parser(pattern, terms, Dialect.PYTHON, meter, Limits().depth).parse()

        scope = self.scope()._replace(limits=Limits())
        return kind(scope, *self._automaton(scope, name, spelling, term, Meter("", NEVER)))

    def _automaton(
        self, scope: Scope, name: Hashable, spelling: int, term: _MakeTerm, meter: Meter
    ) -> tuple[Automaton, Term | None]:
        """With its free state, unless the vocabulary lacks some plain character."""
        terms = Terms(self._alphabets[spelling], spelling, self.trie.reach)
        root, least, most = lift_lengths(terms, term(terms, meter))
        row_work = scope.limits.mask_work
        core = PatternAutomaton(name, spelling, scope.memo, terms, root, meter, row_work, most)
        is_short = core.start is not None and core.start.weight // CHARACTER < least
        automaton = MinLengthAutomaton(core, least, meter) if is_short else core
        takes_ascii = self.trie.single_bytes.issuperset(range(0x20, 0x7F))
        return automaton, terms.any_text if takes_ascii else None

    @staticmethod
    def _start(text: Text) -> Frame:
        return text, text.begin()


def size_of(text: Text) -> int:
    """Without what its memo holds, which is counted there."""
    return _AUTOMATON_BYTES + text.automaton.work * STEP_BYTES
