"""The lexemes and punctuation that all grammars over one vocabulary share, with their masks."""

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
from replique.grammar_service.compiler.cycles import CycleBreaker
from replique.grammar_service.compiler.frames.lexeme import Lexeme, NumberLexeme
from replique.grammar_service.compiler.frames.literals import EndOfSequence, Literals
from replique.grammar_service.compiler.frames.punctuation import WHITESPACE, Punctuator, Whitespace
from replique.grammar_service.compiler.frames.raw_strings import RawString
from replique.grammar_service.compiler.frames.rule import (
    INFINITE,
    Concatenation,
    Frame,
    Scope,
    Terminal,
)
from replique.grammar_service.compiler.limits import Limits
from replique.grammar_service.compiler.tokens.encoding import ANY_ESCAPE, CANONICAL, ESCAPED, RAW
from replique.grammar_service.compiler.tokens.trie import Trie
from replique.grammar_service.compiler.work import Meter

MAX_WHITESPACE = 16
"""The longest run of whitespace between two JSON tokens."""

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
    """With the whitespace after it."""
    closing: Frame
    spaced_closing: Frame


class Punctuation(NamedTuple):
    quote: Frame
    comma: Frame
    colon: Frame
    braces: Brackets
    brackets: Brackets


class Search(NamedTuple):
    """A pattern that must be found in a string, or must not."""

    pattern: str
    positive: bool
    in_both_dialects: bool = True
    """Whether that must hold in both Python and ECMAScript, rather than in either."""


class LexemeSpec(NamedTuple):
    """A lexeme's name, and how to build it if it is not cached."""

    name: Hashable
    build: Callable[[Scope, Meter], Lexeme]


