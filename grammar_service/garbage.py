"""Chooses when to collect all garbage, since that stops every session while it walks the cache."""

import asyncio
import gc
import time

from replique.grammar_service.scheduler import JobScheduler

_OBJECT_BYTES = 100
_NEVER = 2**31 - 1
_POLL_SECONDS = 0.1
_MAX_DELAY_SECONDS = 2.0


async def keep_collecting(scheduler: JobScheduler, cache_bytes: int) -> None:
    """Collect after new objects worth a fifth of the cache, and between compilations if possible.

    Left alone, Python would do so several times within one large compilation.
    """
    gc.freeze()  # What exists at start-up is never freed, so no collection need visit it.
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    due = max(old, cache_bytes // 5 // (_OBJECT_BYTES * young * middle))
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        if gc.get_count()[2] >= due:
            deadline = time.monotonic() + _MAX_DELAY_SECONDS
            while scheduler.is_busy() and time.monotonic() < deadline:
                await asyncio.sleep(_POLL_SECONDS)
            gc.collect()
