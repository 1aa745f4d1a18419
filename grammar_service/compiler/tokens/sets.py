"""Sets of tokens: the pieces that walks find, and the masks made of them."""

from collections.abc import Iterable

import numpy as np
from xxhash import xxh3_128_intdigest

from replique.grammar_service.compiler.cache import Cache, Memo
from replique.grammar_service.compiler.tokens.trie import Integers, Nodes, Trie
from replique.grammar_service.compiler.tokens.walks import NODE, flip_bits, spread


class Bitset:
    """Token t is bit t % 32 of word t // 32. It is compared by identity."""

    __slots__ = ("_digest", "words")

    def __init__(self, words: Integers) -> None:
        words.setflags(write=False)
        self.words = words
        self._digest = 0

    def digest(self) -> int:
        self._digest = self._digest or xxh3_128_intdigest(self.words.data)
        return self._digest

    def __len__(self) -> int:
        """In bytes, as for the other kind of piece."""
        return self.words.nbytes


Piece = Nodes | Bitset
"""A few tokens, by their nodes, or many. A node at which no token ends stands for nothing."""

Parts = tuple[tuple[Piece, ...], Nodes]
"""A mask, as large pieces and loose nodes."""


def piece_of(trie: Trie, nodes: Integers, words: Integers | None) -> Piece:
    """The tokens at `nodes`, added to any `words`."""
    packed = nodes.tobytes()
    if words is None:
        return packed if len(nodes) <= trie.words else Bitset(unite(trie, [packed]))
    flip_bits(words, trie.tokens, trie.twins, packed, True)
    return Bitset(words)


def unite(trie: Trie, pieces: Iterable[Piece]) -> Integers:
    words = np.zeros(trie.words, np.int32)
    for piece in pieces:
        if isinstance(piece, bytes):
            flip_bits(words, trie.tokens, trie.twins, piece, True)
        else:
            words |= piece.words
    return words


def without(trie: Trie, piece: Piece, nodes: Nodes) -> Piece:
    if not nodes:
        return piece
    words = unite(trie, [piece])
    flip_bits(words, trie.tokens, trie.twins, nodes, False)
    return Bitset(words)


class Graded:
    """A walk's tokens with their numbers, so that one walk serves every bound on those."""

    def __init__(self, trie: Trie, found: Integers, columns: Iterable[int], distinct: bool) -> None:
        """`distinct` says that no token is found twice, and so each has one number a column."""
        self._nodes = None if distinct and len(found) > trie.words else found[:, NODE].copy()
        self._grades = []
        for column in columns:
            highest = int(found[:, column].max(initial=0))
            if self._nodes is None:
                grades = np.full(trie.words * 32, highest + 1, np.uint8 if highest < 255 else "i")
                spread(grades, trie.tokens, trie.twins, found, column)
            else:
                grades = found[:, column].copy()
            self._grades.append((grades, highest))
        self.size = sum(grades.nbytes for grades, _ in self._grades)
        self.size += 0 if self._nodes is None else self._nodes.nbytes

    def up_to(self, *bounds: int) -> Piece:
        if min(bounds) < 0:
            return b""
        chosen, *others = (
            grades <= min(bound, highest)
            for (grades, highest), bound in zip(self._grades, bounds, strict=True)
        )
        for other in others:
            chosen &= other
        if self._nodes is None:
            return Bitset(np.packbits(chosen, bitorder="little").view(np.int32))
        return self._nodes[chosen].tobytes()


class Masks:
    """Makes masks of pieces. Most recur, within a grammar and between grammars, so they are kept.

    Unions of large pieces are few and dear, and have a memo of their own to outlast the rest.
    """

    def __init__(self, trie: Trie, cache: Cache) -> None:
        self.trie = trie
        self._unions = Memo(cache, cache.budget // 8)
        self._whole = Memo(cache, cache.budget // 8)

    def of(self, parts: Parts) -> Bitset:
        if (mask := self._whole.get(parts)) is None:
            large, loose = parts
            mask = self._union(large)
            if loose:
                words = mask.words.copy()
                flip_bits(words, self.trie.tokens, self.trie.twins, loose, True)
                mask = Bitset(words)
            self._whole.put(parts, mask, len(mask) + len(loose) + 8 * len(large), large)
        return mask

    def _union(self, large: tuple[Piece, ...]) -> Bitset:
        if (mask := self._unions.get(large)) is None:
            mask = Bitset(unite(self.trie, large))
            self._unions.put(large, mask, len(mask) + 8 * len(large), large)
        return mask
