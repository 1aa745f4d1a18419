"""The cache of sliding-window attention: only the pages that a later query can still read.

A page that has left the window goes back to the pool, where the prefix cache can find it until its
space is needed. Its entry in the page table goes stale, and no kernel loads it again.
"""

from replique.inference.scheduling.caches.full import Full
from replique.inference.scheduling.plan import Plan
from replique.inference.scheduling.sequence import Sequence

RESERVED_TOKENS = 256
"""A prompt always has room for a piece this long. Longer ones take what the pool has to spare."""


def reserved_pages(window: int, page_size: int) -> int:
    """The most that a sequence needs: its window and a piece, wherever in a page they start."""
    return -(-(window + RESERVED_TOKENS - 1) // page_size) + 1


class Window(Full):
    def match(self, sequence: Sequence, limit: int) -> int:
        """A prefix needs only the pages of its last window."""
        end = (limit + 1) // self._page_size if self._hashes else 0
        while True:
            first = self._first_page(hit := min(end * self._page_size, limit))
            missing = first + len(self._cached(sequence, first, end)) // self.tables
            if missing == end:
                return hit
            end = missing

    def slide(self) -> None:
        """Free the pages that have left the window. Only before a plan, whose pieces read on."""
        for held in self._held.values():
            sequence = held.sequence
            # A late mask has the last confirmed token computed again.
            first = self._first_page(min(sequence.computed, len(sequence.tokens) - 1))
            if held.first < first:
                self._publish(held, first)  # An accepted draft may have filled them just now.
                count = (first - held.first) * self.tables
                self._pool.release(held.blocks[:count])
                del held.blocks[:count]
                held.first = first

    def room(self, sequence: Sequence) -> int:
        """The position at which its pages end."""
        return self._held[sequence.number].end * self._page_size

    def stretch(self, sequence: Sequence, end: int, plan: Plan) -> None:
        """Make room for one piece that goes past the reserved pages."""
        self._allocate(self._held[sequence.number], -(-end // self._page_size), plan)

    def release(self, sequence: Sequence) -> None:
        # A chat's next turn often resumes near the prompt's end, which left the window long ago.
        end = min(sequence.prompt_length // self._page_size, self._held[sequence.number].first)
        first = self._first_page(sequence.prompt_length - 2 * self._page_size)
        self._pool.touch(self._cached(sequence, first, end))
        super().release(sequence)

    def _first_page(self, position: int) -> int:
        return max(0, position - self._group.window + 1) // self._page_size

    def _end_page(self, first: int, length: int) -> int:
        reserved = reserved_pages(self._group.window, self._page_size)
        return min(-(-length // self._page_size), first + reserved)
