"""Searches the output, and the tokens that could come next, for a marker such as `</think>`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from replique.grammar_service.compiler.tokens.trie import Nodes, Trie
from replique.grammar_service.compiler.work import checkpoint


def begun_length(marker: bytes, text: bytes, shortest: int = 1) -> int:
    """How many of the marker's first bytes end the text, short of all of them."""
    lengths = range(len(marker) - 1, shortest - 1, -1)
    return next((length for length in lengths if text.endswith(marker[:length])), 0)


def marker_ends(
    trie: Trie, marker: bytes, matched: int, frontier: Nodes, is_below: NDArray[np.bool_]
) -> list[int]:
    """The nodes at which the marker ends, if `matched` of its bytes came before the frontier.

    `is_below` marks the frontier's descendants.
    """
    ends: set[int] = set()
    for size in range(matched + 1):
        if marker[:matched].endswith(marker[:size]):
            ends.update(node for node, _ in trie.follow([marker[size:]], 0, frontier)[1])
    checkpoint()
    inner = np.flatnonzero(is_below & (trie.labels == marker[0])).astype(np.int32)
    ends.update(node for node, _ in trie.follow([marker[1:]], 0, inner.tobytes())[1])
    return sorted(ends)


def descendants(trie: Trie, nodes: Sequence[int]) -> NDArray[np.bool_]:
    """Marks the nodes below these. In a breadth-first trie, each level of a branch is one range."""
    marks, first_child = np.zeros(len(trie.labels), np.bool_), trie.first_child.data
    for node in nodes:
        low, high = first_child[node], first_child[node + 1]
        while low < high:
            marks[low:high] = True
            low, high = first_child[low], first_child[high]
    return marks
