"""Masks named by their content, and the bounded tables that let each one travel once."""

import secrets
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_intdigest

# Keys never leave the process, and an unknown seed keeps anyone from crafting a collision.
_KEY_SEED = secrets.randbits(64)


class Mask(NamedTuple):
    key: int
    """Equal for equal masks, whichever grammar or pod they came from."""
    words: NDArray[np.int32]

    @classmethod
    def of(cls, words: NDArray[np.int32]) -> "Mask":
        return cls(xxh3_128_intdigest(words.data, _KEY_SEED), words)


def pack_mask(words: NDArray[np.int32]) -> bytes:
    """Every word; or, if shorter than that, the non-zero words' indices and then those words."""
    indices = (words != 0).nonzero()[0]
    if 2 * len(indices) >= len(words):
        return words.tobytes()
    return indices.astype(np.int32).tobytes() + words[indices].tobytes()


def unpack_mask(packed: bytes, width: int) -> NDArray[np.int32]:
    """A mask of `width` words. Raises `ValueError` if `packed` is not one."""
    values = np.frombuffer(packed, np.int32)
    if len(values) == width:
        return values.copy()
    count, odd = divmod(len(values), 2)
    if odd or len(values) > width:
        raise ValueError(f"{len(packed)} bytes are not a mask of {width} words")
    words = np.zeros(width, np.int32)
    try:
        words[values[:count].view(np.uint32)] = values[count:]
    except IndexError:
        raise ValueError(f"a mask names a word beyond its {width}") from None
    return words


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
