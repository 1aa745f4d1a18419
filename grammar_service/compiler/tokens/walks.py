"""Breadth-first walks of a DFA over the token trie, compiled by numba.

The children of node n are `first_child[n]` up to `first_child[n + 1]`, sorted by their `labels`.
`tokens[n]` is a token that ends at n, or -1. A `trie` here is those three arrays, `duplicates` and
`groups`. A `reading` is an encoding, with a partition's starts and classes.
"""

from typing import Any

import numpy as np

from replique.grammar_service.compiler.tokens.encoding import (
    CLOSED,
    INVALID,
    NO_CHARACTER,
    bytes_to_finish,
    interval_of,
    is_quoted,
    possible_intervals,
    read_byte,
)
from replique.runtime.jit import njit

# Columns of a walk's queue. `collect` reuses two of them for its results.
NODE, STATE, COUNT, PENDING = range(4)
MIN_CHARACTERS, DISTANCE = STATE, COUNT

# A row of a walk's table holds these, then the next state for each class of characters (or -1).
STATUS, ACCEPTING, CHARACTERS, BYTES, SAFE, TARGETS = range(6)
UNBUILT, WANTED, BUILT = range(3)

FAR = 1 << 29
"""Lengths in a table are cut off here, so that their sums fit 32 bits."""


# These allocate nothing, and counting references to their arrays would take most of their time.
_loop = njit(nogil=True, _nrt=False)


@_loop
def _can_finish(starts: Any, classes: Any, table: Any, state: int, pending: int) -> bool:
    low, high = possible_intervals(starts, pending)
    for interval in range(low, high):
        if table[state, TARGETS + classes[interval]] >= 0 and bytes_to_finish(pending, interval):
            return True
    return False


@_loop
def _best_ending(starts: Any, classes: Any, table: Any, state: int, pending: int) -> Any:
    """The fewest characters, then bytes, that finish a begun character and the text; or -1."""
    characters = size = -1
    low, high = possible_intervals(starts, pending)
    for interval in range(low, high):
        target = table[state, TARGETS + classes[interval]]
        extra = bytes_to_finish(pending, interval)
        if target >= 0 and extra:
            ending = table[target, CHARACTERS] + 1, table[target, BYTES] + extra
            if characters < 0 or ending < (characters, size):
                characters, size = ending
    return characters, size


@_loop
def _add_branch(words: Any, first_child: Any, tokens: Any, duplicates: Any, top: int) -> None:
    low, high = top, top + 1
    while low < high:
        for node in range(low, high):
            token = tokens[node]
            while token >= 0:
                words[token >> 5] |= 1 << (token & 31)
                token = duplicates[token]
        low, high = first_child[low], first_child[high]


@_loop
def _mark_wanted(first_child: Any, table: Any, queue: Any, head: int, tail: int) -> None:
    for entry in range(head, tail):
        node, state = queue[entry, NODE], queue[entry, STATE]
        if table[state, STATUS] == UNBUILT and first_child[node] < first_child[node + 1]:
            table[state, STATUS] = WANTED


@_loop
def walk_text(
    trie: Any, reading: Any, table: Any, safe: Any, words: Any, queue: Any, head: int, tail: int
) -> tuple[int, int]:
    """Run an automaton down the trie, queueing every node at which it is still alive.

    From a SAFE state it passes over branches that hold only `safe` groups of characters, and adds
    their tokens to `words`, unless that is empty.
    Returns the queue's new head and tail. It stops early when the queue is full, or when a state
    has no row yet: it then marks all such states WANTED; call it again once they are built.
    """
    first_child, labels, tokens, duplicates, groups = trie
    encoding, starts, classes = reading
    low, high = ~safe[0], ~safe[1]
    while head < tail and tail + 256 <= len(queue):
        node, state, pending = queue[head, NODE], queue[head, STATE], queue[head, PENDING]
        if pending != CLOSED and first_child[node] < first_child[node + 1]:
            if table[state, STATUS] != BUILT:
                _mark_wanted(first_child, table, queue, head, tail)
                break
            for child in range(first_child[node], first_child[node + 1]):
                if table[state, SAFE] and not (groups[child, 0] & low or groups[child, 1] & high):
                    if len(words):
                        _add_branch(words, first_child, tokens, duplicates, child)
                    continue
                target, count = state, queue[head, COUNT]
                following, character = read_byte(encoding, pending, np.int64(labels[child]))
                if character != NO_CHARACTER:
                    target = table[state, TARGETS + classes[interval_of(starts, character)]]
                    alive, count = target >= 0, count + 1
                elif following == CLOSED:
                    alive = table[state, ACCEPTING] != 0
                else:
                    alive = following != INVALID
                    alive = alive and _can_finish(starts, classes, table, state, following)
                if alive:
                    queue[tail, NODE], queue[tail, STATE] = child, target
                    queue[tail, COUNT], queue[tail, PENDING] = count, following
                    tail += 1
        head += 1
    return head, tail


@_loop
def collect(
    trie: Any, reading: Any, table: Any, queue: Any, origins: int, exits: Any
) -> tuple[int, int, int, int]:
    """Move the tokens that a finished walk found to the front of its queue.

    Each gets MIN_CHARACTERS (its own characters plus those of the shortest ending after it) and
    DISTANCE (that ending's bytes). The first `origins` entries are the frontier, and are skipped.
    Wherever the text may end, (node, characters) goes to `exits` while there is room; a token that
    ends with a closing quote is only an exit.

    Returns the numbers of tokens and of exits, and the highest value in each of the two columns.
    """
    first_child, _, tokens, _, _ = trie
    encoding, starts, classes = reading
    found = ends = most_need = most_distance = 0
    for entry in range(len(queue)):
        node, state, pending = queue[entry, NODE], queue[entry, STATE], queue[entry, PENDING]
        if pending > 0 and tokens[node] < 0:
            continue
        characters, size = table[state, CHARACTERS], table[state, BYTES]
        if pending > 0:
            characters, size = _best_ending(starts, classes, table, state, pending)
        if is_quoted(encoding) and pending != CLOSED:
            size += 1
        min_characters = queue[entry, COUNT] + characters
        most_need = max(most_need, min_characters)
        if (
            size == 0
            and ends < len(exits)
            and (pending == CLOSED or first_child[node] < first_child[node + 1])
        ):
            exits[ends, 0], exits[ends, 1] = node, min_characters
            ends += 1
        if tokens[node] >= 0 and pending != CLOSED and entry >= origins:
            queue[found, NODE], queue[found, MIN_CHARACTERS], queue[found, DISTANCE] = (
                node,
                min_characters,
                size,
            )
            most_distance = max(most_distance, size)
            found += 1
    return found, ends, most_need, most_distance


@njit(_nrt=False)  # Too short to be worth releasing the GIL.
def flip_bits(words: Any, tokens: Any, duplicates: Any, nodes: bytes, on: bool) -> None:
    for start in range(0, len(nodes), 4):
        token = tokens[
            nodes[start] | nodes[start + 1] << 8 | nodes[start + 2] << 16 | nodes[start + 3] << 24
        ]
        while token >= 0:
            if on:
                words[token >> 5] |= 1 << (token & 31)
            else:
                words[token >> 5] &= ~(1 << (token & 31))
            token = duplicates[token]


@_loop
def spread(by_token: Any, tokens: Any, duplicates: Any, queue: Any, column: int) -> None:
    for entry in range(len(queue)):
        token = tokens[queue[entry, NODE]]
        while token >= 0:
            by_token[token] = queue[entry, column]
            token = duplicates[token]
