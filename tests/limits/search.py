"""Finds a limit by bisection, so that none has to be known beforehand."""

from bisect import bisect_left

_POWERS = [2**exponent for exponent in range(63)]
_SIZES = sorted([*_POWERS, *(power * 31 // 32 for power in _POWERS[13:])])
"""Most limits are a power of two. A large one may have to leave room for a template's text."""


def largest_accepted(accepts, size, guess=None):
    """`size` itself, a smaller one of `_SIZES`, or 0 if even 1 is refused.

    A right `guess` is confirmed in two tries.
    """
    if accepts(size):
        return size
    low, high = -1, bisect_left(_SIZES, size)  # The first is accepted, and the second is not.
    likely = [] if guess is None else [bisect_left(_SIZES, guess) + step for step in (0, 1)]
    while high - low > 1:
        middle = next((at for at in likely if low < at < high), (low + high) // 2)
        low, high = (middle, high) if accepts(_SIZES[middle]) else (low, middle)
    return _SIZES[low] if low >= 0 else 0


def closer_to_limit(accepts, size, largest):
    """To within a sixteenth, for a limit on a sum, which may fall at any size."""
    low, high = size, min(2 * size, largest)
    while high - low > max(low // 16, 1):
        middle = (low + high) // 2
        low, high = (middle, high) if accepts(middle) else (low, middle)
    return low
