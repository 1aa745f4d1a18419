"""Garbage collection in short pauses: whatever survives one collection is frozen.

A collection stops every session while it visits objects, and a full cache has millions. Frozen
objects are never visited again, but reference counting still frees them. So the compiler breaks
its own reference cycles, and a collection of everything is only a last resort against leaks.
"""

import asyncio
import gc
import logging
import time

import psutil

from replique.grammar_service.stats import Stats

_THRESHOLDS = (700, 10, 2)
"""Python then starts a collection, and we freeze its survivors, after about 25,000 new objects."""
_PERIOD_SECONDS = 0.05
"""Python counts new objects minus freed ones, so with a full cache it may never start one."""

logger = logging.getLogger(__name__)


def collect_in_short_pauses(stats: Stats) -> None:
    """For the whole process, from now on."""
    began = 0.0

    def on_collection(phase: str, facts: dict[str, int]) -> None:
        nonlocal began
        if phase == "start":
            began = time.thread_time()
            return
        stats.collections.add(time.thread_time() - began)
        if facts["generation"] == 2:
            gc.freeze()

    gc.collect()
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)
    gc.callbacks.append(on_collection)


async def keep_collecting(allowance: int) -> None:
    """Collect everything only once the process has grown by more than `allowance` bytes."""
    process = psutil.Process()
    ceiling = process.memory_info().rss + allowance
    while True:
        await asyncio.sleep(_PERIOD_SECONDS)
        gc.collect()
        if (size := process.memory_info().rss) > ceiling:
            gc.unfreeze()
            facts = {"resident_bytes": size, "objects_freed": gc.collect()}
            logger.warning("memory is past its limits; collected everything", extra=facts)
            # Freed memory is reused, but seldom goes back to the system.
            ceiling = size + allowance // 8
