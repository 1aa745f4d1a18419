"""The gateway's Prometheus metrics."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from replique.frontend import Delta
from replique.runtime.observability import LATENCY_BUCKETS


class GatewayMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            name = f"replique_gateway_{name}_seconds"
            return Histogram(name, meaning, labels, registry=registry, buckets=LATENCY_BUCKETS)

        def total(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"replique_gateway_{name}_total", meaning, labels, registry=registry)

        self.open_requests = Gauge(
            "replique_gateway_open_requests", "Requests being served.", registry=registry
        )
        self.requests = total("requests", "Requests by how they ended.", "route", "status")
        self.prompt_tokens = total("prompt_tokens", "Prompt tokens of accepted choices.")
        self.output_tokens = total("output_tokens", "Tokens generated.")
        self.duration = seconds("request_duration", "From arrival to the last byte.", "route")
        self._first_token = seconds(
            "time_to_first_token", "From arrival to a choice's first token."
        )
        self._between_tokens = seconds(
            "time_between_tokens", "A choice's wait for more tokens, divided by how many came."
        )

    def token_timer(self, arrival: float) -> Callable[[Delta], None]:
        """The observer of one request's deltas."""
        latest: dict[int, float] = {}

        def observe(delta: Delta) -> None:
            if tokens := len(delta.token_ids):
                now = time.monotonic()
                if delta.choice in latest:
                    self._between_tokens.observe((now - latest[delta.choice]) / tokens)
                else:
                    self._first_token.observe(now - arrival)
                latest[delta.choice] = now
                self.output_tokens.inc(tokens)

        return observe
