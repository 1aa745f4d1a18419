"""Merkle hashing of parser states, which gives a state the same name in every process."""

from hashlib import blake2b

# A class's name is part of its digests, which are stored in Redis. These keep their stored names.
_STORED_NAMES = {
    "Alternation": "Alternatives",
    "CharSet": "Leaf",
    "Concat": "Chain",
    "Concatenation": "Series",
    "ContainsArray": "TalliedArray",
    "ControlLiteral": "Control",
    "DistinctString": "Distinct",
    "EndOfSequence": "Ending",
    "Lexeme": "Text",
    "Lookahead": "Ahead",
    "Lookbehind": "Behind",
    "MinLengthAutomaton": "LongEnough",
    "NumberLexeme": "Numeral",
    "Punctuator": "Mark",
    "Repetition": "Loop",
    "Whitespace": "Gap",
    "WithMinLength": "Owing",
    "WithPrevious": "After",
    "_ListedKeys": "_Listed",
    "_UnseenItems": "_Unseen",
}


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
            name = _STORED_NAMES.get(type(item).__name__, type(item).__name__)
            item.digest = blake2b(name.encode() + encoded, digest_size=16).digest()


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
    return ascii(value).encode()
