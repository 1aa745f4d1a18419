"""The set of tokens that one token was drawn from, as a compressed bitset.

That takes tens of bytes for a few tokens, and at worst a bit for each token of the vocabulary.
"""

import zlib

import numpy as np
from numpy.typing import NDArray

_COUNT_BYTES = 4


def pack_mask(kept: NDArray[np.bool_]) -> bytes:
    count = int(np.count_nonzero(kept)).to_bytes(_COUNT_BYTES, "little")
    return count + zlib.compress(np.packbits(kept).tobytes(), level=1)


def mask_size(mask: bytes) -> int:
    return int.from_bytes(mask[:_COUNT_BYTES], "little")


def mask_token_ids(mask: bytes) -> list[int]:
    """In ascending order."""
    bits = np.frombuffer(zlib.decompress(mask[_COUNT_BYTES:]), np.uint8)
    return np.flatnonzero(np.unpackbits(bits).view(np.bool_)).tolist()
