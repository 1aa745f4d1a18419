"""Set operations on frontiers, one of which may hold most of the trie."""

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replique.grammar_service.compiler.tokens.trie import Nodes, Trie, pack, unpack
from replique.grammar_service.compiler.work import Meter
from replique.runtime.jit import njit

_FEW_BYTES = 256
_BYTES_PER_STEP = 1024
_MARKS_BYTES_PER_STEP = 512


def leading_to(trie: Trie, frontier: Nodes, labels: int, meter: Meter) -> tuple[Nodes, int]:
    """The nodes that have a child with one of these labels, and those of the labels that occur."""
    meter.spend(2 + len(frontier) // _BYTES_PER_STEP)
    nodes, found = np.frombuffer(frontier, np.int32).copy(), np.zeros(32, np.uint8)
    wanted = labels.to_bytes(32, "little")
    count = _keep_parents(trie.first_child, trie.labels, wanted, nodes, found)
    kept = frontier if count == len(nodes) else nodes[:count].tobytes()
    return kept, int.from_bytes(found.data, "little")


def union(frontiers: Collection[Nodes], meter: Meter) -> Nodes:
    """Without repeats, of which a walk from a node and from its ancestor has many."""
    joined = b"".join(frontiers)
    meter.spend(2 + len(joined) // _BYTES_PER_STEP)
    if len(joined) < _FEW_BYTES:
        return pack(sorted(set(unpack(joined))))
    nodes = np.sort(np.frombuffer(joined, np.int32))
    return nodes[np.diff(nodes, prepend=np.int32(-1)) != 0].tobytes()


class Visited:
    """The nodes at which a search has been in each of its states."""

    def __init__(self, trie: Trie, meter: Meter) -> None:
        self._size = len(trie.labels) // 8 + 1
        self._meter = meter
        self._first: dict[Hashable, Nodes] = {}
        self._marks: dict[Hashable, NDArray[np.uint8]] = {}

    def add(self, state: Hashable, frontier: Nodes) -> Nodes:
        """Returns the nodes that are new."""
        if state not in self._first:  # Most states come once, and need no bitset.
            return self._first.setdefault(state, frontier)
        if state not in self._marks:
            self._meter.spend(self._size // _MARKS_BYTES_PER_STEP)
            self._marks[state] = np.zeros(self._size, np.uint8)
            self.add(state, self._first[state])
        self._meter.spend(1 + len(frontier) // _BYTES_PER_STEP)
        nodes = np.frombuffer(frontier, np.int32).copy()
        return nodes[: _keep_unmarked(self._marks[state], nodes)].tobytes()


@njit(nogil=True, _nrt=False)
def _keep_parents(first_child: Any, labels: Any, wanted: bytes, nodes: Any, found: Any) -> int:
    count = 0
    for index in range(len(nodes)):
        node, is_parent = nodes[index], False
        for child in range(first_child[node], first_child[node + 1]):
            byte, bit = labels[child] >> 3, 1 << (labels[child] & 7)
            if wanted[byte] & bit:
                found[byte] |= bit
                is_parent = True
        nodes[count] = node
        count += is_parent
    return count


@njit(nogil=True, _nrt=False)
def _keep_unmarked(marks: Any, nodes: Any) -> int:
    count = 0
    for index in range(len(nodes)):
        node = nodes[count] = nodes[index]
        count += not marks[node >> 3] >> (node & 7) & 1
        marks[node >> 3] |= 1 << (node & 7)
    return count
