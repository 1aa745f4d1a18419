"""The loops over the trie, compiled by numba.

The trie is stored breadth first: the children of node n are `first[n]` up to `first[n + 1]`, in the
order of their `labels`, and `tokens[n]` is a token that ends at n, or -1.
"""

from typing import Any

import numpy as np

from replique.grammar_service.compiler.tokens.spelling import (
    CLOSED,
    INVALID,
    NO_CHARACTER,
    RAW,
    bytes_to_finish,
    interval_of,
    possible_intervals,
    read_byte,
)
from replique.jit import njit

# Columns of a walk's queue. `collect` reuses two of them for its results.
NODE, STATE, COUNT, PENDING = range(4)
NEED, DISTANCE = STATE, COUNT

# A row of a walk's table holds these, then the next state for each class of characters (or -1).
STATUS, ACCEPTING, CHARACTERS, BYTES, TARGETS = range(5)
UNBUILT, WANTED, BUILT = range(3)

FAR = 1 << 29
"""Lengths in a table are cut off here, so that their sums fit 32 bits."""


@njit(nogil=True)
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


@njit(nogil=True)
def walk_text(
    first: Any,
    labels: Any,
    spelling: int,
    starts: Any,
    classes: Any,
    table: Any,
    queue: Any,
    head: int,
    tail: int,
) -> tuple[int, int]:
    """Run an automaton down the trie, queueing every node at which it is still alive.

    Returns the queue's new head and tail. It stops early when the queue is full or a state has no
    row yet, and then marks all such states WANTED; call it again once they are built.
    """
    while head < tail and tail + 256 <= len(queue):
        node, state, pending = queue[head, NODE], queue[head, STATE], queue[head, PENDING]
        if pending != CLOSED and first[node] < first[node + 1]:
            if table[state, STATUS] != BUILT:
                break
            for child in range(first[node], first[node + 1]):
                target, count = state, queue[head, COUNT]
                following, character = read_byte(spelling, pending, np.int64(labels[child]))
                if character != NO_CHARACTER:
                    target = table[state, TARGETS + classes[interval_of(starts, character)]]
                    alive, count = target >= 0, count + 1
                elif following == CLOSED:
                    alive = table[state, ACCEPTING] != 0
                else:
                    alive = following != INVALID
                    alive = alive and _best_ending(starts, classes, table, state, following)[0] > 0
                if alive:
                    queue[tail, NODE], queue[tail, STATE] = child, target
                    queue[tail, COUNT], queue[tail, PENDING] = count, following
                    tail += 1
        head += 1
    for entry in range(head, tail):
        node, state = queue[entry, NODE], queue[entry, STATE]
        if table[state, STATUS] == UNBUILT and first[node] < first[node + 1]:
            table[state, STATUS] = WANTED
    return head, tail


@njit(nogil=True)
def collect(
    first: Any, tokens: Any, spelling: int, starts: Any, classes: Any, table: Any, queue: Any
) -> tuple[int, Any, int, int]:
    """Move a finished walk's tokens to the front of its queue.

    Each gets its NEED, the fewest characters that the text will then have had, and its DISTANCE,
    the bytes of that ending. Returns their number, (node, need) wherever the text may end, and the
    highest need and distance. A token that ends with a string's closing quote is only an exit.
    """
    exits = [0][:0]
    found = most_need = most_distance = 0
    for entry in range(len(queue)):
        node, state, pending = queue[entry, NODE], queue[entry, STATE], queue[entry, PENDING]
        characters, size = table[state, CHARACTERS], table[state, BYTES]
        if pending > 0:
            characters, size = _best_ending(starts, classes, table, state, pending)
        if spelling != RAW and pending != CLOSED:
            size += 1
        need = queue[entry, COUNT] + characters
        most_need = max(most_need, need)
        if size == 0 and (pending == CLOSED or first[node] < first[node + 1]):
            exits.append(node)
            exits.append(need)
        if tokens[node] >= 0 and pending != CLOSED:
            queue[found, NODE], queue[found, NEED], queue[found, DISTANCE] = node, need, size
            most_distance = max(most_distance, size)
            found += 1
    return found, np.array(exits, np.int32).reshape(-1, 2), most_need, most_distance


@njit(nogil=False)  # Too short to be worth the wait for the GIL afterwards.
def flip_bits(words: Any, tokens: Any, twins: Any, nodes: bytes, on: bool) -> None:
    for node in np.frombuffer(nodes, np.int32):
        token = tokens[node]
        while token >= 0:
            if on:
                words[token >> 5] |= 1 << (token & 31)
            else:
                words[token >> 5] &= ~(1 << (token & 31))
            token = twins[token]


@njit(nogil=True)
def spread(by_token: Any, tokens: Any, twins: Any, queue: Any, column: int) -> None:
    for entry in range(len(queue)):
        token = tokens[queue[entry, NODE]]
        while token >= 0:
            by_token[token] = queue[entry, column]
            token = twins[token]
