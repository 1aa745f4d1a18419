"""A pod's Prometheus metrics, read from its counts when they are scraped."""

from collections.abc import Iterator
from itertools import accumulate, product

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from replique.grammar_service.admission import MemoryBudget
from replique.grammar_service.compiler_pool import CompilerPool
from replique.grammar_service.stats import BUCKETS, Durations, Stats

_PREFIX = "replique_grammar_"


class PodCollector(Collector):
    def __init__(
        self, stats: Stats, compilers: CompilerPool, cache_budget: int, budget: MemoryBudget
    ) -> None:
        self._budget = budget
        self._stats = stats
        self._compilers = compilers
        self._cache_budget = cache_budget

    def collect(self) -> Iterator[Metric]:
        stats, compilers = self._stats, self._compilers
        for name, meaning, value in (
            ("sessions", "Open sessions.", stats.sessions),
            ("session_bytes", "Memory reserved by open sessions.", self._budget.used),
            ("streams", "Connected workers.", stats.streams),
            ("vocabularies", "Vocabularies held.", len(compilers)),
            ("cache_bytes", "Memory held by cached grammars and masks.", compilers.cache.size),
            ("cache_budget_bytes", "The most that the cache may hold.", self._cache_budget),
        ):
            yield GaugeMetricFamily(_PREFIX + name, meaning, value)

        counts = compilers.counts()
        for name, meaning, value in (
            ("masks", "Masks answered.", stats.masks),
            ("slot_writes", "Masks sent whole, and not as a slot number.", stats.slot_writes),
            ("slow_calls", "Calls answered in the background, except opens.", stats.slow_calls),
            ("refusals", "Sessions ended by a grammar error.", stats.refusals),
            ("redis_reused_masks", "Parts of masks taken from Redis.", counts["masks_imported"]),
            ("redis_missed_masks", "Parts of masks that Redis lacked.", counts["masks_computed"]),
            ("redis_corrupt_entries", "Redis entries rejected.", stats.redis_corrupt_entries),
            ("redis_errors", "Redis calls that failed or timed out.", stats.redis_errors),
        ):
            yield CounterMetricFamily(_PREFIX + name, meaning, value)

        lookups = CounterMetricFamily(
            _PREFIX + "redis_lookups", "Entries looked for in Redis.", labels=("kind", "result")
        )
        for labels in product(("vocabulary", "grammar"), ("hit", "miss")):
            lookups.add_metric(labels, stats.redis_lookups[labels[0], labels[1]])
        yield lookups
        yield _histogram("compile_seconds", "Time to compile or refuse a grammar.", stats.compiles)
        yield _histogram("mask_seconds", "Time to advance a session and mask it.", stats.calls)
        yield _histogram("gc_seconds", "CPU time of one garbage collection.", stats.collections)


def _histogram(name: str, meaning: str, durations: Durations) -> Metric:
    bounds = (*map(str, BUCKETS), "+Inf")
    buckets = list(zip(bounds, accumulate(durations.counts), strict=True))
    return HistogramMetricFamily(_PREFIX + name, meaning, buckets, durations.seconds)
