"""Breaks reference cycles, so that reference counting alone frees what the cache evicts.

A pod freezes the objects that survive a garbage collection, and would never find such cycles.
"""


class CycleBreaker:
    """Empties the objects that it was given when it is freed. None of them may refer to it."""

    def __init__(self) -> None:
        self._members: list[object] = []
        self.add = self._members.append

    def __del__(self) -> None:
        for member in self._members:
            vars(member).clear()
