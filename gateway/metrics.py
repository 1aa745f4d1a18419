"""The gateway's Prometheus metrics."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from replique.frontend import Completion, Delta
from replique.gateway.vllm_metrics import VllmMetrics
from replique.gateway.workers.fleet import Load
from replique.runtime.observability import LATENCY_BUCKETS


class GatewayMetrics:
    def __init__(self, registry: CollectorRegistry, model: str, load: Callable[[], Load]) -> None:
        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            name = f"replique_gateway_{name}_seconds"
            return Histogram(name, meaning, labels, registry=registry, buckets=LATENCY_BUCKETS)

        def total(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"replique_gateway_{name}_total", meaning, labels, registry=registry)

        self._vllm = VllmMetrics(registry, model, load)
        self.open_requests = Gauge(
            "replique_gateway_open_requests", "Requests being served.", registry=registry
        )
        self.requests = total("requests", "Requests by how they ended.", "route", "status")
        self.prompt_tokens = total("prompt_tokens", "Prompt tokens of accepted choices.")
        self._output_tokens = total("output_tokens", "Tokens generated.")
        self.duration = seconds("request_duration", "From arrival to the last byte.", "route")
        self._first_token = seconds(
            "time_to_first_token", "From arrival to a choice's first token."
        )
        self._between_tokens = seconds(
            "time_between_tokens", "A choice's wait for more tokens, divided by how many came."
        )

    def observer(self, completions: list[Completion], arrival: float) -> Callable[[Delta], None]:
        """Records one request's deltas as they come."""
        first: dict[int, float] = {}
        latest: dict[int, float] = {}
        vllm, submitted = self._vllm, time.monotonic() - arrival

        def observe(delta: Delta) -> None:
            choice, tokens, now = delta.choice, len(delta.token_ids), time.monotonic() - arrival
            if choice not in first:
                first[choice] = now
                vllm.record_prefill(completions[choice])
                vllm.first_token.observe(now)
                if tokens:
                    self._first_token.observe(now)
            elif tokens:
                vllm.inter_token.observe(now - latest[choice])
                self._between_tokens.observe((now - latest[choice]) / tokens)
            latest[choice] = now
            self._output_tokens.inc(tokens)
            vllm.generation_tokens.inc(tokens)
            if delta.finish_reason:
                vllm.record_finish(completions[choice], submitted, first[choice], now)

        return observe

    def record_reply(self, completions: list[Completion]) -> None:
        start = 0
        while start < len(completions):
            end = start + completions[start].options.n
            self._vllm.record_choices(completions[start:end])
            start = end
