"""What a pod counts. Plain numbers, since a Prometheus counter costs more than a cached mask."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

BUCKETS = (
    *(0.00001, 0.000025, 0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005),
    *(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0),
)
"""Seconds: from a warm mask to a grammar at the limits."""


class Durations:
    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS) + 1)
        self.seconds = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS, seconds)] += 1
        self.seconds += seconds


@dataclass(slots=True)
class Stats:
    sessions: int = 0
    streams: int = 0
    masks: int = 0
    slow_calls: int = 0
    refusals: int = 0
    slot_writes: int = 0
    compiles: Durations = field(default_factory=Durations)
    calls: Durations = field(default_factory=Durations)
    collections: Durations = field(default_factory=Durations)
    redis_lookups: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By kind of entry and result."""
    redis_corrupt_entries: int = 0
    redis_errors: int = 0
