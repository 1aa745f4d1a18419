"""A model's cache groups, as one cache for the scheduler."""

from itertools import cycle

from replique.inference.scheduling.caches.full import Full
from replique.inference.scheduling.caches.group import CacheGroup
from replique.inference.scheduling.caches.hashes import PrefixHashes
from replique.inference.scheduling.caches.pool import BlockPool
from replique.inference.scheduling.caches.state import State
from replique.inference.scheduling.caches.window import Window
from replique.inference.scheduling.plan import Capacity, Plan
from replique.inference.scheduling.sequence import Sequence


class CacheManager:
    """Each call succeeds in every group, or changes none."""

    def __init__(self, capacity: Capacity, prefix_cache: bool) -> None:
        self.pool = BlockPool(capacity.blocks)
        self._hashes = PrefixHashes(capacity.page_size)
        hashes = self._hashes if prefix_cache else None
        self._page_size, self._page_tables = capacity.page_size, capacity.page_tables
        self._paged = paged = [
            (Window if group.window else Full)(self.pool, capacity, index, hashes)
            for index, group in enumerate(capacity.page_groups)
        ]
        self._windows = [group for group in paged if isinstance(group, Window)]
        self._groups: list[CacheGroup] = [*paged]
        self.states: State | None = None
        if capacity.state_blocks:
            self.states = State(self.pool, capacity, hashes, paged[0].match)
            self._groups.append(self.states)

    def slide(self) -> None:
        """Before each plan: free the pages that have left their windows."""
        for window in self._windows:
            window.slide()

    def match(self, sequence: Sequence) -> int:
        """The longest prefix from which every group can resume."""
        groups, hit, agreeing = cycle(self._groups), sequence.reusable, 0
        while agreeing < len(self._groups):
            limit, hit = hit, next(groups).match(sequence, hit)
            agreeing = agreeing + 1 if hit == limit else 1
        return hit

    def should_wait(self, sequence: Sequence, hit: int) -> bool:
        return any(group.should_wait(sequence, hit) for group in self._groups)

    def has_room(self, sequence: Sequence, hit: int, spare: int) -> bool:
        """`spare` is how many pages of all layers must be left."""
        needed = sum(group.blocks_to_start(sequence, hit) for group in self._groups)
        return needed + spare * self._page_tables <= self.pool.available

    def start(self, sequence: Sequence, hit: int, plan: Plan) -> None:
        # Pages take their cached blocks first, since allocating may evict.
        for group in self._groups:
            group.start(sequence, hit, plan)
        self.grow(sequence, len(sequence.tokens), plan)

    def grow(self, sequence: Sequence, length: int, plan: Plan) -> bool:
        needed = 0
        for group in self._groups:
            needed += group.blocks_to_grow(sequence, length)
        if needed > self.pool.available:
            return False
        if needed:
            for group in self._groups:
                group.grow(sequence, length, plan)
        return True

    def stretch(self, sequence: Sequence, end: int, spare: int, plan: Plan) -> int:
        """After `grow`: make room in the windows for a piece up to `end`, or as near as can be."""
        if not self._windows:
            return end
        blocks = max(0, self.pool.available - spare * self._page_tables)
        pages = blocks // sum(window.tables for window in self._windows)
        room = min(window.room(sequence) for window in self._windows)
        end = min(end, room + pages * self._page_size)
        for window in self._windows:
            window.stretch(sequence, end, plan)
        return end

    def step_limit(self, sequence: Sequence) -> int:
        return min(group.step_limit(sequence) for group in self._groups)

    def rewind(self, sequence: Sequence, position: int) -> int:
        return min(group.rewind(sequence, position) for group in self._groups)

    def commit(self, sequence: Sequence, plan: Plan) -> None:
        for group in self._groups:
            group.commit(sequence, plan)

    def steady_until(self, sequence: Sequence) -> int:
        """Up to this length, only `states` needs to hear of a piece of one token."""
        return min([group.steady_until(sequence) for group in self._paged])

    def release(self, sequence: Sequence) -> None:
        for group in self._groups:
            group.release(sequence)

    def forget(self, sequence: Sequence) -> None:
        """It has ended, whether or not it ever ran."""
        self._hashes.forget(sequence)
