"""Vocabulary slicing, as in llguidance: each token has 128 bits for the characters in it.

Characters fall into 127 groups. If a DFA stays alive on any text made of some groups, all the
tokens made of those are allowed with no walk. In most strings, that leaves only the tokens with a
quote or a backslash to walk.
"""

from typing import Any

import numpy as np

from replique.grammar_service.compiler.tokens.encoding import INVALID, RAW, read_byte
from replique.runtime.jit import njit

EDGES = np.array(
    [
        *(0, 0x09, 0x0A, 0x0B, 0x0D, 0x0E, *range(0x20, 0x81)),
        *(0xA1, 0x100, 0x370, 0x400, 0x590, 0x800, 0x1000, 0x1E00, 0x2000, 0x2030, 0x2060),
        *(0x3000, 0x3040, 0x4E00, 0xA000, 0xAC00, 0xD7A4, 0xD800, 0xE000, 0xFE00, 0xFF00),
        *(0x10000, 0x1F000, 0x20000, 0x110000),
    ],
    np.int32,
)
"""Where each group begins, and the last one ends."""

_BROKEN = 127
"""The group of a token that is not whole characters."""

EVERY_GROUP = (1 << _BROKEN) - 1


def groups_of(text: str) -> int:
    numbers = np.searchsorted(EDGES, list(map(ord, text)), side="right") - 1
    return sum({1 << number for number in numbers.tolist()})


def as_words(groups: int) -> Any:
    return np.array(divmod(groups, 1 << 64)[::-1], np.uint64)


@njit(nogil=True)
def find_groups(first_child: Any, labels: Any, tokens: Any, duplicates: Any, by_token: Any) -> Any:
    """Fill in the groups of each token. Returns those of all the tokens through each node."""
    groups = np.zeros((len(labels), 2), np.uint64)
    pending = np.zeros(len(labels), np.int64)
    broken = np.uint64(1) << np.uint64(_BROKEN - 64)
    for node in range(len(labels)):
        for child in range(first_child[node], first_child[node + 1]):
            groups[child, 0], groups[child, 1] = groups[node, 0], groups[node, 1]
            following, character = read_byte(RAW, pending[node], np.int64(labels[child]))
            pending[child] = max(following, 0)
            if following == INVALID or character >= EDGES[-1]:
                groups[child, 1] |= broken
            elif not following:
                group = np.searchsorted(EDGES, character, side="right") - 1
                groups[child, group >> 6] |= np.uint64(1) << np.uint64(group & 63)
    for node in range(len(labels) - 1, -1, -1):
        token = tokens[node]
        if token >= 0 and pending[node]:
            groups[node, 1] |= broken
        while token >= 0:
            by_token[0, token], by_token[1, token] = groups[node, 0], groups[node, 1]
            token = duplicates[token]
        for child in range(first_child[node], first_child[node + 1]):
            groups[node, 0] |= groups[child, 0]
            groups[node, 1] |= groups[child, 1]
    return groups


@njit(nogil=True, _nrt=False)
def mark_tokens_of(by_token: Any, groups: Any, marks: Any) -> None:
    """Mark the tokens that hold no other groups than these."""
    low, high = ~groups[0], ~groups[1]
    for token in range(len(marks)):
        marks[token] = (by_token[0, token] & low | by_token[1, token] & high) == 0
