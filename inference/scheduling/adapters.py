"""Which adapter lies in which of the device's slots, and which requests must wait for one."""

from collections import Counter

from replique.inference.scheduling.plan import Plan
from replique.inference.scheduling.sequence import Sequence


class AdapterSlots:
    """A slot is kept while any running sequence has its adapter.

    A request that finds none free is passed by those whose adapters have one, or batches would
    stay small. Only requests that had arrived by then may do so, so that a slot does come free.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._slots: dict[str, int] = {}
        """By digest, with the least recently released first."""
        self._users: Counter[str] = Counter()
        self._by_sequence: dict[int, int] = {}
        """The adapter's slot, by the slot of each running sequence that has one."""
        self._newest = -1
        self._may_pass: dict[int, int] = {}
        """For each sequence that has been first in line, the newest that may pass it."""
        self._limit: int | None = None

    def add(self, sequence: Sequence) -> None:
        self._newest = max(self._newest, sequence.number)

    def forget(self, sequence: Sequence) -> None:
        self._may_pass.pop(sequence.number, None)

    def must_wait(self, sequence: Sequence) -> bool:
        """For the waiting sequences of one plan, in their order."""
        if sequence.adapter is None:
            return False
        if self._limit is not None and sequence.number > self._limit:
            return True
        if sequence.adapter.digest in self._users or len(self._users) < self._count:
            return False
        if self._limit is None:
            self._limit = self._may_pass.setdefault(sequence.number, self._newest)
        return True

    def start(self, sequence: Sequence, plan: Plan) -> None:
        if (adapter := sequence.adapter) is None:
            return
        if adapter.digest not in self._slots:
            slot = len(self._slots) + 1
            if slot > self._count:
                slot = self._slots.pop(next(one for one in self._slots if one not in self._users))
            self._slots[adapter.digest] = slot
            plan.adapter_loads.append((slot, adapter))
        self._users[adapter.digest] += 1
        self._by_sequence[sequence.slot] = self._slots[adapter.digest]

    def end_plan(self, plan: Plan) -> None:
        plan.adapters, self._limit = dict(self._by_sequence), None

    def release(self, sequence: Sequence) -> None:
        if sequence.adapter is None:
            return
        digest = sequence.adapter.digest
        del self._by_sequence[sequence.slot]
        self._users -= Counter([digest])
        self._slots[digest] = self._slots.pop(digest)
