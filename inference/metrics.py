"""A worker's Prometheus metrics, read from its counters when scraped, so a step pays nothing."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

if TYPE_CHECKING:
    from replique.inference.worker import Worker

_COUNTERS = {
    "prompt_tokens": "Prompt tokens received.",
    "cached_tokens": "Prompt tokens found in the prefix cache.",
    "output_tokens": "Tokens generated.",
    "preemptions": "Times that a request gave up its pages, to be recomputed later.",
    "drafted_tokens": "Tokens guessed ahead.",
    "accepted_tokens": "Guessed tokens that were right.",
    "late_masks": "Times that a request sat steps out because its mask was late.",
    "steps": "Steps of the loop.",
}


class WorkerMetrics(Collector):
    def __init__(self, worker: "Worker") -> None:
        self._worker = worker

    def collect(self) -> Iterator[Metric]:
        stats = self._worker.stats()
        usage = stats.pages_used / stats.pages_total
        for name, description, value in (
            ("running_requests", "Requests in the batch.", stats.running),
            ("waiting_requests", "Requests waiting for a place in the batch.", stats.waiting),
            ("kv_cache_used_pages", "Pages that requests hold.", stats.pages_used),
            ("kv_cache_usage_ratio", "The share of pages that requests hold.", usage),
            ("stalled_seconds", "Time with work and no finished step.", self._worker.stalled_for()),
            ("masks_available", "1 if a grammar pod is reachable.", self._worker.masks_available()),
        ):
            yield GaugeMetricFamily(f"replique_worker_{name}", description, value)
        for name, description in _COUNTERS.items():
            yield CounterMetricFamily(f"replique_worker_{name}", description, getattr(stats, name))
