"""Regular expressions as shared terms. An automaton's state is the term that is left to match.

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
from replique.grammar_service.compiler.tokens.spelling import spell

Conditions = frozenset[tuple["Term", bool]]
"""Terms that all the remaining text must match (True) or must not (False)."""

# What a term holds at any depth, as bits.
LOOKS_AHEAD, LOOKS_BEHIND, COUNTS, COUNTS_FAR = 1, 2, 4, 8
ASSERTS = LOOKS_AHEAD | LOOKS_BEHIND

# The least character of each run that is spelled at one length.
_CHEAPEST_CANDIDATES = (0x20, 0x23, 0x5D, 0x80, 0x800, 0x10000, 0x08, 0x0C, 0x00)
_MOST_COMPARED = 12


class Term(State):
    """Where it ASSERTS, `accepting` and `weight` mean nothing until the automaton sets them."""

    __slots__ = ("parts", "traits")
    parts: tuple[Any, ...]
    traits: int

    def describe(self) -> object:
        return self.parts


class Leaf(Term):
    """One character: (its set's bit in the partition's signatures,)."""

    __slots__ = ()


class Chain(Term):
    """(head, tail)."""

    __slots__ = ()


class Union(Term):
    """(frozenset of options,)."""

    __slots__ = ()


class Repeat(Term):
    """(body, least, most or None)."""

    __slots__ = ()


class Ahead(Term):
    """No text: (Conditions,). With none it is the empty string."""

    __slots__ = ()


class Behind(Term):
    """No text: (a set's bit, whether the previous character must be in it or must not)."""

    __slots__ = ()


class After(Term):
    """A whole state that looks behind: (term, the previous character's signature)."""

    __slots__ = ()


class Owing(Term):
    """A whole state that needs more characters: (state, at least how many)."""

    __slots__ = ()


AnyTerm = TypeVar("AnyTerm", bound=Term)


class Terms:
    """Builds one automaton's terms, simplified, so that equal terms are the same object."""

    def __init__(self, alphabet: Characters, spelling: int, reach: int) -> None:
        self.reach = reach
        self.sets: dict[Characters, int] = {}
        self._alphabet = alphabet
        self._spelling = spelling
        self._leaves: dict[Characters, Term] = {}
        self._known: WeakValueDictionary[object, Any] = WeakValueDictionary()
        self._lock = threading.Lock()
        self.nothing: Term = self._make(Union, (frozenset(),), CHARACTER, 0)
        self.empty: Term = self._make(Ahead, (frozenset(),), 0, 0)
        self.any_character = self.leaf(characters.EVERYTHING)
        self.any_text = self.repeat(self.any_character, 0, None)
        self.text_start = self.behind(characters.EVERYTHING, False)
        self.text_end = self.ahead([(self.empty, True)])
        self.dollar: Term | None = None
        """Python's `$`, if a pattern has it. It also matches before a last newline."""

    def leaf(self, wanted: Characters) -> Term:
        """One of the `wanted` characters that the vocabulary can spell."""
        if wanted not in self._leaves:
            members = characters.intersection(wanted, self._alphabet)
            leaf = self.nothing
            if members:
                bit = self.sets.setdefault(members, 1 << len(self.sets))
                leaf = self._make(Leaf, (bit,), CHARACTER + self.fewest_bytes(members), 0)
            self._leaves[wanted] = leaf
        return self._leaves[wanted]

    def literal(self, text: str) -> Term:
        return self.sequence([self.leaf(characters.span(code, code)) for code in map(ord, text)])

    def chain(self, head: Term, tail: Term) -> Term:
        if head is self.empty or tail is self.nothing:
            return tail
        if tail is self.empty or head is self.nothing:
            return head
        if tail is self.any_text:
            if head.accepting and not head.traits & ASSERTS:
                return tail
            if isinstance(head, Ahead) and len(head.parts[0]) == 1:
                ((term, wanted),) = head.parts[0]
                if wanted:
                    return term
        return self._make(Chain, (head, tail), head.weight + tail.weight, head.traits | tail.traits)

    def sequence(self, parts: list[Term]) -> Term:
        tail = self.empty
        for part in reversed(parts):
            tail = self.chain(part, tail)
        return tail

    def union(self, options: Iterable[Term]) -> Term:
        members: set[Term] = set()
        for option in options:
            members.update(option.parts[0] if isinstance(option, Union) else (option,))
        if self.any_text in members:
            return self.any_text
        if 1 < len(members) <= _MOST_COMPARED:
            # Or `(\w+ ?){1,50}` would keep an option for every count that the text might have.
            counted = [each for each in members if each.traits & (COUNTS | ASSERTS) == COUNTS]
            members.difference_update(b for a, b in permutations(counted, 2) if _covers(a, b))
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

    def ahead(self, conditions: Iterable[tuple[Term, bool]]) -> Term:
        undecided = set()
        traits = 0
        for term, wanted in conditions:
            if term is (self.nothing if wanted else self.any_text):
                return self.nothing
            if term is not (self.any_text if wanted else self.nothing):
                undecided.add((term, wanted))
                traits |= term.traits | LOOKS_AHEAD
        return self._make(Ahead, (frozenset(undecided),), 0, traits)

    def behind(self, members: Characters, wanted: bool) -> Term:
        leaf = self.leaf(members)
        bit = 0 if leaf is self.nothing else leaf.parts[0]
        return self._make(Behind, (bit, wanted), 0, LOOKS_BEHIND)

    def after(self, term: Term, previous: int) -> Term:
        if not term.traits & LOOKS_BEHIND:
            return term
        return self._make(After, (term, previous), 0, term.traits)

    def owing(self, state: State, due: int, weight: int) -> Term:
        return self._make(Owing, (state, due), weight, 0)

    def fewest_bytes(self, members: Characters) -> int:
        """The length of the shortest spelling of any member."""
        if 0x22 < members[0] < 0x5C or 0x5C < members[0] < 0x80:
            return 1
        inside = [code for code in _CHEAPEST_CANDIDATES if characters.contains(members, code)]
        return min(len(spell(chr(code), self._spelling)) for code in (*inside, *members[:260:2]))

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


def _covers(wide: Term, narrow: Term) -> bool:
    """Whether they differ only in counts, and `wide` allows all that `narrow` does."""
    while wide is not narrow:
        if type(wide) is not type(narrow) or not wide.traits & COUNTS:
            return False
        if not isinstance(wide, Chain):
            if not isinstance(wide, Repeat):
                return False
            (body, least, most), (other, its_least, its_most) = wide.parts, narrow.parts
            fits = most is None or (its_most is not None and its_most <= most)
            return body is other and least <= its_least and fits
        if not _covers(wide.parts[0], narrow.parts[0]):
            return False
        wide, narrow = wide.parts[1], narrow.parts[1]
    return True
