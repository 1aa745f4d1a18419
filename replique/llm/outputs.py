"""Finished completions in the shape of vLLM's `RequestOutput`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from replique.core.request import TokenLogprobs
from replique.frontend import Completion, Frontend
from replique.frontend.spans import shared_fingerprint, spans_field
from replique.llm.sampling_params import LLMOptions
from replique.text.tokenizer import Tokenizer


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None
    """The token's place in the whole vocabulary, from 1."""
    decoded_token: str | None = None


PositionLogprobs = dict[int, Logprob]
"""By token id: first the token at this position, then the likeliest ones in order."""


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[PositionLogprobs] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    """The stop string or stop token of the request that ended it."""
    steered: bool = field(default=False, repr=False)
    """Ours: whether `finish_within_limit` shaped the output."""
    fingerprint_spans: list[dict[str, Any]] | None = field(default=None, repr=False)
    """Ours: which fingerprint made which tokens, if the request has no single one."""

    # vLLM's, which it leaves unset here or for features that are refused.
    lora_request = routed_experts = sampling_mask = spec_decode_metrics = weight_versions = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool = True
    num_cached_tokens: int | None = field(default=None, compare=False)
    lora_request: Any = field(default=None, compare=False)
    # Ours.
    seed: int | None = None
    """Give it back to get the same outputs from any model with this fingerprint."""
    system_fingerprint: str | None = ""
    """None if the weights changed while it ran."""
    warnings: list[str] = field(default_factory=list)

    # vLLM's, for features that are refused or off by default.
    metrics = encoder_prompt = encoder_prompt_token_ids = None
    prompt_token_id_logprobs = num_cache_creation_tokens = None
    kv_transfer_params = ec_transfer_params = None


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    """One prompt with its `n` completions."""

    prompt: str | None
    options: LLMOptions
    completions: Sequence[Completion]
    frontend: Frontend
    lora_request: Any

    def output(self, request_id: str, tokenizer: Tokenizer) -> RequestOutput:
        def decode(token_id: int) -> str | None:
            data = tokenizer.decode_token_with_controls(token_id)
            return data.decode(errors="replace") if self.options.detokenize else None

        first, fingerprint = self.completions[0], shared_fingerprint(self.completions)
        prompt_logprobs = None
        if self.options.prompt_logprobs is not None:
            scored = [_position(entry, decode) for entry in first.prompt_logprobs]
            prompt_logprobs = [*[None] * (len(first.prompt_ids) - len(scored)), *scored]
        choices = [self._choice(index, each, decode) for index, each in enumerate(self.completions)]
        if fingerprint is None:
            for choice, completion in zip(choices, self.completions, strict=True):
                choice.fingerprint_spans = spans_field(completion)["fingerprint_spans"]
        return RequestOutput(
            request_id,
            self.prompt,
            list(first.prompt_ids),
            prompt_logprobs,
            choices,
            num_cached_tokens=first.cached_tokens,
            lora_request=self.lora_request,
            seed=first.seed,
            system_fingerprint=fingerprint,
            warnings=list(first.warnings),
        )

    def _choice(
        self, index: int, completion: Completion, decode: Callable[[int], str | None]
    ) -> CompletionOutput:
        total, logprobs = None, None
        if self.options.logprobs is not None:
            logprobs = [_position(entry, decode) for entry in completion.logprobs]
            total = 0.0
            for entry in completion.logprobs:  # `sum` rounds differently from Python 3.12 on.
                total += entry.logprob
        stop = completion.stop
        was_asked_for = isinstance(stop, str) or stop in completion.sampling.stop_token_ids
        return CompletionOutput(
            index,
            completion.text if self.options.detokenize else "",
            list(completion.token_ids),
            total,
            logprobs,
            completion.finish_reason,
            stop if was_asked_for else None,
            completion.steered,
        )


def _position(entry: TokenLogprobs, decode: Callable[[int], str | None]) -> PositionLogprobs:
    logprobs = {entry.token_id: Logprob(entry.logprob, entry.rank, decode(entry.token_id))}
    for rank, (token_id, logprob) in enumerate(entry.top, 1):
        logprobs[token_id] = Logprob(logprob, rank, decode(token_id))
    return logprobs
