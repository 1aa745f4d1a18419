"""PagedAttention's cache: the keys and values of every position, in pages."""

from dataclasses import dataclass

from replique.inference.scheduling.caches.group import CacheGroup
from replique.inference.scheduling.caches.hashes import PrefixHashes
from replique.inference.scheduling.caches.pool import BlockPool
from replique.inference.scheduling.plan import Capacity, NewBlocks, Plan
from replique.inference.scheduling.sequence import Sequence

_FIRST_RUN = 8


@dataclass(slots=True)
class HeldPages:
    sequence: Sequence
    first: int
    end: int
    """It holds the pages from `first` up to this one."""
    blocks: list[int]
    """Page by page, one for each table."""
    published: int
    """The pages before this one have been offered to the prefix cache."""


class Full(CacheGroup):
    """A page takes one block in each of the group's page tables."""

    def __init__(
        self, pool: BlockPool, capacity: Capacity, index: int, hashes: PrefixHashes | None
    ) -> None:
        """`index` is its place in `capacity.page_groups`."""
        self._pool, self._page_size, self._hashes = pool, capacity.page_size, hashes
        self._group, tables = capacity.page_groups[index], capacity.tables_of(index)
        self._columns = [table * capacity.pages_per_slot for table in tables]
        # Shorter than a state's suffix, so that the two kinds of key cannot meet.
        self._key_suffixes = [table.to_bytes(2) if table else b"" for table in tables]
        self.tables = len(tables)
        self._held: dict[int, HeldPages] = {}

    def match(self, sequence: Sequence, limit: int) -> int:
        """A page that ends with position `limit` counts too, though that one is computed again.

        It writes the bits that are there already, so the page's other readers see no change.
        """
        cached = self._cached(sequence, 0, (limit + 1) // self._page_size)
        return min(len(cached) // self.tables * self._page_size, limit)

    def blocks_to_start(self, sequence: Sequence, hit: int) -> int:
        first, end = self._first_page(hit), -(-hit // self._page_size)
        new_pages = self._end_page(first, len(sequence.tokens)) - end
        return new_pages * self.tables + self._pool.count_idle(self._cached(sequence, first, end))

    def start(self, sequence: Sequence, hit: int, plan: Plan) -> None:
        first, end = self._first_page(hit), -(-hit // self._page_size)
        cached = self._cached(sequence, first, end)
        self._pool.share(cached)
        held = self._held[sequence.number] = HeldPages(sequence, first, first, [], end)
        self._append(held, cached, plan)

    def blocks_to_grow(self, sequence: Sequence, length: int) -> int:
        held = self._held[sequence.number]
        return max(0, self._end_page(held.first, length) - held.end) * self.tables

    def grow(self, sequence: Sequence, length: int, plan: Plan) -> None:
        held = self._held[sequence.number]
        self._allocate(held, self._end_page(held.first, length), plan)

    def commit(self, sequence: Sequence, plan: Plan) -> None:
        """Offer the pages that are full of confirmed tokens, never of drafted or unseen ones.

        It is enough that they are planned. A layer stores a whole step's keys before any row
        attends, so the `n` choices of one request share their prompt within a single step.
        """
        held = self._held[sequence.number]
        full = min(sequence.computed, len(sequence.tokens)) // self._page_size
        if held.published < full:
            self._publish(held, full)

    def steady_until(self, sequence: Sequence) -> int:
        """The greatest length at which `grow` and `commit` will have nothing to do."""
        held = self._held[sequence.number]
        # While steps overlap, the token that fills a page is confirmed a step later.
        filled = (held.published + 1) * self._page_size + sequence.pending - 1
        return min(held.end * self._page_size, filled - 1)

    def release(self, sequence: Sequence) -> None:
        self._pool.release(self._held.pop(sequence.number).blocks)

    def _first_page(self, position: int) -> int:
        """The first that a query at this position reads."""
        return 0

    def _end_page(self, first: int, length: int) -> int:
        """Where the pages end that are set aside for a sequence of this length."""
        return -(-length // self._page_size)

    def _allocate(self, held: HeldPages, end: int, plan: Plan) -> None:
        if held.end < end:
            blocks = self._pool.allocate((end - held.end) * self.tables)
            plan.cleared += self._pool.use_as_pages(blocks, self._group.page_bytes)
            self._append(held, blocks, plan)

    def _append(self, held: HeldPages, blocks: list[int], plan: Plan) -> None:
        slot = held.sequence.slot
        for table, column in enumerate(self._columns):
            plan.new_blocks.append(NewBlocks(slot, column + held.end, blocks[table :: self.tables]))
        held.blocks += blocks
        held.end += len(blocks) // self.tables

    def _publish(self, held: HeldPages, end: int) -> None:
        if held.published < end:
            keys = self._keys(held.sequence, held.published, end)
            for index, key in enumerate(keys, (held.published - held.first) * self.tables):
                self._pool.publish(held.blocks[index], key)
            held.published = end

    def _cached(self, sequence: Sequence, first: int, end: int) -> list[int]:
        """The blocks of these pages, up to the first page that has lost any."""
        blocks: list[int] = []
        # In runs that grow, so that a long prompt that misses is not hashed to its end.
        while first < end:
            stop = min(end, first + _FIRST_RUN + 2 * len(blocks) // self.tables)
            found = self._pool.find_run(self._keys(sequence, first, stop))
            blocks += found[: len(found) - len(found) % self.tables]
            first = stop if len(found) == (stop - first) * self.tables else end
        return blocks

    def _keys(self, sequence: Sequence, first: int, end: int) -> list[bytes]:
        """One for each block of these pages, or none without a prefix cache."""
        prefixes = self._hashes.of_pages(sequence, first, end) if self._hashes else ()
        return [prefix + suffix for prefix in prefixes for suffix in self._key_suffixes]
