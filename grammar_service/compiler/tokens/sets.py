"""Sets of tokens: the pieces that walks find, and the masks made of them."""

from collections.abc import Iterable

import numpy as np

from replique.grammar_service.compiler.cache import Cache, Memo
from replique.grammar_service.compiler.tokens.trie import Integers, Nodes, Trie
from replique.grammar_service.compiler.tokens.walks import NODE, flip_bits, spread
from replique.grammar_service.protocol.packing import Mask


class Bitset:
    """Token t is bit t % 32 of word t // 32. It is compared by identity."""

    __slots__ = ("words",)

    def __init__(self, words: Integers) -> None:
        words.flags.writeable = False
        self.words = words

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


def holds(words: Integers, token: int) -> bool:
    return bool(words.item(token >> 5) >> (token & 31) & 1)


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
    """Makes masks of pieces. Few unions of large pieces ever occur, so those are remembered."""

    def __init__(self, trie: Trie, cache: Cache) -> None:
        self.trie = trie
        self._unions = Memo(cache, cache.budget // 8)
        self._packed = Memo(cache, cache.budget // 8)

    def packed(self, parts: Parts) -> tuple[Mask, bool]:
        """With whether it allows the end tokens, which come all or none. Most masks recur."""
        if (known := self._packed.get(parts)) is None:
            words, (large, loose) = self.of(parts), parts
            mask = Mask.of(words)
            known = mask, holds(words, self.trie.ends[0])
            self._packed.put(parts, known, len(mask.packed) + len(loose) + 8 * len(large), large)
        return known

    def of(self, parts: Parts) -> Integers:
        trie, (large, loose) = self.trie, parts
        if (words := self._unions.get(large)) is None:
            words = Bitset(unite(trie, large)).words
            self._unions.put(large, words, words.nbytes + 8 * len(large), large)
        if loose:
            words = words.copy()
            flip_bits(words, trie.tokens, trie.twins, loose, True)
            words.setflags(write=False)
        return words
