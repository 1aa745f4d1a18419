"""One request's progress through the engine."""

import time
from array import array
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from replique.core.adapters import adapter_fingerprint
from replique.core.request import GenerationRequest, TokenEvent, TokenLogprobs, WorkerInfo
from replique.core.shared import id_bytes, once
from replique.core.validation import output_limit
from replique.inference.scheduling.plan import AdapterContent, Piece, Sampled


@dataclass(slots=True, eq=False)
class Sequence:
    """Only the scheduler changes one.

    There is no prefill or decode phase: each step computes some of the `known` tokens that are not
    yet `computed`, and once all are, samples another.
    """

    number: int
    """Unique in a worker. It also names the grammar session."""
    request: GenerationRequest
    tokens: "array[int]"
    """The prompt and the confirmed output. Until `first_admitted`, other choices may share it."""
    prompt_length: int
    max_length: int
    stop_ids: frozenset[int]
    unscored: int
    """The first prompt position whose logprob is wanted and not yet planned."""
    scored_end: int
    adapter: AdapterContent | None = None
    """What the request's name for it meant at its arrival."""

    computed: int = 0
    """Positions whose keys and values are written, or will be by a step already launched."""
    pending: int = 0
    """Tokens being sampled on the device, which the host has not seen."""
    steady_until: int = 0
    """Up to this length it can decode with no change to its pages."""
    finished: bool = False

    slot: int = -1
    """Its row in the device's tables while it runs."""
    cached_tokens: int | None = None
    arrival: float = field(default_factory=time.monotonic)
    queue_seconds: float = 0.0
    """Until its first event has reported it."""
    steered: bool = False
    """Whether `finish_within_limit` has narrowed any of its masks."""
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)

    @classmethod
    def start(cls, number: int, request: GenerationRequest, model: WorkerInfo) -> "Sequence":
        sampling, prompt_length = request.sampling, len(request.prompt_ids)
        tokens = once(_as_array, request.prompt_ids)
        if request.resume_ids:
            tokens = tokens + _as_array(request.resume_ids)
        ends = () if sampling.ignore_eos else model.eos_token_ids
        scores_prompt = sampling.prompt_logprobs is not None and not request.resume_ids
        return cls(
            number,
            request,
            tokens,
            prompt_length,
            max_length=prompt_length + output_limit(request, model.max_model_len),
            stop_ids=once(_union, sampling.stop_token_ids, ends),
            unscored=sampling.prompt_logprobs_start if scores_prompt else prompt_length,
            scored_end=prompt_length,
        )

    @property
    def known(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def has_work(self) -> bool:
        if self.pending:  # The last token of all is never fed back.
            return self.known < self.max_length
        return self.computed < len(self.tokens)

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def reusable(self) -> int:
        """How many positions may come from the cache: all those whose logits are not needed."""
        scoring = self.unscored < self.scored_end
        return (self.unscored if scoring else len(self.tokens)) - 1

    def first_admitted(self, cached: int) -> None:
        self.tokens = self.tokens[:]
        self.cached_tokens = min(cached, self.prompt_length)
        self.queue_seconds = time.monotonic() - self.arrival

    def take_scores(self, piece: Piece, sampled: Sampled) -> None:
        self.prompt_logprobs += sampled.prompt_logprobs[self.number]

    def forget_results(self) -> None:
        """Drop what it has gathered and not reported, since other weights made it."""
        if self.prompt_logprobs:
            self.prompt_logprobs, self.unscored = [], self.request.sampling.prompt_logprobs_start

    def fingerprint(self, of_worker: str) -> str:
        return adapter_fingerprint(of_worker, self.adapter.digest) if self.adapter else of_worker

    def aborted(self, fingerprint: str) -> TokenEvent:
        """Its last event, which may also be its first."""
        return TokenEvent(
            self.request.request_id,
            finish_reason="abort",
            fingerprint=self.fingerprint(fingerprint),
            steered=self.steered,
        )

    def extend(self, sampled: Sampled, draft: tuple[int, ...]) -> TokenEvent:
        """Take sampled tokens for as long as the draft they followed was right."""
        number = self.number
        tokens, masks = sampled.tokens.get(number, ()), sampled.masks.get(number)
        event, taken = TokenEvent(self.request.request_id, tokens), 0
        for token in tokens:
            self.tokens.append(token)
            if masks is not None:
                event.steered = self.steered = self.steered or masks.steered[taken]
            if token in self.stop_ids and (masks is None or masks.complete[taken]):
                event.finish_reason = "stop"
            taken += 1
            if draft and (event.finish_reason or taken > len(draft) or token != draft[taken - 1]):
                event.token_ids = tokens[:taken]
                break
        if len(self.tokens) == self.max_length:
            event.finish_reason = event.finish_reason or "length"

        event.cached_tokens = self.cached_tokens or 0
        if self.queue_seconds:
            event.queue_seconds, self.queue_seconds = self.queue_seconds, 0.0
        if number in sampled.logprobs:
            event.logprobs = sampled.logprobs[number][:taken]
        if self.prompt_logprobs:
            event.prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, []
        return event


StepEvents = list[tuple[Sequence, TokenEvent]]


def _as_array(token_ids: Collection[int]) -> "array[int]":
    return array("i", id_bytes(token_ids))  # Valid ids have the same bytes, signed or not.


def _union(*token_ids: Iterable[int]) -> frozenset[int]:
    return frozenset().union(*token_ids)
