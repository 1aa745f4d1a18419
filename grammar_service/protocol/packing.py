"""A mask as it is stored and sent: a dense or sparse bitset, keyed by a hash of its content."""

import secrets
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_intdigest

# Keys never leave the process, and an unknown seed keeps anyone from crafting a collision.
_KEY_SEED = secrets.randbits(64)


class Mask(NamedTuple):
    key: int
    """Equal for equal masks, whichever grammar or pod they came from."""
    packed: bytes
    """Every word; or, if shorter than that, the non-zero words' indices and then those words."""
    width: int
    """In words."""

    @classmethod
    def of(cls, words: NDArray[np.int32]) -> "Mask":
        indices = (words != 0).nonzero()[0]
        if 2 * len(indices) >= len(words):
            packed = words.tobytes()
        else:
            packed = indices.astype(np.int32).tobytes() + words[indices].tobytes()
        return cls(xxh3_128_intdigest(packed, _KEY_SEED), packed, len(words))

    @classmethod
    def parse(cls, packed: bytes, width: int) -> "Mask":
        """Raises `ValueError` if `packed` is not a mask of `width` words."""
        if len(packed) != 4 * width:
            if len(packed) % 8 or len(packed) > 4 * width:
                raise ValueError(f"{len(packed)} bytes are not a mask of {width} words")
            if np.frombuffer(packed, np.uint32, len(packed) // 8).max(initial=0) >= width:
                raise ValueError(f"a mask names a word beyond its {width}")
        return cls(xxh3_128_intdigest(packed, _KEY_SEED), packed, width)

    def unpack(self) -> NDArray[np.int32]:
        values = np.frombuffer(self.packed, np.int32)
        if len(values) == self.width:
            return values
        words, count = np.zeros(self.width, np.int32), len(values) // 2
        words[values[:count]] = values[count:]
        return words
