"""An adaptive token mask cache (as in XGrammar), for states that differ only in their counts.

Inside `(\\w+ ){50,100}` every word leads to a new state, but few tokens can tell those states
apart. A token that a narrower state allows is accepted, and one that a wider state forbids is
rejected. Both are the same for many counts, so only the tokens between them need a walk.
"""

from typing import Any, NamedTuple

import numpy as np

from replique.grammar_service.compiler.tokens.sets import Bitset, TokenSet, union_of
from replique.grammar_service.compiler.tokens.trie import Int32Array, Nodes, Trie

_ALWAYS_SPLIT_TOKENS = 1024


class Undecided(NamedTuple):
    accepted: Bitset
    arrays: tuple[Any, ...]
    """A trie of the undecided tokens alone, in the form of `Trie.arrays`."""
    nodes: Int32Array
    """For each of its nodes, the same node in the whole trie."""
    tokens: int
    """How many are undecided, apart from those that end the text."""
    work: int
    """The steps that it took to find."""

    @property
    def size(self) -> int:
        return len(self.accepted) + 16 * len(self.nodes)


def split_tokens(
    trie: Trie, narrow: TokenSet, wide: TokenSet, wide_ends: Nodes, work: int
) -> Undecided | None:
    """None if too many tokens are undecided for the split to save any work."""
    accepted = narrow if isinstance(narrow, Bitset) else Bitset(union_of(trie, [narrow]))
    between = union_of(trie, [wide]) & ~accepted.words
    # The spare zeros at the end are for the nodes that have no token, whose id is -1.
    bits = np.unpackbits(between.view(np.uint8), count=32 * len(between) + 1, bitorder="little")
    if (count := int(np.count_nonzero(bits))) > max(len(bits) // 8, _ALWAYS_SPLIT_TOKENS):
        return None
    kept = bits.view(np.bool_)[trie.tokens]
    kept[np.frombuffer(wide_ends, np.int32)] = True
    kept[:2] = True  # The root, and one child, since a text can end only at a node that has one.
    added = kept.nonzero()[0]
    while len(added):
        parents = _parents(trie, added)
        added = parents[(parents >= 0) & ~kept[parents]]
        kept[added] = True

    nodes = kept.nonzero()[0].astype(np.int32)
    first = np.searchsorted(nodes, np.append(trie.first_child[nodes], len(kept))).astype(np.int32)
    _, labels, tokens, *shared = trie.arrays
    return Undecided(accepted, (first, labels[nodes], tokens[nodes], *shared), nodes, count, work)


def _parents(trie: Trie, nodes: Any) -> Any:
    return np.unique(np.searchsorted(trie.first_child, nodes.astype(np.int32), side="right") - 1)
