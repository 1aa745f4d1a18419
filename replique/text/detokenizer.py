"""Token ids to text, one token at a time."""

from codecs import utf_8_decode
from collections.abc import Callable


class Detokenizer:
    """Joins tokens' bytes and releases whole characters.

    A character that the output cuts short is never released, so a shorter reply's text is always
    a prefix of a longer one's.
    """

    __slots__ = ("_decode_token", "_pending")

    def __init__(self, decode_token: Callable[[int], bytes]) -> None:
        self._decode_token = decode_token
        self._pending = b""

    def feed(self, token_id: int) -> str:
        data = self._pending + self._decode_token(token_id)
        text, used = utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text
