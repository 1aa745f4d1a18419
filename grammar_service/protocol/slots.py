"""An LRU table of numbered slots, so that a mask is sent once and then named by its slot."""

from collections import OrderedDict
from collections.abc import Hashable


class SlotTable:
    """Gives each key a numbered slot, reusing the least recently used one that is not pinned."""

    def __init__(self, size: int) -> None:
        self._slots: dict[Hashable, int] = {}
        self._keys: list[Hashable] = [None] * size
        self._pins = [0] * size
        self._unpinned = OrderedDict.fromkeys(range(size))

    def __len__(self) -> int:
        return len(self._keys)

    def place(self, key: Hashable) -> tuple[int, bool]:
        """The key's slot, and whether it must be written. At least one slot must be unpinned."""
        slot = self._slots.get(key)
        is_new = slot is None
        if slot is None:
            slot = next(iter(self._unpinned))
            self._slots.pop(self._keys[slot], None)
            self._slots[key] = slot
            self._keys[slot] = key
        if not self._pins[slot]:
            self._unpinned.move_to_end(slot)
        return slot, is_new

    def pin(self, slot: int) -> None:
        if not self._pins[slot]:
            del self._unpinned[slot]
        self._pins[slot] += 1

    def unpin(self, slot: int) -> None:
        self._pins[slot] -= 1
        if not self._pins[slot]:
            self._unpinned[slot] = None
