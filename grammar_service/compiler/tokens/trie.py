"""A vocabulary, arranged for walking."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from replique.grammar_service.compiler.tokens.walks import split_greedily
from replique.vocabulary import Vocabulary

Integers = NDArray[np.int32]

Nodes = bytes
"""Trie nodes as packed int32, so that a set of them is hashed and compared by value.

A *frontier* is such a set: the places inside tokens from which matching has yet to go on.
"""

ROOT: Nodes = bytes(4)

# Bytes that UTF-8 never uses spell the tokens that have no text, so grammars need no special cases.
END = b"\xfd"
_CONTROL = b"\xfe"
_NEVER_IN_TEXT = range(0xF5, 0x100)

_SPARE_QUEUES = 2


def unpack(nodes: Nodes) -> Integers:
    return np.frombuffer(nodes, np.int32)


def control_spelling(token: int) -> bytes:
    return _CONTROL + token.to_bytes(4, "big")


class Trie:
    def __init__(self, vocabulary: Vocabulary) -> None:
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
        self._queues: list[Integers] = []

    def split(self, text: bytes) -> Integers:
        """Tokens for `text`, each the longest that fits."""
        return split_greedily(self.first, self.labels, self.tokens, np.frombuffer(text, np.uint8))

    def tokens_at(self, nodes: Nodes) -> Iterator[int]:
        for token in self.tokens[unpack(nodes)].tolist():
            while token >= 0:
                yield token
                token = int(self.twins[token])

    def descendants(self, frontier: Nodes) -> Nodes:
        found: list[int] = unpack(frontier).tolist()
        origins = len(found)
        for node in found:
            found.extend(range(self.first[node], self.first[node + 1]))
        return np.array(found[origins:], np.int32).tobytes()

    @contextmanager
    def queue(self) -> Iterator[Integers]:
        """Room for one walk. It is reused, since fresh pages would cost as much as the walk."""
        try:
            queue = self._queues.pop()
        except IndexError:
            queue = np.empty((len(self.labels) + 512, 4), np.int32)
        yield queue
        if len(self._queues) < _SPARE_QUEUES:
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
