"""What goes into a worker and what comes out: token ids, never text."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple, Protocol

from replique.core.adapters import UnknownAdapterError, adapter_fingerprint
from replique.core.constraints import GrammarSpec
from replique.core.control import ControlState
from replique.core.options import INT32_MAX, Option, Range, declarations
from replique.core.pooling import Pooler, PoolingParams
from replique.errors import RepliqueError

MAX_LOGPROBS = 128

FinishReason = Literal["stop", "length", "abort"]
"""A request is aborted by a pause or a sleep."""


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How one choice of one request picks its tokens, and when it ends.

    Request types, validation, model defaults and the proto's conversion all follow from these.
    """

    temperature: Annotated[float, Option(0, 1000, model_default=True)] = 1.0
    top_k: Annotated[int, Option(0, INT32_MAX, model_default=True, off=-1)] = 0
    """0 keeps every token."""
    top_p: Annotated[float, Option(0, 1, model_default=True)] = 1.0
    min_p: Annotated[float, Option(0, 1, model_default=True)] = 0.0
    seed: Annotated[int, Option(-(2**63), 2**63 - 1, aliases=("sampling_seed",))] = 0
    choice: Annotated[int, Range(0, INT32_MAX)] = 0
    """Which of a request's `n` choices this is. It keys the noise, with the seed and the prompt."""
    repetition_penalty: Annotated[float, Option(0.001, 1000, model_default=True)] = 1.0
    frequency_penalty: Annotated[float, Option(-2, 2)] = 0.0
    presence_penalty: Annotated[float, Option(-2, 2)] = 0.0
    logit_bias: Annotated[Mapping[int, float], Option(-100, 100, max_entries=2**15)] = field(
        default_factory=dict
    )
    max_tokens: Annotated[
        int | None,
        Option(
            0,
            INT32_MAX,
            aliases=("max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens"),
        ),
    ] = None
    """None means the rest of the context. Resumed tokens count. 0 only scores the prompt."""
    min_tokens: Annotated[int, Option(0, INT32_MAX, aliases=("min_new_tokens",))] = 0
    ignore_eos: Annotated[bool, Option()] = False
    stop_token_ids: Annotated[tuple[int, ...], Option(max_entries=1024)] = ()
    logprobs: Annotated[int | None, Range(0, MAX_LOGPROBS)] = None
    """Report each output token's logprob, and this many of the likeliest alternatives."""
    prompt_logprobs: Annotated[int | None, Range(0, MAX_LOGPROBS)] = None
    """The same for prompt tokens, from `prompt_logprobs_start` on."""
    prompt_logprobs_start: Annotated[int, Range(1, INT32_MAX)] = 1
    """At least 1, since nothing predicts the first token. Earlier pages may come from the cache."""
    processed_logprobs: Annotated[bool, Range()] = False
    """With `logprobs`: take them from the distribution that was sampled."""
    sampling_mask: Annotated[bool, Range()] = False
    """With `processed_logprobs`: report the tokens that the filters left."""


SAMPLING_FIELDS = declarations(SamplingParams)
SAMPLING_OPTIONS = {
    name: rule for name, (_, rule) in SAMPLING_FIELDS.items() if isinstance(rule, Option)
}


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """One sequence to generate. Workers with one fingerprint all give it the same bits."""

    request_id: str
    prompt_ids: Sequence[int]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    grammar: GrammarSpec | None = None
    resume_ids: Sequence[int] = ()
    """Output that another worker already produced. It is not reported again."""
    draft_ids: Sequence[int] = ()
    """A guess at the whole output, checked in one pass. It changes the speed, never the result."""
    cache_salt: str = ""
    """Only requests with the same salt share cached pages."""
    priority: int = 0
    """Lower is scheduled first. It changes the order, never the result."""
    pooling: PoolingParams | None = None
    """For a reward or embedding model, with `max_tokens` 0."""
    adapter: str = ""
    """The name of a loaded LoRA adapter. The request keeps what that is at its arrival."""


class TokenLogprobs(NamedTuple):
    """Log-probabilities at one position: by default, before masks, penalties and temperature."""

    token_id: int
    logprob: float
    top: Sequence[tuple[int, float]] = ()
    """(token id, logprob), likeliest first; ties go to the lower id."""
    rank: int | None = None
    """The token's place in that order over the whole vocabulary, from 1. Set for prompt tokens."""
    mask: bytes = b""
    """The tokens that it was drawn from, if asked for. See sampling_mask.py."""


@dataclass(slots=True)
class TokenEvent:
    """One request's progress.

    The first event has no tokens: it says that the request is accepted and its grammar compiled.
    The last has a `finish_reason` or an `error`.
    """

    request_id: str
    token_ids: Sequence[int] = ()
    """A token that ends the output with "stop" is included."""
    logprobs: Sequence[TokenLogprobs] = ()
    prompt_logprobs: Sequence[TokenLogprobs] = ()
    """All of them at once, in the event with the first output token (or the last event)."""
    finish_reason: FinishReason | None = None
    error: RepliqueError | None = None
    fingerprint: str = ""
    """The worker's, with any adapter. Set in the first event, and again when the weights change."""
    cached_tokens: int = 0
    """Prompt tokens found in the prefix cache. Set from the first output token on."""
    steered: bool = False
    """Whether `finish_within` has narrowed a mask so far."""
    warnings: Sequence[str] = ()
    """The schema keywords that were relaxed, each as "path: reason". Set in the first event."""
    queue_seconds: float = field(default=0.0, compare=False)
    """From reaching the worker to the first step. Set in the event with the first output token."""
    pooled: bytes = b""
    """A pooling request's result, as little-endian float32. Set in the last event."""


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    """What callers need to know of a loaded model."""

    fingerprint: str
    vocab_size: int
    max_model_len: int
    eos_token_ids: tuple[int, ...]
    pooler: Pooler | None = None
    """None if the model generates."""
    dtype: str = ""
    tp_size: int = 1
    control: ControlState = field(default_factory=ControlState)
    max_lora_rank: int = 0
    """0 if it takes no adapters."""
    max_loras: int = 0

    def fingerprint_for(self, adapter: str) -> str:
        """Of a new request with the adapter of that name, or with none."""
        if not adapter:
            return self.fingerprint
        if (loaded := self.control.adapter(adapter)) is None:
            raise UnknownAdapterError.of("model", adapter)
        return adapter_fingerprint(self.fingerprint, loaded.digest)


class TokenStream(Protocol):
    """Where tokens come from: a step loop in this process, or a pool of workers over gRPC."""

    def info(self) -> WorkerInfo:
        """Describe the model, or raise `UnavailableError` when no request can be served now."""
        ...

    def generate(self, request: GenerationRequest) -> AsyncGenerator[TokenEvent, None]:
        """Yield the request's events, raising an event's `error`. Closing it aborts the request."""
        ...
