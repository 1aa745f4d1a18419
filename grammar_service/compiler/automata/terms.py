"""Regular expressions as hash-consed terms. A DFA state is the term that is left to match.

A counted repeat stays one term whatever its count: matching one more leaves a term with one less.
"""

import threading
from collections.abc import Iterable
from itertools import permutations
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from replique.grammar_service.compiler.automata import characters
from replique.grammar_service.compiler.automata.automaton import CHARACTER, State
from replique.grammar_service.compiler.automata.characters import Characters
from replique.grammar_service.compiler.tokens.encoding import encode

Conditions = frozenset[tuple["Term", bool]]
"""Terms that all the remaining text must match (True) or must not (False)."""

# Traits: what a term contains at any depth. COUNTS_FAR is a count beyond one token's length.
LOOKS_AHEAD, LOOKS_BEHIND, COUNTS, COUNTS_FAR = 1, 2, 4, 8
ASSERTS = LOOKS_AHEAD | LOOKS_BEHIND

# The first character of each range whose members are encoded in the same number of bytes.
_CHEAPEST_CANDIDATES = (0x20, 0x23, 0x5D, 0x80, 0x800, 0x10000, 0x08, 0x0C, 0x00)
_MAX_COMPARED = 12


class Term(State):
    """If it has assertions, `accepting` and `weight` mean nothing until the automaton sets them."""

    __slots__ = ("parts", "traits")
    parts: tuple[Any, ...]
    traits: int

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
    """(a set's bit, whether the previous character must be in it or must not)."""

    __slots__ = ()


class WithPrevious(Term):
    """A state whose term has lookbehinds: (term, the previous character's signature)."""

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
        self._alphabet = alphabet
        self._encoding = encoding
        self._char_sets: dict[Characters, Term] = {}
        self._known: WeakValueDictionary[object, Any] = WeakValueDictionary()
        self._lock = threading.Lock()
        self.nothing: Term = self._make(Union, (frozenset(),), CHARACTER, 0)
        self.empty: Term = self._make(Lookahead, (frozenset(),), 0, 0)
        self.any_character = self.char_set(characters.EVERYTHING)
        self.any_text = self.repeat(self.any_character, 0, None)
        self.text_start = self.lookbehind(characters.EVERYTHING, False)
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
        if 1 < len(members) <= _MAX_COMPARED:
            # Drop subsumed options, or `(\w+ ?){1,50}` would keep one for every possible count.
            counted = [each for each in members if each.traits & (COUNTS | ASSERTS) == COUNTS]
            members.difference_update(b for a, b in permutations(counted, 2) if _subsumes(a, b))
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
        traits = body.traits | (COUNTS_FAR if max(least, most or 0) > self.reach else 0)
        traits |= COUNTS if (most or 0) > 1 else 0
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

    def lookbehind(self, members: Characters, wanted: bool) -> Term:
        char_set = self.char_set(members)
        bit = 0 if char_set is self.nothing else char_set.parts[0]
        return self._make(Lookbehind, (bit, wanted), 0, LOOKS_BEHIND)

    def with_previous(self, term: Term, previous: int) -> Term:
        if not term.traits & LOOKS_BEHIND:
            return term
        return self._make(WithPrevious, (term, previous), 0, term.traits)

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
            with self._lock:
                term = self._known.setdefault(key, term)
        return term


def _subsumes(wide: Term, narrow: Term) -> bool:
    """Whether they differ only in counts, and `wide` allows all that `narrow` does."""
    while wide is not narrow:
        if type(wide) is not type(narrow) or not wide.traits & COUNTS:
            return False
        if not isinstance(wide, Concat):
            if not isinstance(wide, Repeat):
                return False
            (body, least, most), (other, its_least, its_most) = wide.parts, narrow.parts
            fits = most is None or (its_most is not None and its_most <= most)
            return body is other and least <= its_least and fits
        if not _subsumes(wide.parts[0], narrow.parts[0]):
            return False
        wide, narrow = wide.parts[1], narrow.parts[1]
    return True
