"""Prefix-aware routing with bounded loads. New prefixes are placed by rendezvous hashing."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol, TypeVar

from xxhash import xxh3_64_intdigest

from replique.core.shared import id_bytes

BLOCK_TOKENS = 64
REMEMBERED_BLOCKS = 2**16


class Candidate(Protocol):
    address: str

    @property
    def load(self) -> int: ...


Chosen = TypeVar("Chosen", bound=Candidate)


def prefix_keys(prompt_ids: Sequence[int], cache_salt: str = "") -> list[int]:
    """Chained hashes: one for each full block, covering the prompt up to the end of that block."""
    tokens = memoryview(id_bytes(prompt_ids)).cast("I")
    key = xxh3_64_intdigest(cache_salt.encode(errors="surrogatepass"))
    return [
        key := xxh3_64_intdigest(tokens[end - BLOCK_TOKENS : end], key)
        for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS)
    ]


class Router:
    """Picks the worker that was sent the longest prefix of a prompt, unless it is too busy.

    A new prompt is hashed by its first block, so gateways agree without sharing any state.
    """

    def __init__(self, load_factor: float) -> None:
        self._load_factor = load_factor
        self._last_worker: OrderedDict[int, str] = OrderedDict()
        self._latest: tuple[Sequence[int], str] = (), ""

    def choose(self, keys: Sequence[int], candidates: Sequence[Chosen]) -> Chosen:
        if not keys or len(candidates) == 1:
            return min(candidates, key=lambda candidate: candidate.load)
        mean = (sum(candidate.load for candidate in candidates) + 1) / len(candidates)
        bound = math.ceil(self._load_factor * mean)
        with_room = {each.address: each for each in candidates if each.load < bound}
        for key in reversed(keys):
            if cached := with_room.get(self._last_worker.get(key, "")):
                return cached
        return with_room[max(with_room, key=lambda name: xxh3_64_intdigest(name.encode(), keys[0]))]

    def remember(self, keys: Sequence[int], address: str) -> None:
        """Note where a prompt was sent."""
        if keys is self._latest[0] and address == self._latest[1]:
            return  # Another choice of the same prompt.
        self._latest = keys, address
        for key in reversed(keys):  # Early blocks are the most shared, so they are kept longest.
            self._last_worker[key] = address
            self._last_worker.move_to_end(key)
        while len(self._last_worker) > REMEMBERED_BLOCKS:
            self._last_worker.popitem(last=False)
