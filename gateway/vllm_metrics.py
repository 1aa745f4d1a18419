"""Metrics with vLLM's names, labels, buckets and meanings, for routers and dashboards.

As in vLLM, each choice counts as a request. A gateway counts only its own, so sums over gateways
are right.
"""

from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from replique.frontend import Completion
from replique.gateway.workers.fleet import Load

_REQUEST_SECONDS = (
    *(0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60),
    *(120, 240, 480, 960, 1920, 7680),
)
_FIRST_TOKEN_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
    *(20, 40, 80, 160, 640, 2560),
)
_TOKEN_SECONDS = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
    *(20, 40, 80),
)
_TOKENS = (*(digit * 10**power for power in range(6) for digit in (1, 2, 5)), 10**6)
_CHOICES = (1, 2, 5, 10, 20)


class VllmMetrics:
    def __init__(self, registry: CollectorRegistry, model: str, load: Callable[[], Load]) -> None:
        labels = {"model_name": model, "engine": "0"}

        def metric(kind: Any, name: str, meaning: str, **options: Any) -> Any:
            family = kind(f"vllm:{name}", meaning, list(labels), registry=registry, **options)
            return family.labels(**labels)

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            metric(Gauge, name, meaning).set_function(read)

        def total(name: str, meaning: str) -> Counter:
            return metric(Counter, name, meaning)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return metric(Histogram, name, meaning, buckets=buckets)

        gauge("num_requests_running", "Requests in workers' batches.", lambda: load().running)
        gauge("num_requests_waiting", "Requests in workers' queues.", lambda: load().waiting)
        gauge("kv_cache_usage_perc", "From 0 to 1, over workers.", lambda: load().kv_cache_usage)

        self._prompt_totals = (
            total("prompt_tokens", "Prompt tokens, cached ones included."),
            total("prefix_cache_queries", "Prompt tokens looked up in the prefix cache."),
        )
        self._cached_totals = (
            total("prompt_tokens_cached", "Prompt tokens that were not computed."),
            total("prefix_cache_hits", "Prompt tokens found in the prefix cache."),
        )
        self.generation_tokens = total("generation_tokens", "Tokens generated.")
        finished = Counter(
            "vllm:request_success",
            "Requests that finished.",
            [*labels, "finished_reason"],
            registry=registry,
        )
        self._stopped = finished.labels(**labels, finished_reason="stop")
        self._cut_short = finished.labels(**labels, finished_reason="length")
        self._aborted = finished.labels(**labels, finished_reason="abort")

        self.first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN_SECONDS
        )
        self.inter_token = histogram(
            "inter_token_latency_seconds", "From one output to the next.", _TOKEN_SECONDS
        )
        self._per_token = histogram(
            "request_time_per_output_token_seconds", "A request's mean.", _TOKEN_SECONDS
        )
        self._end_to_end = histogram(
            "e2e_request_latency_seconds", "From arrival to the last token.", _REQUEST_SECONDS
        )
        self._queue = histogram(
            "request_queue_time_seconds", "In a worker's queue.", _REQUEST_SECONDS
        )
        self._prefill = histogram(
            "request_prefill_time_seconds", "From the queue to the first token.", _REQUEST_SECONDS
        )
        self._inference = histogram(
            "request_inference_time_seconds", "From the queue to the last token.", _REQUEST_SECONDS
        )
        self._decode = histogram(
            "request_decode_time_seconds", "From the first token to the last.", _REQUEST_SECONDS
        )
        self._prompt_length = histogram("request_prompt_tokens", "Prompt lengths.", _TOKENS)
        self._output_length = histogram("request_generation_tokens", "Output lengths.", _TOKENS)
        self._max_tokens = histogram("request_params_max_tokens", "Token limits.", _TOKENS)
        self._longest_output = histogram(
            "request_max_num_generation_tokens", "The longest of a prompt's choices.", _TOKENS
        )
        self._n = histogram("request_params_n", "Choices for each prompt.", _CHOICES)

    def record_prefill(self, completion: Completion) -> None:
        for total in self._prompt_totals:
            total.inc(len(completion.prompt_ids))
        for total in self._cached_totals:
            total.inc(completion.cached_tokens)

    def record_finish(
        self, completion: Completion, to_submit: float, to_first: float, to_last: float
    ) -> None:
        """Times are from the request's arrival: to submission, and to its first and last token."""
        is_cut_short = completion.finish_reason == "length" and not completion.pooled
        ended = self._aborted if completion.finish_reason == "abort" else self._stopped
        (self._cut_short if is_cut_short else ended).inc()
        tokens, decode = len(completion.token_ids), to_last - to_first
        self._end_to_end.observe(to_last)
        prefill = max(to_first - to_submit - completion.queue_seconds, 0)
        self._queue.observe(completion.queue_seconds)
        self._prefill.observe(prefill)
        self._inference.observe(prefill + decode)
        self._decode.observe(decode)
        self._per_token.observe(decode / (tokens - 1) if tokens > 1 else 0)
        self._prompt_length.observe(len(completion.prompt_ids))
        self._output_length.observe(tokens)
        if completion.sampling.max_tokens:
            self._max_tokens.observe(completion.sampling.max_tokens)

    def record_choices(self, choices: list[Completion]) -> None:
        """All of one prompt's, once they have finished."""
        self._n.observe(len(choices))
        self._longest_output.observe(max(len(each.token_ids) for each in choices))
