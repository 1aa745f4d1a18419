"""Regular expressions as hash-consed terms. A DFA state is the term that is left to match.

A counted repeat stays one term whatever its count: matching one more leaves a term with one less.
"""

import math
import threading
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from replique.grammar_service.compiler.automata import characters
from replique.grammar_service.compiler.automata.automaton import CHARACTER, State
from replique.grammar_service.compiler.automata.characters import Characters
from replique.grammar_service.compiler.tokens.encoding import encode

Conditions = frozenset[tuple["Term", bool]]
"""Terms that all the remaining text must match (True) or must not (False)."""

# Traits: what a term contains at any depth. COUNTS_FAR is a count beyond one token's length.
LOOKS_AHEAD, LOOKS_BEHIND, COUNTS, COUNTS_MANY, COUNTS_FAR = 1, 2, 4, 8, 16
ASSERTS = LOOKS_AHEAD | LOOKS_BEHIND
_TRAIT_BITS = 5
"""Above these, a term's traits have one bit for each lookbehind in it."""
_FEW_ROUNDS = 8

LONGEST_TEXT = 10**12
"""In characters. It keeps the bytes of a weight from carrying over into its characters."""

# The first character of each range whose members are encoded in the same number of bytes.
_CHEAPEST_CANDIDATES = (0x20, 0x23, 0x5D, 0x80, 0x800, 0x10000, 0x08, 0x0C, 0x00)


class Term(State):
    """If it has assertions, `accepting` and `weight` mean nothing until the automaton sets them."""

    __slots__ = ("max_bytes", "max_length", "outline", "parts", "traits")
    parts: tuple[Any, ...]
    traits: int
    outline: int
    """A hash that is equal for concatenations that differ only in the counts of their parts."""
    max_length: float
    """The characters of its longest text, or infinity."""
    max_bytes: int
    """Whatever part of the term has been matched, the rest weighs at most so many bytes."""

    def digest_key(self) -> object:
        return self.parts


class CharSet(Term):
    """One character: (its set's bit in the partition's signatures,)."""

    __slots__ = ()


class Concat(Term):
    """(head, tail)."""

    __slots__ = ()


class Union(Term):
    """(frozenset of options,)."""

    __slots__ = ()


class Repeat(Term):
    """(body, least, most or None)."""

    __slots__ = ()


class Lookahead(Term):
    """(Conditions,). With no conditions, it is the empty string."""

    __slots__ = ()


class Lookbehind(Term):
    """(its number in `Terms.lookbehinds`, whether it must match or must not)."""

    __slots__ = ()


class WithPrevious(Term):
    """A state whose term has lookbehinds: (term, a (number, tracker) pair for each of them).

    The tracker of `(?<=ab)` starts as `.*ab`, and is matched against the text alongside the term.
    The lookbehind holds wherever its tracker could end.
    """

    __slots__ = ()


class WithMinLength(Term):
    """A state under a minimum length: (state, the characters still due)."""

    __slots__ = ()


AnyTerm = TypeVar("AnyTerm", bound=Term)


