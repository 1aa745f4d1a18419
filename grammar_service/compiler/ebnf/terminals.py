"""The two kinds of terminal: a list of words, and a regular expression. Neither can be empty."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from replique.grammar_service.compiler.automata import characters
from replique.grammar_service.compiler.automata.characters import Characters
from replique.grammar_service.compiler.digests import HasDigest
from replique.grammar_service.compiler.frames.lexeme import Lexeme
from replique.grammar_service.compiler.frames.literals import common_prefix, with_prefix
from replique.grammar_service.compiler.tokens.encoding import encode
from replique.grammar_service.compiler.tokens.sets import TokenSet
from replique.grammar_service.compiler.tokens.trie import Nodes, Trie, pack, unpack
from replique.grammar_service.compiler.work import Meter, checkpoint

_NON_ASCII_BYTES = (1 << 0xF5) - (1 << 0xC2)
_WALK_STEPS = 30


class Terminal(HasDigest, ABC):
    """A terminal that has been read in full stays at its last position until more text comes."""

    start: Any
    min_length: int
    first_bytes: int
    """Includes every byte that it can begin with, as bits."""
    number: int
    symbol: int | None
    """None if it is ignored text."""
    guard: int
    """What may not come right after it. See `Lexer`."""

    def digest_key(self) -> object:
        return self.number

    @abstractmethod
    def feed(self, position: Any, text: bytes) -> tuple[list[int], Any]:
        """The offsets within `text` at which it can end, and any position after all of it."""

    @abstractmethod
    def walk(self, position: Any, frontier: Nodes, meter: Meter) -> tuple[TokenSet, Nodes]:
        """The tokens that end inside it, and the nodes at which it can end."""

    @abstractmethod
    def distance(self, position: Any) -> int: ...

    @abstractmethod
    def max_distance(self, position: Any, frontier: Nodes, meter: Meter) -> int:
        """An upper bound on the distance after any token that ends inside it."""

    @abstractmethod
    def tokens_within(self, position: Any, frontier: Nodes, budget: int) -> TokenSet: ...

    @abstractmethod
    def forced(self, position: Any) -> bytes | None:
        """The bytes that must come next: empty if it must end, and None if there is a choice."""


class Words(Terminal):
    """A position is the bytes read so far. To ignore case, they and the words are lowered."""

    start = b""

    def __init__(self, trie: Trie, words: Iterable[bytes], ignores_case: bool = False) -> None:
        self._trie = trie
        self._words = sorted({word.lower() if ignores_case else word for word in words})
        self._ignores_case = ignores_case
        self.min_length = self.distance(b"")
        firsts = {label for word in self._words for label in self._labels(word[:1])}
        self.first_bytes = sum(1 << label for label in firsts)

    def feed(self, prefix: bytes, text: bytes) -> tuple[list[int], bytes | None]:
        whole, words = prefix + (text.lower() if self._ignores_case else text), self._words
        ends: list[int] = []
        index = 0
        for length in range(len(prefix), len(whole) + 1):
            index = bisect_left(words, begun := whole[:length], index)
            if index == len(words) or not words[index].startswith(begun):
                return ends, None
            if len(words[index]) == length < len(whole):
                ends.append(length - len(prefix))
        return ends, whole

    def walk(self, prefix: bytes, frontier: Nodes, meter: Meter) -> tuple[TokenSet, Nodes]:
        passed: list[int] = []
        ends: list[int] = []
        for words, length, nodes in self._follow(prefix, frontier, meter):
            passed += nodes if length > len(prefix) else ()
            ends += nodes if len(words[0]) == length else ()
        return pack(passed), pack(sorted({node for node in ends if not self._trie.is_leaf(node)}))

    def distance(self, prefix: bytes) -> int:
        return min(map(len, with_prefix(self._words, prefix))) - len(prefix)

    def max_distance(self, prefix: bytes, frontier: Nodes, meter: Meter) -> int:
        self.walk(prefix, frontier, meter)  # Pays for `tokens_within`.
        return max(map(len, with_prefix(self._words, prefix))) - len(prefix)

    def tokens_within(self, prefix: bytes, frontier: Nodes, budget: int) -> TokenSet:
        passed: list[int] = []
        for words, length, nodes in self._follow(prefix, frontier, None):
            if length > len(prefix) and min(map(len, words)) - length <= budget:
                passed += nodes
        return pack(passed)

    def forced(self, prefix: bytes) -> bytes | None:
        words = with_prefix(self._words, prefix)
        if words[-1] == prefix:
            return b""
        shared = common_prefix(words[0], words[-1])[len(prefix) :]
        return None if self._ignores_case else shared or None

    def _labels(self, byte: bytes) -> bytes:
        return byte + byte.upper() if self._ignores_case and byte.islower() else byte

    def _follow(
        self, prefix: bytes, frontier: Nodes, meter: Meter | None
    ) -> Iterator[tuple[Sequence[bytes], int, Sequence[int]]]:
        """Each prefix that is in the trie, as its words and its length, with its nodes."""
        child = self._trie.child
        pending = [(with_prefix(self._words, prefix), len(prefix), unpack(frontier))]
        for words, length, nodes in pending:
            yield words, length, nodes
            for byte, group in groupby(words, itemgetter(slice(length, length + 1))):
                longer, labels = list(group), self._labels(byte)
                steps = 1 + len(longer) // 32 + len(nodes) * len(labels) // 5
                meter.spend(steps) if meter else checkpoint()
                children = [child(node, label) for label in labels for node in nodes]
                if children := [node for node in children if node >= 0]:
                    pending.append((longer, length + 1, children))


class Regular(Terminal):
    """A lexeme, which any grammar with the same expression shares."""

    def __init__(self, lexeme: Lexeme, meter: Meter) -> None:
        self._lexeme, self.start = lexeme, lexeme.begin()
        self.min_length = self.distance(self.start)
        self.first_characters = _first_characters(lexeme, meter)
        encoding = lexeme.automaton.encoding
        codes = [code for code in range(0x80) if characters.contains(self.first_characters, code)]
        self.first_bytes = sum({1 << encode(chr(code), encoding)[0] for code in codes})
        if self.first_characters and self.first_characters[-1] > 0x80:
            self.first_bytes |= _NON_ASCII_BYTES

    def feed(self, position: Any, text: bytes) -> tuple[list[int], Any]:
        ends, after = [], None
        for frames, rest in self._lexeme.feed(position, text):
            if frames:
                after = frames[0][1]
            else:
                ends.append(len(text) - len(rest))
        return ends, after

    def walk(self, position: Any, frontier: Nodes, meter: Meter) -> tuple[TokenSet, Nodes]:
        lexeme = self._lexeme
        self._charge(position, frontier, False, meter)
        return lexeme.split(lexeme.simplify(position), frontier)

    def distance(self, position: Any) -> int:
        return self._lexeme.distance(position)

    def max_distance(self, position: Any, frontier: Nodes, meter: Meter) -> int:
        self._charge(position, frontier, True, meter)
        return self._lexeme.max_distance(position, frontier)

    def tokens_within(self, position: Any, frontier: Nodes, budget: int) -> TokenSet:
        return self._lexeme.body_within(position, frontier, budget)

    def forced(self, position: Any) -> bytes | None:
        ways = self._lexeme.forced_prefixes(position)
        return ways[0][1] if ways else None

    def _charge(self, position: Any, frontier: Nodes, is_steered: bool, meter: Meter) -> None:
        """A walk that also collects where it can end costs more than its nodes alone."""
        steps = sum(self._lexeme.walk_at(position, frontier, is_steered).values())
        meter.spend(_WALK_STEPS + steps * 3 // 2)


def _first_characters(lexeme: Lexeme, meter: Meter) -> Characters:
    automaton = lexeme.automaton
    assert automaton.start is not None
    row, partition = automaton.row(automaton.start), automaton.partition
    meter.spend(20 + row.work + len(partition.starts) // 8)
    intervals = zip(partition.starts, partition.starts[1:], partition.classes, strict=False)
    return characters.union((start, stop) for start, stop, kind in intervals if row.targets[kind])
