"""One request's progress through the engine."""

from array import array
from dataclasses import dataclass, field

from replique.core.request import (
    FinishReason,
    GenerationRequest,
    TokenEvent,
    TokenLogprobs,
    WorkerInfo,
)
from replique.core.validation import output_limit
from replique.inference.masks.source import SessionMasks


@dataclass(slots=True, eq=False)
class Sequence:
    """There is no prefill or decode phase: `computed` chases `known`, and a sample extends it."""

    number: int
    """Unique in a worker. It also names the grammar session."""
    request: GenerationRequest
    tokens: "array[int]"
    """The prompt and the confirmed output."""
    prompt_length: int
    max_length: int
    stop_ids: frozenset[int]
    unscored: int
    """The first prompt position whose logprob is wanted and not yet planned."""

    computed: int = 0
    """Positions whose keys and values are written, or will be by a step already launched."""
    pending: int = 0
    """Tokens being sampled on the device, which the host has not seen."""
    draft: tuple[int, ...] = ()
    """A guess at what follows `tokens`."""
    finished: bool = False

    slot: int = -1
    """Its row in the device's tables while it runs."""
    pages: list[int] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)
    published: int = 0
    """How many leading pages the prefix cache has been told of."""
    cached_tokens: int | None = None

    masks: SessionMasks | None = None
    late: bool = False
    """Its mask missed a step, so it sits out until the mask is here."""
    steered: bool = False
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)

    @classmethod
    def start(cls, number: int, request: GenerationRequest, model: WorkerInfo) -> "Sequence":
        sampling, prompt_length = request.sampling, len(request.prompt_ids)
        tokens = array("i", list(request.prompt_ids))
        tokens.extend(list(request.resume_ids))
        ends = () if sampling.ignore_eos else model.eos_token_ids
        scores_prompt = sampling.prompt_logprobs is not None and not request.resume_ids
        return cls(
            number,
            request,
            tokens,
            prompt_length,
            max_length=prompt_length + output_limit(request, model.max_model_len),
            stop_ids=frozenset((*ends, *sampling.stop_token_ids)),
            unscored=sampling.prompt_logprobs_start if scores_prompt else prompt_length,
        )

    @property
    def known(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def reusable(self) -> int:
        """How many positions may come from the cache: all those whose logits are not needed."""
        scoring = self.unscored < self.prompt_length
        return (self.unscored if scoring else len(self.tokens)) - 1

    def extend(
        self, sampled: list[int], draft: tuple[int, ...], logprobs: list[TokenLogprobs]
    ) -> TokenEvent:
        """Take sampled tokens for as long as the draft they followed was right."""
        reason: FinishReason | None = None
        taken = 0
        for row, token in enumerate(sampled):
            self.tokens.append(token)
            taken += 1
            if self.masks is not None:
                self.steered |= self.masks.steered[row]
            if token in self.stop_ids and (self.masks is None or self.masks.complete[row]):
                reason = "stop"
            if reason or row == len(draft) or token != draft[row]:
                break
        if reason is None and len(self.tokens) == self.max_length:
            reason = "length"
        self.draft, self.masks = (), None

        prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, []
        return TokenEvent(
            self.request.request_id,
            token_ids=sampled[:taken],
            logprobs=logprobs[:taken],
            prompt_logprobs=prompt_logprobs,
            finish_reason=reason,
            cached_tokens=self.cached_tokens or 0,
            steered=self.steered,
        )


News = list[tuple[Sequence, TokenEvent]]
