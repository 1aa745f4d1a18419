"""Exports one pod's cached scans and imports those of others, so that pods share their work."""

import struct
import zlib
from collections.abc import Mapping
from hashlib import blake2b

import numpy as np

from replique.grammar_service.compiler.cache import Cache, Memo
from replique.grammar_service.compiler.digests import digest_of
from replique.grammar_service.compiler.frames.machine import Scan, cached_scan, scan
from replique.grammar_service.compiler.frames.rule import Frame
from replique.grammar_service.compiler.tokens.sets import Bitset, TokenSet
from replique.grammar_service.compiler.tokens.trie import Nodes, Trie

_MAX_WAITING_BYTES = 4 << 20
_SCAN_BYTES = 400


class ScanExchange:
    """Within a grammar, a scan is named by a digest of its frame and its frontier."""

    def __init__(self, trie: Trie, cache: Cache, record: bool) -> None:
        self.record = record
        self.computed = self.imported = 0
        self._trie = trie
        self._cache = cache
        self._waiting: list[tuple[str, bytes, Scan]] = []
        self._held: set[int] = set()
        self._waiting_bytes = 0

    def import_scans(self, grammar: str, states: Mapping[bytes, bytes]) -> None:
        size = sum(len(payload) + 150 for payload in states.values())
        self._cache.put(("adopted", grammar), dict(states), size)

    def take(self) -> dict[str, dict[bytes, bytes]]:
        waiting, self._waiting, self._held, self._waiting_bytes = self._waiting, [], set(), 0
        found: dict[str, dict[bytes, bytes]] = {}
        packed: dict[TokenSet, bytes] = {}
        for grammar, name, result in waiting:
            found.setdefault(grammar, {})[name] = _encode(result, packed)
        return found

    def scan(self, grammar: str, memo: Memo, frame: Frame, frontier: Nodes) -> Scan:
        """Like `machine.scan`, but it tries imported scans first and records new ones.

        `memo` is the grammar's own, so a scan of a shared rule is recorded once for each grammar.
        """
        rule, position = frame
        position = rule.simplify(position)
        if (result := memo.get(key := (rule.serial, position, frontier, "discovered"))) is not None:
            return result
        name = digest_of((rule, position, blake2b(frontier, digest_size=16).digest()))
        payload = (self._cache.get(("adopted", grammar)) or {}).get(name)
        result = cached_scan((rule, position), frontier)
        if result is None and payload and (result := self._decode(payload)):
            self.imported += 1
        elif result is None:
            result = scan((rule, position), frontier)
            self.computed += 1
        memo.put(key, result, len(result[1]), (*result[0], result[2], frontier))
        if self.record and not payload and self._waiting_bytes < _MAX_WAITING_BYTES:
            self._waiting.append((grammar, name, result))
            new = [token_set for token_set in result[0] if id(token_set) not in self._held]
            self._held.update(map(id, new))
            self._waiting_bytes += _SCAN_BYTES + sum(map(len, new))
        return result

    def _decode(self, payload: bytes) -> Scan | None:
        """None if the payload is malformed. The numba loops do not check node indices."""
        parts: list[TokenSet] = []
        try:
            while payload:
                is_bitset, length = struct.unpack_from("<?I", payload)
                packed, payload = payload[5 : 5 + length], payload[5 + length :]
                parts.append(self._token_set(is_bitset, packed))
            *shared, inline, past = parts
        except (ValueError, struct.error, zlib.error):
            return None
        is_sound = isinstance(inline, bytes) and isinstance(past, bytes)
        return (tuple(shared), inline, past) if is_sound else None  # type: ignore[return-value]

    def _token_set(self, is_bitset: bool, packed: bytes) -> TokenSet:
        key = "piece", self._trie.mask_words, len(self._trie.labels), is_bitset, packed
        if (token_set := self._cache.get(key)) is None:
            token_set = zlib.decompressobj().decompress(packed, 8 * len(self._trie.labels))
            values = np.frombuffer(token_set, np.int32)
            if is_bitset and len(values) == self._trie.mask_words:
                token_set = Bitset(values)
            elif is_bitset or not ((values >= 0) & (values < len(self._trie.labels))).all():
                raise ValueError
            self._cache.put(key, token_set, len(token_set) + len(packed))
        return token_set


def _encode(result: Scan, packed: dict[TokenSet, bytes]) -> bytes:
    token_sets = *result[0], result[1], result[2]
    for token_set in token_sets:
        if token_set not in packed:
            is_bitset = isinstance(token_set, Bitset)
            data = zlib.compress(
                token_set.words.data if isinstance(token_set, Bitset) else token_set, 1
            )
            packed[token_set] = struct.pack("<?I", is_bitset, len(data)) + data
    return b"".join([packed[token_set] for token_set in token_sets])
