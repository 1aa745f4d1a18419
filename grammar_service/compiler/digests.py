"""Merkle hashing of parser states, which gives a state the same name in every process."""

from hashlib import blake2b


class HasDigest:
    """Compared by identity within a process, and by a hash of `digest_key` between processes."""

    __slots__ = ("digest",)
    digest: bytes

    def digest_key(self) -> object:
        """Numbers, strings, bytes and objects that have digests, in tuples and frozensets."""
        raise NotImplementedError


def digest_of(value: object) -> bytes:
    """Hash anything that a `digest_key` may return."""
    missing: list[HasDigest] = []
    encoded = _encode(value, missing)
    if missing:
        for item in missing:
            _digest(item)
        encoded = _encode(value, missing)
    return blake2b(encoded, digest_size=16).digest()


def _digest(root: HasDigest) -> None:
    # Terms may be thousands deep, which rules out recursion.
    pending = [root]
    while pending:
        if hasattr(pending[-1], "digest"):
            pending.pop()
            continue
        item, depth = pending[-1], len(pending)
        encoded = _encode(item.digest_key(), pending)
        if len(pending) == depth:
            item.digest = blake2b(type(item).__name__.encode() + encoded, digest_size=16).digest()


def _encode(value: object, missing: list[HasDigest]) -> bytes:
    if isinstance(value, HasDigest):
        if hasattr(value, "digest"):
            return b"#" + value.digest
        missing.append(value)
        return b""
    if isinstance(value, tuple):
        return b"(%b)" % b",".join([_encode(part, missing) for part in value])
    if isinstance(value, frozenset):
        return b"{%b}" % b",".join(sorted(_encode(part, missing) for part in value))
    # Python refuses to write a very long integer in decimal.
    return (hex(value) if type(value) is int else ascii(value)).encode()
