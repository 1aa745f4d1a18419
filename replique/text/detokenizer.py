"""Token ids to text, one token at a time."""

from codecs import getincrementaldecoder
from collections.abc import Callable, Iterable


class Detokenizer:
    """Joins tokens' bytes and releases whole characters.

    A character that the output cuts short is never released, so a shorter reply's text is always
    a prefix of a longer one's.
    """

    __slots__ = ("_decode", "_decode_token")

    def __init__(self, decode_token: Callable[[int], bytes]) -> None:
        self._decode_token = decode_token
        self._decode = getincrementaldecoder("utf-8")(errors="replace").decode

    def feed(self, token_id: int) -> str:
        return self._decode(self._decode_token(token_id))

    def feed_all(self, token_ids: Iterable[int]) -> str:
        """What `feed` would give for each, joined."""
        return self._decode(b"".join(map(self._decode_token, token_ids)))
