"""What pods share through Redis. docs/grammar-service.md describes the entries.

Nothing here raises, and nothing read is used unless its checksum holds: Redis saves time, and
cannot change a mask by being down, slow, flushed or corrupt.
"""

import contextlib
import hashlib
import logging
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import redis
from google.protobuf.message import DecodeError
from redis.backoff import NoBackoff
from redis.retry import Retry

from replique.core.vocabulary import Vocabulary
from replique.errors import RequestError, StartupError
from replique.grammar_service.stats import Stats
from replique.proto import grammar_pb2 as messages
from replique.proto.grammar_conversions import vocabulary_from_message, vocabulary_to_message

FORMAT_VERSION = 1
MAX_STATES = 1024
"""A grammar's entry stops growing here, which keeps its fetch short."""

_CHECKSUM_BYTES = 16
_TIMEOUT_SECONDS = 1.0
_BACKOFF_SECONDS = 2.0

logger = logging.getLogger(__name__)


class RedisStore:
    """Blocks, so keep it off the event loop. Safe from several threads."""

    def __init__(self, url: str, ttl: float, stats: Stats) -> None:
        self._ttl = max(1, math.ceil(ttl))
        self._stats = stats
        self._backoff_until = 0.0
        self._failing = False
        try:
            self._redis: Any = redis.Redis.from_url(
                url,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                # Retry once on a new connection, since Redis may have restarted.
                retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
            )
            pool = self._redis.connection_pool
            pool.connection_kwargs["decode_responses"] = False
            pool.connection_class(**pool.connection_kwargs)  # Checks the options; opens nothing.
        except (ValueError, TypeError, redis.RedisError):
            # The library's message may quote the password.
            raise StartupError(
                "The Redis URL is not valid; write redis://:PASSWORD@HOST:PORT, or rediss:// for "
                "TLS, and percent-encode the password."
            ) from None

    def is_backing_off(self) -> bool:
        """After an error, no call goes to Redis for a while."""
        return time.monotonic() < self._backoff_until

    def load_vocabulary(self, digest: str) -> Vocabulary | None:
        key, vocabulary = _key("vocabulary", digest), None
        if not self.is_backing_off():
            with self._guard(key):
                stored = self._redis.getex(key, ex=self._ttl)
                if stored is not None:
                    vocabulary = _read_vocabulary(_verify_checksum(key, b"", stored), digest)
                    self._stats.redis_corrupt_entries += vocabulary is None
                self._stats.redis_lookups["vocabulary", "hit" if vocabulary else "miss"] += 1
        return vocabulary

    def save_vocabulary(self, vocabulary: Vocabulary) -> None:
        if not self.is_backing_off():
            key = _key("vocabulary", vocabulary.digest)
            payload = vocabulary_to_message(vocabulary).SerializeToString()
            with self._guard(key):
                self._redis.set(key, _add_checksum(key, b"", payload), ex=self._ttl)

    def load_states(self, grammar: str) -> dict[bytes, bytes]:
        """The masks that any pod has found in a grammar, by state."""
        key, states = _key("grammar", grammar), {}
        if not self.is_backing_off():
            with self._guard(key):
                pipeline = self._redis.pipeline(transaction=False)
                entries, _ = _execute(pipeline.hgetall(key).expire(key, self._ttl))
                for state, stored in entries.items():
                    if (mask := _verify_checksum(key, state, stored)) is not None:
                        states[state] = mask
                if corrupt := entries.keys() - states.keys():
                    self._stats.redis_corrupt_entries += len(corrupt)
                    self._redis.hdel(key, *corrupt)
                self._stats.redis_lookups["grammar", "hit" if states else "miss"] += 1
        return states

    def save_states(self, grammars: Mapping[str, Mapping[bytes, bytes]]) -> None:
        if not grammars or self.is_backing_off():
            return
        keys = [_key("grammar", grammar) for grammar in grammars]
        with self._guard():
            pipeline = self._redis.pipeline(transaction=False)
            for key in keys:
                pipeline.hlen(key)
            sizes = pipeline.execute(raise_on_error=False)
            for key, size, states in zip(keys, sizes, grammars.values(), strict=True):
                if _is_wrong_type(size):
                    pipeline.delete(key)
                room = MAX_STATES - size if isinstance(size, int) else MAX_STATES
                if kept := list(states)[: max(0, room)]:
                    stored = {state: _add_checksum(key, state, states[state]) for state in kept}
                    pipeline.hset(key, mapping=stored)
                pipeline.expire(key, self._ttl)
            _execute(pipeline)

    def close(self) -> None:
        self._redis.close()

    @contextlib.contextmanager
    def _guard(self, key: bytes | None = None) -> Iterator[None]:
        """Count and swallow any error. A `key` of the wrong type is replaced by the next save."""
        try:
            yield
        except Exception as error:
            if key is not None and _is_wrong_type(error):
                self._stats.redis_corrupt_entries += 1
                return
            self._stats.redis_errors += 1
            self._backoff_until = time.monotonic() + _BACKOFF_SECONDS
            if not self._failing:
                self._failing = True
                logger.warning("Redis failed; going on without it", extra={"reason": str(error)})
        else:
            if self._failing:
                self._failing = False
                logger.info("Redis answers again")


def _execute(pipeline: Any) -> list[Any]:
    """The client's own error would quote the failed command, and so part of a grammar."""
    replies = pipeline.execute(raise_on_error=False)
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


def _key(kind: str, name: str) -> bytes:
    return f"replique:{FORMAT_VERSION}:{kind}:{name}".encode()


def _add_checksum(key: bytes, field: bytes, payload: bytes) -> bytes:
    """The checksum covers the key and the field too, so a valid entry in the wrong place fails."""
    checksum = hashlib.sha256(b"%d %d %s%s" % (len(key), len(field), key, field))
    checksum.update(payload)
    return checksum.digest()[:_CHECKSUM_BYTES] + payload


def _verify_checksum(key: bytes, field: bytes, stored: bytes) -> bytes | None:
    payload = stored[_CHECKSUM_BYTES:]
    return payload if _add_checksum(key, field, payload) == stored else None


def _read_vocabulary(payload: bytes | None, digest: str) -> Vocabulary | None:
    try:
        vocabulary = vocabulary_from_message(messages.Vocabulary.FromString(payload or b""))
    except (DecodeError, RequestError):
        return None
    return vocabulary if vocabulary.digest == digest else None


def _is_wrong_type(reply: object) -> bool:
    """Redis's protocol gives an error's code as its first word. The client has no type for this."""
    return isinstance(reply, redis.ResponseError) and str(reply).startswith("WRONGTYPE ")
