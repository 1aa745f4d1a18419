"""The token trie, stored breadth first in flat arrays."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from replique.core.vocabulary import Vocabulary
from replique.grammar_service.compiler.cache import Memo
from replique.grammar_service.compiler.tokens.groups import as_words, find_groups, mark_tokens_of

Int32Array = NDArray[np.int32]

Nodes = bytes
"""Trie nodes as packed int32, so that a set of them is hashed and compared by value.

A frontier is such a set: the points inside tokens at which one rule ended and the next must take
over. A mask starts from the frontier ROOT.
"""

ROOT: Nodes = bytes(4)

# Tokens with no text are given bytes that UTF-8 never uses, so grammars need no special cases.
EOS = b"\xfd"
_CONTROL = b"\xfe"
MAX_BYTE = b"\xff"
"""Sorts after any text."""
_NEVER_IN_TEXT = range(0xF5, 0x100)

_FEW_NODES = 6
_SPARE_QUEUES = 2


def pack(nodes: Iterable[int]) -> Nodes:
    return array("i", nodes).tobytes()


def unpack(nodes: Nodes) -> Sequence[int]:
    return memoryview(nodes).cast("i")


def control_bytes(token: int) -> bytes:
    return _CONTROL + token.to_bytes(4, "big")


class Trie:
    def __init__(self, vocabulary: Vocabulary, memo: Memo) -> None:
        self.memo = memo
        self.token_bytes = [
            text or control_bytes(token) for token, text in enumerate(vocabulary.tokens)
        ]
        never = bytes(_NEVER_IN_TEXT)
        for token, text in enumerate(vocabulary.tokens):
            if len(text.translate(None, never)) < len(text):
                self.token_bytes[token] = never[:1]
        for token in vocabulary.eos_token_ids:
            self.token_bytes[token] = EOS

        self.mask_words = (len(vocabulary) + 31) // 32
        """The number of int32 words in a mask."""
        self.lookahead = max(map(len, self.token_bytes)) + 1
        """More than the longest token's bytes, so one token cannot tell larger counts apart."""
        self.single_bytes = frozenset(text[0] for text in self.token_bytes if len(text) == 1)

        self.first_child, self.labels, token_nodes = _arrange(self.token_bytes)
        self.tokens = np.full(len(self.labels), -1, np.int32)
        self.duplicates = np.full(len(token_nodes), -1, np.int32)
        """The next token with the same bytes, as `A` and `<0x41>` have, or -1."""
        order = np.argsort(token_nodes, kind="stable")[::-1]
        repeated = token_nodes[order[1:]] == token_nodes[order[:-1]]
        self.duplicates[order[:-1][repeated]] = order[1:][repeated]
        heads = order[np.concatenate([[True], ~repeated])]
        self.tokens[token_nodes[heads]] = heads
        self._groups = np.full((2, self.mask_words * 32), np.iinfo(np.uint64).max, np.uint64)
        groups = find_groups(
            self.first_child, self.labels, self.tokens, self.duplicates, self._groups
        )
        self.arrays = self.first_child, self.labels, self.tokens, self.duplicates, groups
        self._queues: list[Int32Array] = []
        # Python indexes these several times faster than it does arrays.
        self._first_child, self._tokens = self.first_child.data, self.tokens.data
        self._labels = self.labels.tobytes()
        self.eos_ids = vocabulary.eos_token_ids
        self.eos_nodes = pack([self.child(0, EOS[0])] if self.eos_ids else [])

    def slice_mask(self, groups: int) -> Int32Array:
        """The mask of the tokens that hold only these groups of characters."""
        marks = np.empty(self.mask_words * 32, np.bool_)
        mark_tokens_of(self._groups, as_words(groups), marks)
        return np.packbits(marks, bitorder="little").view(np.int32)

    def child(self, node: int, byte: int) -> int:
        """The child with this label, or -1."""
        return self._labels.find(byte, self._first_child[node], self._first_child[node + 1])

    def is_leaf(self, node: int) -> bool:
        return self._first_child[node] == self._first_child[node + 1]

    def leads_to(self, node: int, marks: bytes) -> bool:
        """Whether some token goes on from `node` through these bytes, with any others between."""
        pending = [(node, marks)]
        for node, marks in pending:
            if not marks:
                return True
            for child in range(self._first_child[node], self._first_child[node + 1]):
                pending.append((child, marks[self._labels[child] == marks[0] :]))
        return False

    def leading_beyond(self, frontier: Nodes, labels: bytes) -> Nodes:
        """The nodes that have a child whose label is not in `labels`."""
        first_child, every = self._first_child, self._labels
        nodes = unpack(frontier)
        return pack(
            node for node in nodes if every[first_child[node] : first_child[node + 1]].strip(labels)
        )

    def text_between(self, frontier: Nodes, node: int) -> bytes:
        """The bytes that lead to `node` from the nearest node of `frontier` above it."""
        origins, text = unpack(frontier), bytearray()
        while not text or node not in origins:
            text.append(self._labels[node])
            node = bisect_right(self._first_child, node) - 1
        return bytes(text[::-1])

    def tokenize_greedy(self, text: bytes) -> list[int]:
        """Tokenize by longest match. It stops at bytes that begin no token."""
        tokens, start = [], 0
        while start < len(text):
            node, token = 0, -1
            for position in range(start, len(text)):
                if (node := self.child(node, text[position])) < 0:
                    break
                if self._tokens[node] >= 0:
                    token, start = self._tokens[node], position + 1
            if token < 0:
                break
            tokens.append(token)
        return tokens

    def follow(
        self, words: Sequence[bytes], skip: int, frontier: Nodes
    ) -> tuple[list[tuple[int, bytes]], list[tuple[int, bytes]]]:
        """Follow sorted words, which share their first `skip` bytes, from each node of `frontier`.

        Returns the tokens passed and the nodes at which a word ends, each with the text so far.
        """
        first_child, find, tokens = self._first_child, self._labels.find, self._tokens
        passed: list[tuple[int, bytes]] = []
        ends: list[tuple[int, bytes]] = []
        if not words:
            return passed, ends
        origins = unpack(frontier)
        if len(origins) > _FEW_NODES and len(words[0]) > skip:
            origins = self._with_children(frontier, {word[skip] for word in words})
        pending = [(node, 0, len(words), skip) for node in origins]
        for node, low, high, depth in pending:
            if high - low == 1:  # One word is left, so follow it without branching.
                word = words[low]
                for length, byte in enumerate(word[depth:], depth + 1):
                    if (node := find(byte, first_child[node], first_child[node + 1])) < 0:
                        break
                    if tokens[node] >= 0:
                        passed.append((node, word[:length]))
                else:
                    ends.append((node, word))
                continue
            if len(words[low]) == depth:
                ends.append((node, words[low]))
                low += 1
            start, stop = first_child[node], first_child[node + 1]
            while low < high and start < stop:
                word, after = words[low], low + 1
                if words[high - 1][depth] == (byte := word[depth]):
                    after = high
                elif words[after][depth] == byte:
                    after = bisect_left(words, word[: depth + 1] + MAX_BYTE, after, high)
                if (child := find(byte, start, stop)) >= 0:
                    pending.append((child, low, after, depth + 1))
                    if tokens[child] >= 0:
                        passed.append((child, word[: depth + 1]))
                low = after
        return passed, ends

    def _with_children(self, frontier: Nodes, labels: set[int]) -> Sequence[int]:
        """The nodes that have a child with one of these labels. Large frontiers are indexed."""
        if (parents := self.memo.get(frontier)) is None:
            found = defaultdict(list)
            for node in unpack(frontier):
                for label in self._labels[self._first_child[node] : self._first_child[node + 1]]:
                    found[label].append(node)
            parents = {label: pack(nodes) for label, nodes in found.items()}
            self.memo.put(
                frontier, parents, sum(80 + len(each) for each in parents.values()), [frontier]
            )
        chosen = [parents[label] for label in labels if label in parents]
        return unpack(chosen[0]) if len(chosen) == 1 else sorted(set(unpack(b"".join(chosen))))

    def acquire_queue(self) -> Int32Array:
        """A buffer for one walk. It is reused, since page faults would cost as much as the walk."""
        try:
            return self._queues.pop()
        except IndexError:
            return np.empty((len(self.labels) + 512, 4), np.int32)

    def release_queue(self, queue: Int32Array) -> None:
        if len(self._queues) < _SPARE_QUEUES and len(queue) == len(self.labels) + 512:
            self._queues.append(queue)


def _arrange(token_bytes: list[bytes]) -> tuple[Int32Array, NDArray[np.uint8], NDArray[np.int64]]:
    """Build the trie a level at a time. Returns `first_child`, `labels` and each token's node."""
    text = np.frombuffer(b"".join(token_bytes), np.uint8)
    lengths = np.fromiter(map(len, token_bytes), np.int64, len(token_bytes))
    offsets = np.cumsum(lengths) - lengths
    token_nodes = np.zeros(len(token_bytes), np.int64)
    levels = [np.array([-1 << 8])]  # Each node as parent << 8 | label.
    size = 1
    unfinished = np.arange(len(token_bytes))
    for depth in range(lengths.max()):
        unfinished = unfinished[lengths[unfinished] > depth]
        edges = token_nodes[unfinished] << 8 | text[offsets[unfinished] + depth]
        level, places = np.unique(edges, return_inverse=True)
        token_nodes[unfinished] = size + places
        levels.append(level)
        size += len(level)
    nodes = np.concatenate(levels)
    first_child = np.searchsorted(nodes >> 8, np.arange(size + 1))
    return first_child.astype(np.int32), nodes.astype(np.uint8), token_nodes
