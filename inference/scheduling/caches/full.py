"""PagedAttention's cache: the keys and values of every position, a page to a block."""

from dataclasses import dataclass

from replique.inference.scheduling.caches.group import CacheGroup
from replique.inference.scheduling.caches.hashes import PrefixHashes
from replique.inference.scheduling.caches.pool import BlockPool
from replique.inference.scheduling.plan import NewBlocks, Plan
from replique.inference.scheduling.sequence import Sequence


@dataclass(slots=True)
class _Held:
    pages: list[int]
    published: int
    """How many leading pages the prefix cache has been offered."""


class Full(CacheGroup):
    """Its pages are the first columns of a slot's block table."""

    def __init__(self, pool: BlockPool, page_size: int, hashes: PrefixHashes | None) -> None:
        self._pool, self._page_size, self._hashes = pool, page_size, hashes
        self._held: dict[int, _Held] = {}

    def match(self, sequence: Sequence, limit: int) -> int:
        return len(self._cached(sequence, limit)) * self._page_size

    def blocks_to_start(self, sequence: Sequence, hit: int) -> int:
        cached = self._cached(sequence, hit)
        return self._pages_for(len(sequence.tokens)) - len(cached) + self._pool.count_idle(cached)

    def start(self, sequence: Sequence, hit: int, plan: Plan) -> None:
        cached = self._cached(sequence, hit)
        self._pool.share(cached)
        self._held[sequence.number] = _Held(cached.copy(), len(cached))
        plan.new_blocks.append(NewBlocks(sequence.slot, 0, cached))

    def blocks_to_grow(self, sequence: Sequence, length: int) -> int:
        return max(0, self._pages_for(length) - len(self._held[sequence.number].pages))

    def grow(self, sequence: Sequence, length: int, plan: Plan) -> None:
        pages = self._held[sequence.number].pages
        added = self._pool.allocate(self.blocks_to_grow(sequence, length))
        plan.new_blocks.append(NewBlocks(sequence.slot, len(pages), added))
        plan.cleared += self._pool.take_raw(added)
        pages += added

    def commit(self, sequence: Sequence, plan: Plan) -> None:
        """Offer the pages that are full of confirmed tokens, never of drafted or unseen ones.

        It is enough that they are planned. A layer stores a whole step's keys before any row
        attends, so the `n` choices of one request share their prompt within a single step.
        """
        held = self._held[sequence.number]
        full = min(sequence.computed, len(sequence.tokens)) // self._page_size
        while self._hashes and held.published < full:
            page = held.pages[held.published]
            held.published += 1
            self._pool.publish(page, self._hashes.of(sequence, held.published))

    def release(self, sequence: Sequence) -> None:
        self._pool.release(self._held.pop(sequence.number).pages)

    def _cached(self, sequence: Sequence, limit: int) -> list[int]:
        pages: list[int] = []
        while self._hashes and len(pages) < limit // self._page_size:
            page = self._pool.find(self._hashes.of(sequence, len(pages) + 1))
            if page is None:
                break
            pages.append(page)
        return pages

    def _pages_for(self, length: int) -> int:
        return -(-length // self._page_size)
