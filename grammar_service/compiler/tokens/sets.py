"""Sets of tokens: the pieces that walks find, and the masks made of them."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import xxhash

from replique.grammar_service.compiler.tokens.trie import Integers, Nodes, Trie
from replique.grammar_service.compiler.tokens.walks import set_bits, spread_least


class Mask:
    """A bitset of tokens: token t is bit t % 32 of word t // 32."""

    def __init__(self, words: Integers) -> None:
        words.flags.writeable = False
        self.words = words

    @cached_property
    def id(self) -> int:
        return xxhash.xxh3_128_intdigest(self.words.data)


Piece = Nodes | Mask
"""A few tokens, by their nodes, or many."""


def size_of(piece: Piece) -> int:
    return len(piece) if isinstance(piece, bytes) else piece.words.nbytes


def piece_of(trie: Trie, nodes: Integers) -> Piece:
    if len(nodes) <= trie.words:
        return nodes.tobytes()
    return Mask(unite(trie, [nodes.tobytes()]))


def unite(trie: Trie, pieces: Iterable[Piece]) -> Integers:
    words = np.zeros(trie.words, np.int32)
    sparse = []
    for piece in pieces:
        if isinstance(piece, bytes):
            sparse.append(piece)
        else:
            words |= piece.words
    set_bits(words, trie.tokens, trie.twins, np.frombuffer(b"".join(sparse), np.int32))
    return words


class Graded:
    """Tokens with a number each, so that one walk serves every bound on that number."""

    def __init__(self, trie: Trie, nodes: Integers, grades: Integers) -> None:
        self.highest = int(grades.max(initial=0))
        self._nodes: Integers | None = nodes.copy()
        self._grades = grades.copy()
        if len(nodes) > trie.words:
            grade_type = np.uint8 if self.highest < 255 else np.int32
            by_token = np.full(trie.words * 32, self.highest + 1, grade_type)
            spread_least(by_token, trie.tokens, trie.twins, self._nodes, self._grades)
            self._nodes, self._grades = None, by_token
        self.size = self._grades.nbytes * (1 if self._nodes is None else 2)

    def up_to(self, bound: int) -> Piece:
        if bound < 0:
            return b""
        chosen = self._grades <= min(bound, self.highest)
        if self._nodes is None:
            return Mask(np.packbits(chosen, bitorder="little").view(np.int32))
        return self._nodes[chosen].tobytes()