class Terms:
    """Builds one automaton's terms, simplified, so that equal terms are the same object."""

    def __init__(self, alphabet: Characters, encoding: int, reach: int) -> None:
        self.reach = reach
        self.sets: dict[Characters, int] = {}
        self.lookbehinds: dict[Term, int] = {}
        """The tracker of each lookbehind at the start of the text, and its number."""
        self._alphabet = alphabet
        self._encoding = encoding
        self._char_sets: dict[Characters, Term] = {}
        self._known: WeakValueDictionary[object, Any] = WeakValueDictionary()
        self._lock = threading.Lock()
        self.nothing: Term = self._make(Union, (frozenset(),), CHARACTER, 0)
        self.empty: Term = self._make(Lookahead, (frozenset(),), 0, 0)
        self.any_character = self.char_set(characters.EVERYTHING)
        self.any_text = self.repeat(self.any_character, 0, None)
        self.text_start = self.lookbehind(self.any_character, False)
        self.text_end = self.lookahead([(self.empty, True)])
        self.dollar: Term | None = None
        """Python's `$`, if a pattern has it. It also matches before a last newline."""

    def char_set(self, wanted: Characters) -> Term:
        """One of the `wanted` characters that the vocabulary can encode."""
        if wanted not in self._char_sets:
            members = characters.intersection(wanted, self._alphabet)
            char_set = self.nothing
            if members:
                bit = self.sets.setdefault(members, 1 << len(self.sets))
                char_set = self._make(CharSet, (bit,), CHARACTER + self.fewest_bytes(members), 0)
            self._char_sets[wanted] = char_set
        return self._char_sets[wanted]

    def literal(self, text: str) -> Term:
        return self.sequence(
            [self.char_set(characters.span(code, code)) for code in map(ord, text)]
        )

    def concat(self, head: Term, tail: Term) -> Term:
        if head is self.empty or tail is self.nothing:
            return tail
        if tail is self.empty or head is self.nothing:
            return head
        if tail is self.any_text:
            if head.accepting and not head.traits & ASSERTS:
                return tail
            if isinstance(head, Lookahead) and len(head.parts[0]) == 1:
                ((term, wanted),) = head.parts[0]
                if wanted:
                    return term
        return self._make(
            Concat, (head, tail), head.weight + tail.weight, head.traits | tail.traits
        )

    def sequence(self, parts: list[Term]) -> Term:
        tail = self.empty
        for part in reversed(parts):
            tail = self.concat(part, tail)
        return tail

    def union(self, options: Iterable[Term]) -> Term:
        members: set[Term] = set()
        for option in options:
            members.update(option.parts[0] if isinstance(option, Union) else (option,))
        if self.any_text in members:
            return self.any_text
        if len(members) < 2:
            return members.pop() if members else self.nothing
        traits = 0
        for member in members:
            traits |= member.traits
        weight = min(member.weight for member in members)
        return self._make(Union, (frozenset(members),), weight, traits)

    def repeat(self, body: Term, least: int, most: int | None) -> Term:
        if most == 0 or body is self.empty:
            return self.empty
        if body is self.nothing:
            return body if least else self.empty
        if least == most == 1:
            return body
        if body.accepting and not body.traits & ASSERTS:
            least = 0
        if isinstance(body, Repeat) and _leaves_no_gap(body, least, most):
            inner, its_least, its_most = body.parts
            return self.repeat(inner, least * its_least, most and its_most and most * its_most)
        count, traits = most or least, body.traits
        if count > 1:
            traits |= (
                COUNTS | COUNTS_MANY * (count > _FEW_ROUNDS) | COUNTS_FAR * (count > self.reach)
            )
        return self._make(Repeat, (body, least, most), least * body.weight, traits)

    def lookahead(self, conditions: Iterable[tuple[Term, bool]]) -> Term:
        undecided = set()
        traits = 0
        for term, wanted in conditions:
            if term is (self.nothing if wanted else self.any_text):
                return self.nothing
            if term is not (self.any_text if wanted else self.nothing):
                undecided.add((term, wanted))
                traits |= term.traits | LOOKS_AHEAD
        return self._make(Lookahead, (frozenset(undecided),), 0, traits)

    def lookbehind(self, body: Term, wanted: bool) -> Term:
        number = self.lookbehinds.setdefault(
            self.concat(self.any_text, body), len(self.lookbehinds)
        )
        needed = body.traits >> _TRAIT_BITS | 1 << number
        return self._make(Lookbehind, (number, wanted), 0, needed << _TRAIT_BITS | LOOKS_BEHIND)

    def with_previous(self, term: Term, trackers: Mapping[int, Term]) -> Term:
        return self._make(WithPrevious, (term, tuple(trackers.items())), 0, term.traits)

    def with_min_length(self, state: State, due: int, weight: int) -> Term:
        return self._make(WithMinLength, (state, due), weight, 0)

    def fewest_bytes(self, members: Characters) -> int:
        """The length of the shortest encoding of any member."""
        if 0x22 < members[0] < 0x5C or 0x5C < members[0] < 0x80:
            return 1
        inside = [code for code in _CHEAPEST_CANDIDATES if characters.contains(members, code)]
        return min(len(encode(chr(code), self._encoding)) for code in (*inside, *members[:260:2]))

    def _make(
        self, kind: type[AnyTerm], parts: tuple[Any, ...], weight: int, traits: int
    ) -> AnyTerm:
        key = kind, parts
        term = self._known.get(key)
        if term is None:
            term = kind()
            term.parts, term.traits = parts, traits
            term.weight, term.accepting = weight, weight == 0
            term.outline, term.max_length, term.max_bytes = _summarise(term)
            with self._lock:
                term = self._known.setdefault(key, term)
        return term


def needs_tracker(term: Term, number: int) -> bool:
    return bool(term.traits >> _TRAIT_BITS + number & 1)


def _leaves_no_gap(inner: Term, least: int, most: int | None) -> bool:
    """Whether `inner{least,most}` is one repeat. `(a{2,3})?` is not, since it skips a single a."""
    _, its_least, its_most = inner.parts
    if least == most or its_least <= 1:
        return True
    return least > 0 and (its_most is None or (least + 1) * its_least <= least * its_most + 1)


def _summarise(term: Term) -> tuple[int, float, int]:
    """The term's `outline`, `max_length` and `max_bytes`."""
    if isinstance(term, Concat):
        head, tail = term.parts
        max_bytes = max(head.max_bytes + tail.weight % CHARACTER, tail.max_bytes)
        return hash((head.outline, tail.outline)), head.max_length + tail.max_length, max_bytes
    if isinstance(term, Repeat):
        body, least, most = term.parts
        max_length = math.inf if most is None or most > LONGEST_TEXT else most * body.max_length
        max_bytes = body.max_bytes + max(least - 1, 0) * (body.weight % CHARACTER)
        return hash((id(body),)), max_length, max_bytes
    if isinstance(term, Union) and (options := term.parts[0]):
        max_length = max([option.max_length for option in options])
        return id(term), max_length, max([option.max_bytes for option in options])
    return id(term), float(isinstance(term, CharSet)), term.weight % CHARACTER
