"""A pod's compilers: one for each vocabulary, on one cache, sharing their work through Redis."""

import asyncio
import contextlib
import logging
import threading
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor, wait

from replique.core.constraints import GrammarSpec
from replique.core.vocabulary import Vocabulary
from replique.errors import RequestError, UnavailableError
from replique.grammar_service.compiler import Cache, GrammarCompiler
from replique.grammar_service.config import GrammarServiceConfig
from replique.grammar_service.stats import Stats
from replique.grammar_service.store import RedisStore
from replique.grammar_service.warmup import prime

_PUBLISH_SECONDS = 0.5
_FETCH_WAIT_SECONDS = 0.02
"""How long a new grammar waits for its masks from Redis. Late ones are still used."""
_VOCABULARY_WAIT_SECONDS = 3.0
_MAX_FETCHES = 32
_TOKEN_BYTES, _NODE_BYTES = 100, 60
"""A trie's memory, for each token and at most for each of their bytes."""

logger = logging.getLogger(__name__)


class CompilerPool:
    def __init__(self, config: GrammarServiceConfig, stats: Stats) -> None:
        self.cache = Cache(config.limits.cache_bytes)
        self._config = config
        self._compilers: dict[str, GrammarCompiler] = {}
        self._users: Counter[str] = Counter()
        self._building = asyncio.Lock()
        self._retired_counts: Counter[str] = Counter()
        url = config.redis_url
        self._store = RedisStore(url, config.redis_ttl, stats) if url else None
        self._redis_threads = ThreadPoolExecutor(2, "redis")
        self._fetches = threading.Semaphore(_MAX_FETCHES)

    def __len__(self) -> int:
        return len(self._compilers)

    def counts(self) -> Counter[str]:
        """The `CompilerStats` of every compiler so far, added up."""
        return sum(map(_counts, list(self._compilers.values())), self._retired_counts)

    @contextlib.asynccontextmanager
    async def compiler(
        self, digest: str, ask_worker: Callable[[], Awaitable[Vocabulary]]
    ) -> AsyncIterator[GrammarCompiler]:
        """Hold a vocabulary's compiler. A new vocabulary comes from Redis, or else the worker."""
        self._users[digest] += 1
        try:
            if digest not in self._compilers:
                vocabulary = await self._find_vocabulary(digest, ask_worker)
                # If this worker gives up, the next still finds the compiler built.
                await asyncio.shield(self._build(vocabulary))
            yield self._compilers[digest]
        finally:
            self._users -= Counter([digest])

    def prefetch(self, compiler: GrammarCompiler, spec: GrammarSpec) -> None:
        """Load other pods' masks for a grammar that is new to this one. Blocks briefly."""
        store = self._store
        if store is None or store.is_backing_off() or not self._fetches.acquire(blocking=False):
            return

        def fetch() -> None:
            try:
                if compiler.cached(spec) is None:
                    key = compiler.grammar_key(spec)
                    if states := store.load_states(key):
                        compiler.import_scans(key, states)
            finally:
                self._fetches.release()

        wait([self._redis_threads.submit(fetch)], _FETCH_WAIT_SECONDS)

    async def keep_publishing(self) -> None:
        while self._store is not None:
            await asyncio.sleep(_PUBLISH_SECONDS)
            await asyncio.to_thread(self._publish)

    def close(self) -> None:
        """Publish the masks that Redis does not have yet. Blocks."""
        self._redis_threads.shutdown(cancel_futures=True)
        if self._store is not None:
            self._publish()
            self._store.close()

    def _publish(self) -> None:
        if self._store is not None and not self._store.is_backing_off():
            for compiler in list(self._compilers.values()):
                self._store.save_states(compiler.export_scans())

    async def _find_vocabulary(
        self, digest: str, ask_worker: Callable[[], Awaitable[Vocabulary]]
    ) -> Vocabulary:
        if self._store is not None:
            loading = self._redis_threads.submit(self._store.load_vocabulary, digest)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_VOCABULARY_WAIT_SECONDS):
                    if stored := await asyncio.wrap_future(loading):
                        return stored
        vocabulary = await ask_worker()
        if await asyncio.to_thread(lambda: vocabulary.digest) != digest:
            raise RequestError("vocabulary", "does not have the digest that the hello gave")
        if self._store is not None:
            self._redis_threads.submit(self._store.save_vocabulary, vocabulary)
        return vocabulary

    async def _build(self, vocabulary: Vocabulary) -> None:
        async with self._building:
            if vocabulary.digest in self._compilers:
                return
            self._make_room()
            self._compilers[vocabulary.digest] = await asyncio.to_thread(self._make, vocabulary)
        facts = {"digest": vocabulary.digest, "tokens": len(vocabulary)}
        logger.info("vocabulary learnt", extra=facts)

    def _make(self, vocabulary: Vocabulary) -> GrammarCompiler:
        record = self._store is not None
        compiler = GrammarCompiler(vocabulary, self._config.limits, self.cache, record)
        prime(compiler)
        return compiler

    def _make_room(self) -> None:
        if len(self._compilers) < self._config.max_vocabularies:
            return
        unused = next((digest for digest in self._compilers if not self._users[digest]), None)
        if unused is None:
            raise UnavailableError(
                f"the pod already serves {len(self._compilers)} vocabularies; "
                "raise its --grammar-max-vocabularies"
            )
        retired = self._compilers.pop(unused)
        self._retired_counts += _counts(retired)
        # Its cached grammars keep its trie alive. They are all evicted before this entry is.
        tokens = retired.vocabulary.tokens
        self.cache.put(
            object(), None, _TOKEN_BYTES * len(tokens) + _NODE_BYTES * sum(map(len, tokens))
        )


def _counts(compiler: GrammarCompiler) -> Counter[str]:
    stats = compiler.stats()
    return Counter(masks_computed=stats.masks_computed, masks_imported=stats.masks_imported)
