"""vLLM's `SamplingParams`, and the frontend's options that it stands for."""

from copy import deepcopy
from dataclasses import dataclass, fields
from enum import Enum
from typing import Annotated, Any, Self

from pydantic import Field

from replique.core.options import INT32_MAX
from replique.core.request import SAMPLING_OPTIONS
from replique.core.validation import check_range
from replique.errors import RequestError
from replique.frontend import LogprobOptions, Options
from replique.frontend.fields import Flag, Integer, join_path, to_list, wrap_string
from replique.frontend.options import TopCount

_REFUSED = {
    "prompt_logprob_token_ids": "is not supported; ask for prompt_logprobs",
    "trace_decode_token_ids": "is not supported; add them to the prompt, with prompt_logprobs",
    "extra_args": "is for plugins, and none is loaded",
}
"""Those that no HTTP request has. `Options` refuses the rest."""


class RequestOutputKind(Enum):
    """`LLM` returns whole outputs whichever is set, as vLLM's does."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(slots=True)
class StructuredOutputsParams:
    """One constraint on the output."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


@dataclass(slots=True)
class GuidedDecodingParams(StructuredOutputsParams):
    """Its name in earlier versions of vLLM. The backend has no effect."""

    backend: str | None = None


@dataclass(slots=True)
class SamplingParams:
    """vLLM's fields and defaults. A field may be changed between calls."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    watermarking: bool | None = None
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    prompt_logprob_token_ids: Any = None
    prompt_logprob_start: int | None = None
    logprob_token_ids: list[int] | None = None
    flat_logprobs: bool = False
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    stream_interval: int | None = None
    skip_clone: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    extra_args: dict[str, Any] | None = None
    bad_words: list[str] | None = None
    skip_reading_prefix_cache: bool | None = None
    thinking_token_budget: int | None = None
    repetition_detection: Any = None
    routed_experts_prompt_start: int = 0
    trace_decode_token_ids: list[int] | None = None
    # From earlier versions of vLLM.
    guided_decoding: StructuredOutputsParams | None = None
    truncate_prompt_tokens: int | None = None
    best_of: int | None = None
    use_beam_search: bool = False
    logits_processors: Any = None
    # Ours.
    finish_within_limit: bool = False

    def __post_init__(self) -> None:
        # Scripts append to these.
        self.stop = wrap_string([] if self.stop is None else to_list(self.stop))
        self.stop_token_ids = [] if self.stop_token_ids is None else to_list(self.stop_token_ids)
        LLMOptions.of(self)  # A mistake should not wait for the model to load.

    @classmethod
    def from_optional(cls, **values: Any) -> Self:
        """None takes a field's default, except that `max_tokens=None` is no limit."""
        return cls(**{k: v for k, v in values.items() if v is not None or k == "max_tokens"})

    def clone(self) -> Self:
        return deepcopy(self)


class LLMOptions(Options):
    """One `SamplingParams`, checked."""

    parses_reply = False  # vLLM's scripts read tool calls and reasoning from the text.

    logprobs: TopCount | None = None
    prompt_logprobs: TopCount | None = None
    prompt_logprob_start: Annotated[Integer, Field(ge=0, lt=2**31 - 1)] = 0
    detokenize: Flag = True

    @classmethod
    def of(cls, params: SamplingParams, path: str = "", **more: Any) -> Self:
        """`path` names `params` in errors. `more` are options from a call's other arguments."""
        if not isinstance(params, SamplingParams):
            raise RequestError(path, f"must be a SamplingParams, got {type(params).__name__}")
        values = _values(params, SamplingParams)
        for name, reason in _REFUSED.items():
            if to_list(values[name]):
                raise RequestError(join_path(path, name), reason)
        if params.best_of not in (None, 1, params.n):
            raise RequestError(join_path(path, "best_of"), "is not supported; use n and logprobs")
        if params.guided_decoding and params.structured_outputs:
            raise RequestError(join_path(path, "guided_decoding"), "give structured_outputs alone")
        constraint = params.structured_outputs or params.guided_decoding
        values |= {"guided_decoding": None, "structured_outputs": _constraint(constraint)}
        for name in ("logprobs", "prompt_logprobs"):
            values[name] = 1 if values[name] is True else values[name]
        for name in ("seed", "thinking_token_budget"):
            values[name] = None if values[name] == -1 else values[name]

        known = cls.names() | cls.unsupported.keys()
        options = cls.parse({k: v for k, v in values.items() if k in known} | more, path)
        if options.max_tokens:  # Scripts write sys.maxsize for no limit.
            options.max_tokens = min(options.max_tokens, INT32_MAX)
        options._check_ranges()
        if options.answer(path) is None and constraint is not None:
            raise RequestError(join_path(path, "structured_outputs"), "must hold one constraint")
        if options.max_tokens and options.truncate_prompt_tokens != -1:
            # Offline, vLLM ends a reply at the end of the context and does not refuse the limit.
            options._default_max_tokens, options.max_tokens = options.max_tokens, None
        return options

    @property
    def logprob_options(self) -> LogprobOptions:
        return LogprobOptions(self.logprobs, self.prompt_logprobs, self.prompt_logprob_start + 1)

    def _check_ranges(self) -> None:
        for name, rule in SAMPLING_OPTIONS.items():
            if isinstance(value := getattr(self, name), int | float) and value != rule.off:
                check_range(self.field_path(name), value, rule)


def _constraint(given: Any) -> Any:
    if not isinstance(given, StructuredOutputsParams):
        return given
    values = _values(given, StructuredOutputsParams)
    if hasattr(given.json, "model_json_schema"):  # A pydantic class.
        values["json"] = values["json"].model_json_schema()
    return values


def _values(params: Any, kind: type[Any]) -> dict[str, Any]:
    """Unlike `dataclasses.asdict`, this copies no schema."""
    return {each.name: getattr(params, each.name) for each in fields(kind)}
