"""Names for states that are the same in every process, whatever order they were found in."""

from hashlib import blake2b


class Digestible:
    """An object that is compared by identity here, and by `describe` between processes."""

    __slots__ = ("digest",)
    digest: bytes

    def describe(self) -> object:
        """Numbers, strings, bytes and other digestibles, in tuples and frozensets."""
        raise NotImplementedError


def digest_of(value: object) -> bytes:
    """Of anything that `describe` may give."""
    missing: list[Digestible] = []
    encoded = _encode(value, missing)
    if missing:
        for item in missing:
            _digest(item)
        encoded = _encode(value, missing)
    return blake2b(encoded, digest_size=16).digest()


def _digest(root: Digestible) -> None:
    # Terms may be thousands deep, which rules out recursion.
    pending = [root]
    while pending:
        if hasattr(pending[-1], "digest"):
            pending.pop()
            continue
        item, depth = pending[-1], len(pending)
        encoded = _encode(item.describe(), pending)
        if len(pending) == depth:
            item.digest = blake2b(type(item).__name__.encode() + encoded, digest_size=16).digest()


def _encode(value: object, missing: list[Digestible]) -> bytes:
    if isinstance(value, Digestible):
        if hasattr(value, "digest"):
            return b"#" + value.digest
        missing.append(value)
        return b""
    if isinstance(value, tuple):
        return b"(%b)" % b",".join([_encode(part, missing) for part in value])
    if isinstance(value, frozenset):
        return b"{%b}" % b",".join(sorted(_encode(part, missing) for part in value))
    return ascii(value).encode()
