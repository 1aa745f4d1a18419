"""A vocabulary, arranged for walking."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from replique.core.vocabulary import Vocabulary
from replique.grammar_service.compiler.cache import Memo
from replique.grammar_service.compiler.tokens.groups import as_words, find_groups, mark_tokens_of

Integers = NDArray[np.int32]

Nodes = bytes
"""Trie nodes as packed int32, so that a set of them is hashed and compared by value.

A *frontier* is such a set: the places inside tokens from which matching has yet to go on.
"""

ROOT: Nodes = bytes(4)

# Bytes that UTF-8 never uses spell the tokens that have no text, so grammars need no special cases.
END = b"\xfd"
_CONTROL = b"\xfe"
PAST_TEXT = b"\xff"
"""Sorts after any text."""
_NEVER_IN_TEXT = range(0xF5, 0x100)

_FEW_NODES = 6
_SPARE_QUEUES = 2


def pack(nodes: Iterable[int]) -> Nodes:
    return array("i", nodes).tobytes()


def unpack(nodes: Nodes) -> Sequence[int]:
    return memoryview(nodes).cast("i")


def control_spelling(token: int) -> bytes:
    return _CONTROL + token.to_bytes(4, "big")


class Trie:
    def __init__(self, vocabulary: Vocabulary, memo: Memo) -> None:
        self._memo = memo
        self.spellings = [
            text or control_spelling(token) for token, text in enumerate(vocabulary.tokens)
        ]
        never = bytes(_NEVER_IN_TEXT)
        for token, text in enumerate(vocabulary.tokens):
            if len(text.translate(None, never)) < len(text):
                self.spellings[token] = never[:1]
        for token in vocabulary.eos_token_ids:
            self.spellings[token] = END

        self.words = (len(vocabulary) + 31) // 32
        """The length of a mask."""
        self.reach = max(map(len, self.spellings)) + 1
        """More than any one token can add to a count."""
        self.single_bytes = frozenset(text[0] for text in self.spellings if len(text) == 1)

        self.first, self.labels, homes = _arrange(self.spellings)
        self.tokens = np.full(len(self.labels), -1, np.int32)
        self.twins = np.full(len(homes), -1, np.int32)
        """The next token with the same bytes, as `A` and `<0x41>` have, or -1."""
        order = np.argsort(homes, kind="stable")[::-1]
        repeated = homes[order[1:]] == homes[order[:-1]]
        self.twins[order[:-1][repeated]] = order[1:][repeated]
        heads = order[np.concatenate([[True], ~repeated])]
        self.tokens[homes[heads]] = heads
        self._groups = np.full((2, self.words * 32), np.iinfo(np.uint64).max, np.uint64)
        groups = find_groups(self.first, self.labels, self.tokens, self.twins, self._groups)
        self.arrays = self.first, self.labels, self.tokens, self.twins, groups
        self._queues: list[Integers] = []
        # Python indexes these several times faster than it does arrays.
        self._first, self._tokens = self.first.data, self.tokens.data
        self._labels = self.labels.tobytes()
        self.ends = vocabulary.eos_token_ids
        self.end_nodes = pack([self.child(0, END[0])] if self.ends else [])

    def made_of(self, groups: int) -> Integers:
        """The mask of the tokens that hold only these groups of characters."""
        marks = np.empty(self.words * 32, np.bool_)
        mark_tokens_of(self._groups, as_words(groups), marks)
        return np.packbits(marks, bitorder="little").view(np.int32)

    def child(self, node: int, byte: int) -> int:
        """Or -1."""
        return self._labels.find(byte, self._first[node], self._first[node + 1])

    def is_leaf(self, node: int) -> bool:
        return self._first[node] == self._first[node + 1]

    def leads_to(self, node: int, marks: bytes) -> bool:
        """Whether some token goes on from `node` through these bytes, with any others between."""
        pending = [(node, marks)]
        for node, marks in pending:
            if not marks:
                return True
            for child in range(self._first[node], self._first[node + 1]):
                pending.append((child, marks[self._labels[child] == marks[0] :]))
        return False

    def leading_beyond(self, frontier: Nodes, labels: bytes) -> Nodes:
        """The nodes that have a child with some other label than these."""
        first, every = self._first, self._labels
        nodes = unpack(frontier)
        return pack(node for node in nodes if every[first[node] : first[node + 1]].strip(labels))

    def text_between(self, frontier: Nodes, node: int) -> bytes:
        """The bytes that lead to `node` from the nearest node of `frontier` above it."""
        origins, text = unpack(frontier), bytearray()
        while not text or node not in origins:
            text.append(self._labels[node])
            node = bisect_right(self._first, node) - 1
        return bytes(text[::-1])

    def split(self, text: bytes) -> list[int]:
        """Tokens for `text`, each the longest that fits. Every byte must have a token."""
        tokens, start = [], 0
        while start < len(text):
            node = 0
            for position in range(start, len(text)):
                if (node := self.child(node, text[position])) < 0:
                    break
                if self._tokens[node] >= 0:
                    token, start = self._tokens[node], position + 1
            tokens.append(token)
        return tokens

    def follow(
        self, words: Sequence[bytes], skip: int, frontier: Nodes
    ) -> tuple[list[tuple[int, bytes]], list[tuple[int, bytes]]]:
        """Follow sorted words, which share their first `skip` bytes, from each node of `frontier`.

        Returns the tokens passed and the nodes at which a word ends, each with the text so far.
        """
        first, find, tokens = self._first, self._labels.find, self._tokens
        passed: list[tuple[int, bytes]] = []
        ends: list[tuple[int, bytes]] = []
        if not words:
            return passed, ends
        origins = unpack(frontier)
        if len(origins) > _FEW_NODES and len(words[0]) > skip:
            origins = self._with_children(frontier, {word[skip] for word in words})
        pending = [(node, 0, len(words), skip) for node in origins]
        for node, low, high, depth in pending:
            if high - low == 1:  # One word is left, so there is nothing more to divide.
                word = words[low]
                for length, byte in enumerate(word[depth:], depth + 1):
                    if (node := find(byte, first[node], first[node + 1])) < 0:
                        break
                    if tokens[node] >= 0:
                        passed.append((node, word[:length]))
                else:
                    ends.append((node, word))
                continue
            if len(words[low]) == depth:
                ends.append((node, words[low]))
                low += 1
            start, stop = first[node], first[node + 1]
            while low < high and start < stop:
                word, after = words[low], low + 1
                if words[high - 1][depth] == (byte := word[depth]):
                    after = high
                elif words[after][depth] == byte:
                    after = bisect_left(words, word[: depth + 1] + PAST_TEXT, after, high)
                if (child := find(byte, start, stop)) >= 0:
                    pending.append((child, low, after, depth + 1))
                    if tokens[child] >= 0:
                        passed.append((child, word[: depth + 1]))
                low = after
        return passed, ends

    def _with_children(self, frontier: Nodes, labels: set[int]) -> Sequence[int]:
        """The nodes that have a child with one of these labels. Large frontiers are much reused."""
        if (parents := self._memo.get(frontier)) is None:
            found = defaultdict(list)
            for node in unpack(frontier):
                for label in self._labels[self._first[node] : self._first[node + 1]]:
                    found[label].append(node)
            parents = {label: pack(nodes) for label, nodes in found.items()}
            self._memo.put(
                frontier, parents, sum(80 + len(each) for each in parents.values()), [frontier]
            )
        chosen = [parents[label] for label in labels if label in parents]
        return unpack(chosen[0]) if len(chosen) == 1 else sorted(set(unpack(b"".join(chosen))))

    def take_queue(self) -> Integers:
        """Room for one walk. It is reused, since fresh pages would cost as much as the walk."""
        try:
            return self._queues.pop()
        except IndexError:
            return np.empty((len(self.labels) + 512, 4), np.int32)

    def give_back(self, queue: Integers) -> None:
        if len(self._queues) < _SPARE_QUEUES and len(queue) == len(self.labels) + 512:
            self._queues.append(queue)


def _arrange(spellings: list[bytes]) -> tuple[Integers, NDArray[np.uint8], NDArray[np.int64]]:
    """Build the trie a level at a time. Returns `first`, `labels` and each token's node."""
    text = np.frombuffer(b"".join(spellings), np.uint8)
    lengths = np.fromiter(map(len, spellings), np.int64, len(spellings))
    offsets = np.cumsum(lengths) - lengths
    homes = np.zeros(len(spellings), np.int64)
    levels = [np.array([-1 << 8])]  # Each node as parent << 8 | label.
    size = 1
    unfinished = np.arange(len(spellings))
    for depth in range(lengths.max()):
        unfinished = unfinished[lengths[unfinished] > depth]
        edges = homes[unfinished] << 8 | text[offsets[unfinished] + depth]
        level, places = np.unique(edges, return_inverse=True)
        homes[unfinished] = size + places
        levels.append(level)
        size += len(level)
    nodes = np.concatenate(levels)
    first = np.searchsorted(nodes >> 8, np.arange(size + 1))
    return first.astype(np.int32), nodes.astype(np.uint8), homes
