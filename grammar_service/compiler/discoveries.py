"""What one pod's walks found, in a form that any other with the same grammar can use."""

import struct
import zlib
from collections.abc import Mapping
from hashlib import blake2b

import numpy as np

from replique.grammar_service.compiler.cache import Cache, Memo
from replique.grammar_service.compiler.digests import digest_of
from replique.grammar_service.compiler.frames.machine import Scan, remembered, scan
from replique.grammar_service.compiler.frames.rule import Frame
from replique.grammar_service.compiler.tokens.sets import Bitset, Piece
from replique.grammar_service.compiler.tokens.trie import Nodes, Trie

_MOST_WAITING_BYTES = 4 << 20
_SCAN_BYTES = 400


class Discoveries:
    """A scan is named by its frame and its frontier, within a grammar's key."""

    def __init__(self, trie: Trie, cache: Cache, record: bool) -> None:
        self.record = record
        self.computed = self.adopted = 0
        self._trie = trie
        self._cache = cache
        self._waiting: list[tuple[str, bytes, Scan]] = []
        self._held: set[int] = set()
        self._waiting_bytes = 0

    def adopt(self, grammar: str, states: Mapping[bytes, bytes]) -> None:
        size = sum(len(payload) + 150 for payload in states.values())
        self._cache.put(("adopted", grammar), dict(states), size)

    def take(self) -> dict[str, dict[bytes, bytes]]:
        waiting, self._waiting, self._held, self._waiting_bytes = self._waiting, [], set(), 0
        found: dict[str, dict[bytes, bytes]] = {}
        packed: dict[Piece, bytes] = {}
        for grammar, name, result in waiting:
            found.setdefault(grammar, {})[name] = _encode(result, packed)
        return found

    def scan(self, grammar: str, memo: Memo, frame: Frame, frontier: Nodes) -> Scan:
        """As the machine's. `memo` is the grammar's own, and tells what is new to it."""
        rule, place = frame
        place = rule.simplify(place)
        if (result := memo.get(key := (rule.serial, place, frontier, "discovered"))) is not None:
            return result
        name = digest_of((rule, place, blake2b(frontier, digest_size=16).digest()))
        payload = (self._cache.get(("adopted", grammar)) or {}).get(name)
        result = remembered((rule, place), frontier)
        if result is None and payload and (result := self._decode(payload)):
            self.adopted += 1
        elif result is None:
            result = scan((rule, place), frontier)
            self.computed += 1
        memo.put(key, result, len(result[1]), (*result[0], result[2], frontier))
        if self.record and not payload and self._waiting_bytes < _MOST_WAITING_BYTES:
            self._waiting.append((grammar, name, result))
            new = [piece for piece in result[0] if id(piece) not in self._held]
            self._held.update(map(id, new))
            self._waiting_bytes += _SCAN_BYTES + sum(map(len, new))
        return result

    def _decode(self, payload: bytes) -> Scan | None:
        """None unless it is well formed, since the compiled loops trust every node."""
        parts: list[Piece] = []
        try:
            while payload:
                is_bitset, length = struct.unpack_from("<?I", payload)
                packed, payload = payload[5 : 5 + length], payload[5 + length :]
                parts.append(self._piece(is_bitset, packed))
            *large, loose, past = parts
        except (ValueError, struct.error, zlib.error):
            return None
        is_sound = isinstance(loose, bytes) and isinstance(past, bytes)
        return (tuple(large), loose, past) if is_sound else None  # type: ignore[return-value]

    def _piece(self, is_bitset: bool, packed: bytes) -> Piece:
        key = "piece", self._trie.words, len(self._trie.labels), is_bitset, packed
        if (piece := self._cache.get(key)) is None:
            piece = zlib.decompressobj().decompress(packed, 8 * len(self._trie.labels))
            values = np.frombuffer(piece, np.int32)
            if is_bitset and len(values) == self._trie.words:
                piece = Bitset(values)
            elif is_bitset or not ((values >= 0) & (values < len(self._trie.labels))).all():
                raise ValueError
            self._cache.put(key, piece, len(piece) + len(packed))
        return piece


def _encode(result: Scan, packed: dict[Piece, bytes]) -> bytes:
    pieces = *result[0], result[1], result[2]
    for piece in pieces:
        if piece not in packed:
            is_bitset = isinstance(piece, Bitset)
            data = zlib.compress(piece.words.data if isinstance(piece, Bitset) else piece, 1)
            packed[piece] = struct.pack("<?I", is_bitset, len(data)) + data
    return b"".join([packed[piece] for piece in pieces])
