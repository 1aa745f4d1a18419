"""An incremental decoder of UTF-8 and of JSON string escapes.

DFAs see only whole characters, so a large Unicode class or an escape costs them no states. A partly
read character is one integer, `pending`: 0 for none, below 64 for a place in an escape, and
otherwise a UTF-8 sequence's bits so far with the number of bytes to come.

These functions run both as Python, to advance over one token, and inside the numba walk.
"""

from json.encoder import encode_basestring
from typing import Any

import numpy as np
from numba.extending import register_jitable

RAW = 0
"""Plain UTF-8."""
CANONICAL = 1
"""A JSON string's content and closing quote, each character written as `json.dumps` writes it."""
ANY_ESCAPE = 2
"""The same with every escape that JSON has. Only for automata that treat all characters alike."""
ESCAPED = 3
"""A part of what CANONICAL reads. As RAW does, it may end anywhere, and has no closing quote."""

INVALID = -1
CLOSED = -2
NO_CHARACTER = -1

_QUOTE, _BACKSLASH = b'"\\'
_FIRST_UTF8_PENDING = 64


def encode(text: str, encoding: int) -> bytes:
    """The shortest bytes for `text`, without quotes."""
    written = text if encoding == RAW else encode_basestring(text)[1:-1]
    return written.encode()


def _escape_tables() -> tuple[Any, Any]:
    """By place in an escape: where each byte leads, and how many bytes finish each character."""
    digit = b"0123456789abcdefABCDEF"
    high, low = [b"dD", b"89abAB", digit, digit], [b"dD", b"cdefCDEF", digit, digit]
    # ANY_ESCAPE reads every escape as a backslash. Surrogates come in pairs only.
    escapes = [
        (ANY_ESCAPE, [b'"\\/bfnrt'], _BACKSLASH),
        (ANY_ESCAPE, [b"u", digit.translate(None, b"dD"), digit, digit, digit], _BACKSLASH),
        (ANY_ESCAPE, [b"u", b"dD", b"01234567", digit, digit], _BACKSLASH),
        (ANY_ESCAPE, [b"u", *high, b"\\", b"u", *low], _BACKSLASH),
    ]
    for character in (*range(0x20), _QUOTE, _BACKSLASH):
        written = encode(chr(character), CANONICAL)[1:]
        escapes.append((CANONICAL, [bytes([byte]) for byte in written], character))

    following = np.zeros((_FIRST_UTF8_PENDING, 256), np.int16)
    remaining = np.zeros((_FIRST_UTF8_PENDING, _BACKSLASH + 1), np.int16)
    places = ANY_ESCAPE + 1  # A backslash leads to the place with the encoding's number.
    for place, steps, character in escapes:
        for left, step in zip(range(len(steps), 0, -1), steps, strict=True):
            remaining[place, character] = min(remaining[place, character] or left, left)
            if left == 1:
                following[place, list(step)] = ~character
            elif not following[place, step[0]]:
                following[place, list(step)] = places
                places += 1
            place = following[place, step[0]]
    return following, remaining


_FOLLOWING, _REMAINING = _escape_tables()


@register_jitable
def is_quoted(encoding: int) -> bool:
    return encoding in (CANONICAL, ANY_ESCAPE)


@register_jitable
def read_byte(encoding: int, pending: int, byte: int) -> tuple[int, int]:
    """The next `pending` (or INVALID, or CLOSED), and the character that `byte` completes."""
    if pending >= _FIRST_UTF8_PENDING:
        left = pending >> 6 & 3
        bits = pending >> 8 << 6 | byte & 0x3F
        # Not a continuation, or overlong.
        if byte >> 6 != 2 or bits < (0x80 if left == 1 else 0x80 >> left):
            return INVALID, NO_CHARACTER
        return (0, bits) if left == 1 else (bits << 8 | left - 1 << 6, NO_CHARACTER)
    if pending:
        place = int(_FOLLOWING[pending, byte])
        return (0, ~place) if place < 0 else (place if place else INVALID, NO_CHARACTER)
    if byte >= 0x80:
        if not 0xC2 <= byte <= 0xF4:
            return INVALID, NO_CHARACTER
        left = 1 if byte < 0xE0 else 2 if byte < 0xF0 else 3
        return (byte & 0x3F >> left) << 8 | left << 6, NO_CHARACTER
    if encoding == ESCAPED and (byte < 0x20 or byte in (_QUOTE, _BACKSLASH)):
        return (CANONICAL if byte == _BACKSLASH else INVALID), NO_CHARACTER
    if encoding != RAW and (byte < 0x20 or byte in (_QUOTE, _BACKSLASH)):
        return (INVALID if byte < 0x20 else CLOSED if byte == _QUOTE else encoding), NO_CHARACTER
    return 0, byte


@register_jitable
def interval_of(starts: Any, character: int) -> int:
    """The interval of a partition that holds `character`. Each ASCII character has its own."""
    if character < 0x80:
        return character
    low, high = 0x80, len(starts)
    while high - low > 1:
        middle = (low + high) // 2
        if starts[middle] <= character:
            low = middle
        else:
            high = middle
    return low


@register_jitable
def possible_intervals(starts: Any, pending: int) -> tuple[int, int]:
    """The range of intervals in which the partly read character might fall."""
    if pending < _FIRST_UTF8_PENDING:
        return 0, _BACKSLASH + 1
    shift = 6 * (pending >> 6 & 3)
    lowest = pending >> 8 << shift
    highest = lowest + (1 << shift) - 1
    lowest = max(lowest, 0x800 if shift == 12 else 0x10000 if shift == 18 else 0)
    return interval_of(starts, lowest), interval_of(starts, highest) + 1


@register_jitable
def bytes_to_finish(pending: int, interval: int) -> int:
    """How many more bytes end the character in one of those intervals, or 0 if none do."""
    if pending < _FIRST_UTF8_PENDING:
        return int(_REMAINING[pending, interval])
    return pending >> 6 & 3
