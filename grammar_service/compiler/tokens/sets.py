"""Token sets, sparse or dense, and the masks that are unions of them."""

from collections.abc import Iterable

import numpy as np

from replique.grammar_service.compiler.cache import Cache, Memo
from replique.grammar_service.compiler.tokens.trie import Int32Array, Nodes, Trie
from replique.grammar_service.compiler.tokens.walks import NODE, flip_bits, spread
from replique.grammar_service.protocol.packing import Mask


class Bitset:
    """Token t is bit t % 32 of word t // 32. It is compared by identity."""

    __slots__ = ("words",)

    def __init__(self, words: Int32Array) -> None:
        words.flags.writeable = False
        self.words = words

    def __len__(self) -> int:
        """The size in bytes, as for `Nodes`."""
        return self.words.nbytes


TokenSet = Nodes | Bitset
"""A few tokens as trie nodes, or many as a bitset. A node with no token is ignored."""

MaskParts = tuple[tuple[TokenSet, ...], Nodes]
"""A mask before it is built: large shared sets, and a few inline nodes."""


def token_set_of(trie: Trie, nodes: Int32Array, words: Int32Array | None) -> TokenSet:
    """The tokens at `nodes`, added to any `words`."""
    packed = nodes.tobytes()
    if words is None:
        return packed if len(nodes) <= trie.mask_words else Bitset(union_of(trie, [packed]))
    flip_bits(words, trie.tokens, trie.duplicates, packed, True)
    return Bitset(words)


def union_of(trie: Trie, token_sets: Iterable[TokenSet]) -> Int32Array:
    words = np.zeros(trie.mask_words, np.int32)
    for token_set in token_sets:
        if isinstance(token_set, bytes):
            flip_bits(words, trie.tokens, trie.duplicates, token_set, True)
        else:
            words |= token_set.words
    return words


def has_token(words: Int32Array, token: int) -> bool:
    return bool(words.item(token >> 5) >> (token & 31) & 1)


def without(trie: Trie, token_set: TokenSet, nodes: Nodes) -> TokenSet:
    if not nodes:
        return token_set
    words = union_of(trie, [token_set])
    flip_bits(words, trie.tokens, trie.duplicates, nodes, False)
    return Bitset(words)


class ScoredTokens:
    """A walk's tokens with their lengths, so that one walk serves every bound on length."""

    def __init__(
        self, trie: Trie, found: Int32Array, columns: Iterable[int], distinct: bool
    ) -> None:
        """`distinct` says that no token was found twice, so each has one score in a column."""
        self._nodes = None if distinct and len(found) > trie.mask_words else found[:, NODE].copy()
        self._scores = []
        for column in columns:
            highest = int(found[:, column].max(initial=0))
            if self._nodes is None:
                scores = np.full(
                    trie.mask_words * 32, highest + 1, np.uint8 if highest < 255 else "i"
                )
                spread(scores, trie.tokens, trie.duplicates, found, column)
            else:
                scores = found[:, column].copy()
            self._scores.append((scores, highest))
        self.size = sum(scores.nbytes for scores, _ in self._scores)
        self.size += 0 if self._nodes is None else self._nodes.nbytes

    def up_to(self, *bounds: int) -> TokenSet:
        if min(bounds) < 0:
            return b""
        chosen, *others = (
            scores <= min(bound, highest)
            for (scores, highest), bound in zip(self._scores, bounds, strict=True)
        )
        for other in others:
            chosen &= other
        if self._nodes is None:
            return Bitset(np.packbits(chosen, bitorder="little").view(np.int32))
        return self._nodes[chosen].tobytes()


class MaskBuilder:
    """Builds masks from their parts. Few unions of large sets occur, so those are cached."""

    def __init__(self, trie: Trie, cache: Cache) -> None:
        self.trie = trie
        self._unions = Memo(cache, cache.budget // 8)
        self._packed = Memo(cache, cache.budget // 8)

    def packed(self, parts: MaskParts) -> tuple[Mask, bool]:
        """The mask in its wire format, and whether it allows the end tokens."""
        if (known := self._packed.get(parts)) is None:
            words, (shared, inline) = self.of(parts), parts
            mask = Mask.of(words)
            known = mask, has_token(words, self.trie.eos_ids[0])
            self._packed.put(parts, known, len(mask.packed) + len(inline) + 8 * len(shared), shared)
        return known

    def of(self, parts: MaskParts) -> Int32Array:
        trie, (shared, inline) = self.trie, parts
        if (words := self._unions.get(shared)) is None:
            words = Bitset(union_of(trie, shared)).words
            self._unions.put(shared, words, words.nbytes + 8 * len(shared), shared)
        if inline:
            words = words.copy()
            flip_bits(words, trie.tokens, trie.duplicates, inline, True)
            words.setflags(write=False)
        return words
