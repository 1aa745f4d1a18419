"""A model's cache groups, as one cache for the scheduler."""

from replique.inference.scheduling.caches.full import Full
from replique.inference.scheduling.caches.group import CacheGroup
from replique.inference.scheduling.caches.hashes import PrefixHashes
from replique.inference.scheduling.caches.pool import BlockPool
from replique.inference.scheduling.caches.state import State
from replique.inference.scheduling.plan import Capacity, Plan
from replique.inference.scheduling.sequence import Sequence


class CacheManager:
    """Each call succeeds in every group, or changes none."""

    def __init__(self, capacity: Capacity, prefix_cache: bool) -> None:
        self.pool = BlockPool(capacity.blocks)
        self._hashes = PrefixHashes(capacity.page_size)
        hashes = self._hashes if prefix_cache else None
        full = Full(self.pool, capacity.page_size, hashes)
        self._groups: list[CacheGroup] = [full]
        if capacity.state_blocks:
            self._groups.append(State(self.pool, capacity, hashes, full.match))

    def match(self, sequence: Sequence) -> int:
        """The longest prefix from which every group can resume."""
        limit, hit = -1, sequence.reusable
        while hit != limit:
            limit = hit
            for group in self._groups:
                hit = group.match(sequence, hit)
        return hit

    def should_wait(self, sequence: Sequence, hit: int) -> bool:
        return any(group.should_wait(sequence, hit) for group in self._groups)

    def has_room(self, sequence: Sequence, hit: int, spare: int) -> bool:
        needed = sum(group.blocks_to_start(sequence, hit) for group in self._groups)
        return needed + spare <= self.pool.available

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

    def step_limit(self, sequence: Sequence) -> int:
        return min(group.step_limit(sequence) for group in self._groups)

    def rewind(self, sequence: Sequence, position: int) -> int:
        return min(group.rewind(sequence, position) for group in self._groups)

    def commit(self, sequence: Sequence, plan: Plan) -> None:
        for group in self._groups:
            group.commit(sequence, plan)

    def release(self, sequence: Sequence) -> None:
        for group in self._groups:
            group.release(sequence)

    def forget(self, sequence: Sequence) -> None:
        """It has ended, whether or not it ever ran."""
        self._hashes.forget(sequence)