class Lexicon:
    def __init__(self, trie: Trie, limits: Limits, cache: Cache) -> None:
        self.trie = trie
        self._trie_owner = CycleBreaker()  # The rules below refer to the trie and to themselves.
        self._trie_owner.add(trie)
        self.limits = limits
        self.can_write_json = trie.single_bytes >= _JSON_BYTES
        self._cache = cache
        self._identity = object()  # Used in cache keys, where `self` would keep the trie alive.
        # Allow a character only if each of its bytes is a token, so that it can be finished.
        raw = characters.encodable_with(trie.single_bytes)
        self._alphabets = {RAW: raw, CANONICAL: characters.union([raw, characters.span(0, 0x1F)])}
        self._alphabets[ANY_ESCAPE] = self._alphabets[ESCAPED] = self._alphabets[CANONICAL]

        scope = self.scope()
        self.ending = EndOfSequence(scope).start
        if self.can_write_json:
            self._add_json(scope)

    def _add_json(self, scope: Scope) -> None:
        self.quote = Literals(scope, '"', [b'"']).start
        self.any_string = self._fixed(Lexeme, "string", ANY_ESCAPE, "(?s).*")
        self.whole_string = Concatenation(
            scope, "quoted", [Terminal(self.quote), Terminal(self._start(self.any_string))]
        )
        self.whole_string.min_length = 2
        self.any_key = self._fixed(Lexeme, "key", CANONICAL, "(?s).*")
        self.any_number = Terminal(self._start(self._fixed(NumberLexeme, "number", RAW, _NUMBER)))
        blank = self._fixed(Lexeme, "blank", RAW, f"[{WHITESPACE.decode()}]{{0,{MAX_WHITESPACE}}}")
        gap, space = (Whitespace(blank.scope, blank.automaton, usual) for usual in (b"", b" "))
        braces, brackets = (
            Brackets(
                Punctuator(scope, None, left, gap).start,
                Punctuator(scope, None, right, None).start,
                Punctuator(scope, gap, right, None).start,
            )
            for left, right in ((b"{", b"}"), (b"[", b"]"))
        )
        self.spaced, self.compact = (
            Punctuation(
                self.quote,
                Punctuator(scope, before, b",", space).start,
                Punctuator(scope, before, b":", space).start,
                braces,
                brackets,
            )
            for before in (gap, None)
        )

    def scope(self) -> Scope:
        return Scope(self.trie, self.limits, Memo(self._cache, self.limits.state_bytes))

    def terms(self, encoding: int) -> Terms:
        return Terms(self._alphabets[encoding], encoding, self.trie.lookahead)

    def can_encode(self, word: bytes) -> bool:
        return self.trie.single_bytes.issuperset(word)

    def with_min_length(self, text: Lexeme, min_count: int) -> Term:
        """The state of `any_string` or `any_key` that needs so many more characters."""
        assert isinstance(text.automaton, PatternAutomaton)
        terms = text.automaton.terms
        return terms.repeat(terms.any_character, min_count, None)

    def regex(self, pattern: str, is_last: bool) -> LexemeSpec:
        def term(terms: Terms, meter: Meter) -> Term:
            return self._parse(pattern, terms, Dialect.PYTHON, meter, search=False)

        return self.pattern(("regex", pattern, is_last), RAW, term, is_last)

    def free_text(self, trigger: str, reached: bool, is_last: bool) -> LexemeSpec:
        """If `reached`, text that ends at its first `trigger`. If not, text without one."""

        def term(terms: Terms, meter: Meter) -> Term:
            meter.spend(2 * len(trigger))
            ending = terms.concat(terms.any_text, terms.literal(trigger))
            beyond = [terms.any_character] if reached else []
            banned = terms.sequence([ending, *beyond, terms.any_text])
            return terms.concat(
                terms.lookahead([(banned, False)]), ending if reached else terms.any_text
            )

        return self.pattern(("free text", trigger, reached, is_last), RAW, term, is_last)

    def string(
        self, searches: tuple[Search, ...], min_count: int, excluded: tuple[str, ...]
    ) -> LexemeSpec:
        term = self._string_term(searches, min_count, excluded)
        return self.pattern(("string", searches, min_count, excluded), CANONICAL, term)

    def raw_string(
        self,
        searches: tuple[Search, ...],
        min_count: int,
        excluded: tuple[str, ...],
        kind: type[RawString],
        follower: bytes,
    ) -> LexemeSpec:
        name = kind.__name__, searches, min_count, excluded, follower
        term = self._string_term(searches, min_count, excluded)

        def build(scope: Scope, meter: Meter) -> Lexeme:
            return kind(scope, self._automaton(scope, name, RAW, term, meter)[0], follower)

        return LexemeSpec(name, build)

    def _string_term(
        self, searches: tuple[Search, ...], min_count: int, excluded: tuple[str, ...]
    ) -> _MakeTerm:
        def term(terms: Terms, meter: Meter) -> Term:
            conditions = []
            for pattern, positive, in_both_dialects in searches:
                dialect = Dialect.BOTH if positive == in_both_dialects else Dialect.EITHER
                conditions.append((self._parse(pattern, terms, dialect, meter, True), positive))
            sure = [
                each.weight
                for each, positive in conditions
                if positive and not each.traits & ASSERTS
            ]
            if min_count > max(sure, default=0) // CHARACTER:
                conditions.append((terms.repeat(terms.any_character, min_count, None), True))
            meter.spend(2 * sum(map(len, excluded)))
            conditions.append((terms.union(map(terms.literal, excluded)), False))
            return terms.concat(terms.lookahead(conditions), terms.any_text)

        return term

    def number(self, numerals: Numerals) -> LexemeSpec:
        def build(scope: Scope, meter: Meter) -> Lexeme:
            return NumberLexeme(scope, NumberAutomaton(numerals, scope.memo, meter))

        return LexemeSpec(("number", numerals), build)

    def shared(self, spec: LexemeSpec, meter: Meter) -> Lexeme:
        """The lexeme, from the cache if it is there. The meter is charged the same either way."""
        key = self._identity, spec.name
        if (rule := self._cache.get(key)) is not None:
            meter.spend(rule.automaton.work)
            return rule
        before = meter.spent
        rule = spec.build(self.scope(), meter)
        rule.automaton.work = meter.spent - before
        self._cache.put(key, rule, size_of(rule))
        return rule

    def _parse(self, text: str, terms: Terms, dialect: Dialect, meter: Meter, search: bool) -> Term:
        parsed = Parser(text, terms, dialect, meter, self.limits.depth).parse()
        return whole_text(terms, parsed, search)

    def pattern(
        self, name: Hashable, encoding: int, term: _MakeTerm, is_last: bool = False
    ) -> LexemeSpec:
        def build(scope: Scope, meter: Meter) -> Lexeme:
            return Lexeme(scope, *self._automaton(scope, name, encoding, term, meter), is_last)

        return LexemeSpec(name, build)

    def _fixed(self, kind: type[Lexeme], name: str, encoding: int, pattern: str) -> Lexeme:
        """A built-in lexeme, to which the limits on users' patterns do not apply."""

        def term(terms: Terms, meter: Meter) -> Term:
            return Parser(pattern, terms, Dialect.PYTHON, meter, Limits().depth).parse()

        scope = self.scope()._replace(limits=Limits())
        return kind(scope, *self._automaton(scope, name, encoding, term, Meter("", INFINITE)))

    def _automaton(
        self, scope: Scope, name: Hashable, encoding: int, term: _MakeTerm, meter: Meter
    ) -> tuple[Automaton, Term | None]:
        """The DFA, and its any-text state if the vocabulary has all of printable ASCII."""
        terms = self.terms(encoding)
        root, min_count, max_count = lift_lengths(terms, term(terms, meter))
        row_work = scope.limits.mask_work
        core = PatternAutomaton(name, encoding, scope.memo, terms, root, meter, row_work, max_count)
        is_short = core.start is not None and core.start.weight // CHARACTER < min_count
        automaton = MinLengthAutomaton(core, min_count, meter) if is_short else core
        takes_ascii = self.trie.single_bytes.issuperset(range(0x20, 0x7F))
        return automaton, terms.any_text if takes_ascii else None

    @staticmethod
    def _start(text: Lexeme) -> Frame:
        return text, text.begin()


def size_of(text: Lexeme) -> int:
    """The lexeme's estimated memory. Its memo is counted separately."""
    return _AUTOMATON_BYTES + text.automaton.work * STEP_BYTES
