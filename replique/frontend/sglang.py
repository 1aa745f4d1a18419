"""SGLang's request and result shapes, which /generate and `Engine` share."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Annotated, Any, Protocol, Self, TypeVar

from pydantic import BeforeValidator, Field, PlainValidator, PrivateAttr

from replique.core.request import TokenLogprobs
from replique.core.shared import once
from replique.errors import RequestError
from replique.frontend.completion import Completion
from replique.frontend.fields import (
    Fields,
    Flag,
    Integer,
    Text,
    check_names,
    join_path,
    prompt_id_lists,
    to_list,
    wrap_string,
)
from replique.frontend.foreign import HARMLESS, REFUSED
from replique.frontend.frontend import Frontend, Prompt
from replique.frontend.options import CACHE_SALT_NAMES, CacheSalt, LogprobOptions, Options, TopCount
from replique.frontend.spans import fingerprint_fields

DEFAULT_MAX_NEW_TOKENS = 128
MAX_RID_LENGTH = 1024

_UNSUPPORTED = {**REFUSED, "tools": "are for /v1/chat/completions"}


class TripleWriter(Protocol):
    """Gives a prompt's (logprob, id, text) entries in a form that is only fit to be encoded."""

    def triples(self, entries: Sequence[TokenLogprobs], has_text: bool) -> list[Any]: ...

    def top_triples(self, entries: Sequence[TokenLogprobs], has_text: bool) -> list[Any]: ...


class SamplingOptions(Options):
    """A `sampling_params` dict. An unknown name is an error, as it is in SGLang."""

    @classmethod
    def parse(cls, value: Any, path: str = "") -> Self:
        options = super().parse(value, path)
        for name in value.keys() - cls.names() - REFUSED.keys() - HARMLESS:
            if value[name] is not None:
                raise RequestError(join_path(path, str(name)), "is not a known option")
        # An explicit None asks for the rest of the context.
        options._default_max_tokens = None if "max_new_tokens" in value else DEFAULT_MAX_NEW_TOKENS
        return options


def _one_or_more(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


_Value = TypeVar("_Value")
_Each = Annotated[list[_Value], Field(fail_fast=True), BeforeValidator(_one_or_more)]
_Position = Annotated[Integer, Field(lt=2**31 - 1)]


class GenerateRequest(Fields):
    """One prompt or a batch. A setting is one value for all, or a list with one for each prompt."""

    text: Annotated[list[Text], Field(fail_fast=True), BeforeValidator(wrap_string)] | None = None
    input_ids: Annotated[list[Sequence[int]], PlainValidator(prompt_id_lists)] | None = None
    sampling_params: _Each[Any] = Field(default_factory=lambda: [{}])
    return_logprob: _Each[Flag] = Field(default_factory=lambda: [False])
    logprob_start_len: _Each[_Position] = Field(default_factory=lambda: [-1])
    top_logprobs_num: _Each[TopCount] = Field(default_factory=lambda: [0])
    rid: _Each[Annotated[Text, Field(max_length=MAX_RID_LENGTH)]] = Field(
        default_factory=lambda: [""]
    )
    cache_salt: _Each[CacheSalt] = Field(
        default_factory=lambda: [""], validation_alias=CACHE_SALT_NAMES
    )
    lora_path: _Each[Text | None] = Field(default_factory=lambda: list[str | None]([None]))
    """The name of a loaded adapter."""
    priority: Integer | None = None
    """Higher goes first, as in SGLang."""
    return_text_in_logprobs: Flag = False
    return_prompt_token_ids: Flag = False
    stream: Flag = False

    _is_batch: bool = PrivateAttr(False)
    _label: Any = PrivateAttr(None)

    @classmethod
    def parse(cls, value: Any, path: str = "") -> Self:
        request = super().parse(value, path)
        check_names(value, cls.names(), _UNSUPPORTED, path)
        for name in sorted((Options.names() - cls.names()).intersection(value)):
            if value[name] is not None:
                raise RequestError(name, "belongs in sampling_params")
        if (request.text is None) == (request.input_ids is None):
            raise RequestError("text", "give either text or input_ids")
        if request.input_ids is None:
            request._is_batch = not isinstance(value["text"], str)
        else:
            given = to_list(value["input_ids"])
            request._is_batch = bool(given) and isinstance(to_list(given[0]), list)
        return request

    @property
    def prompts(self) -> Sequence[Prompt]:
        return self.text or self.input_ids or []

    @property
    def is_batch(self) -> bool:
        """Whether the answer is a list of results. Known once `prepare` has run."""
        return self._is_batch

    def options(self) -> list[SamplingOptions]:
        """Each prompt's sampling options."""
        self._for_each_prompt("sampling_params", self.sampling_params)  # Check the count first.
        several = len(self.sampling_params) > 1
        parsed = [
            SamplingOptions.parse(each or {}, "sampling_params" + (f"[{index}]" if several else ""))
            for index, each in enumerate(self.sampling_params)
        ]
        salts = self._for_each_prompt("cache_salt", self.cache_salt)
        pairs = zip(self._for_each_prompt("sampling_params", parsed), salts, strict=True)
        return [self._with_own_fields(options, salt) for options, salt in pairs]

    def prepare(
        self, frontend: Frontend, count_tokens: Callable[[int], None] = lambda _: None
    ) -> list[Completion]:
        """The choices of each prompt in turn. A prompt without a seed gets its own."""
        name = "input_ids" if self.text is None else "text"
        per_prompt = ("return_logprob", "logprob_start_len", "top_logprobs_num", "rid", "lora_path")
        settings = [self._for_each_prompt(each, getattr(self, each)) for each in per_prompt]
        completions = []
        for index, (prompt, options, scored, start, top, rid, adapter) in enumerate(
            zip(self.prompts, self.options(), *settings, strict=True)
        ):
            logprob_options = LogprobOptions()
            if scored:
                logprob_options = (
                    LogprobOptions(top, top, start + 1) if start >= 0 else LogprobOptions(top)
                )
            field = f"{name}[{index}]" if self._is_batch else name
            chosen = frontend.with_adapter(adapter)
            choices = chosen.prepare([prompt], options, logprob_options, field, count_tokens)
            for choice in choices:
                choice.rid = rid
            completions += choices
        self._is_batch |= len(completions) > 1
        self._label = cache(frontend.tokenizer.label) if self.return_text_in_logprobs else None
        return completions

    def result(self, completion: Completion, writer: TripleWriter | None = None) -> dict[str, Any]:
        """What a completion has so far, in SGLang's shape."""
        shaped = result(completion, self._label, writer)
        if self.return_prompt_token_ids:
            shaped["prompt_token_ids"] = once(list, completion.prompt_ids)
        return shaped

    def _with_own_fields(self, options: SamplingOptions, salt: str) -> SamplingOptions:
        """SGLang has these two beside `sampling_params`, and not in it."""
        fields: dict[str, Any] = {"cache_salt": salt} if salt else {}
        if self.priority is not None:
            fields["priority"] = -self.priority
        return options.model_copy(update=fields) if fields else options

    def _for_each_prompt(self, name: str, values: list[Any]) -> list[Any]:
        if len(values) not in (1, len(self.prompts)):
            raise RequestError(name, f"has {len(values)} entries for {len(self.prompts)} prompts")
        return values * len(self.prompts) if len(values) == 1 else values


def result(
    completion: Completion, label: Any = None, writer: TripleWriter | None = None
) -> dict[str, Any]:
    """A completion in SGLang's shape. `label` gives a token's text for its logprob entry."""
    meta_info: dict[str, Any] = {
        "id": completion.rid or completion.request_id,
        "finish_reason": _finish_reason(completion),
        "prompt_tokens": len(completion.prompt_ids),
        "completion_tokens": len(completion.token_ids),
        "cached_tokens": completion.cached_tokens,
        "seed": completion.seed,
        **fingerprint_fields(completion),
    }
    if completion.options.finish_within_limit:
        meta_info["steered"] = completion.steered
    if completion.warnings:
        meta_info["warnings"] = completion.warnings[:]
    if completion.sampling.logprobs is not None:
        meta_info |= _logprobs(completion, label, writer)
    shaped: dict[str, Any] = {
        "text": completion.text,
        "output_ids": completion.token_ids[:],
        "meta_info": meta_info,
    }
    if completion.reasoning_tokens is not None:
        meta_info["reasoning_tokens"] = completion.reasoning_tokens
        shaped["reasoning"] = shaped["reasoning_content"] = completion.reasoning or None
    if completion.calls:
        shaped["tool_calls"] = [call.as_tool_call() for call in completion.calls]
    return shaped


def _finish_reason(completion: Completion) -> dict[str, Any] | None:
    if completion.finish_reason == "length":
        return {"type": "length", "length": len(completion.token_ids)}
    if completion.finish_reason == "abort":
        return {"type": "abort"}
    return {"type": "stop", "matched": completion.stop} if completion.finish_reason else None


def _logprobs(completion: Completion, label: Any, writer: TripleWriter | None) -> dict[str, Any]:
    has_text, label = label is not None, label or (lambda _: None)

    def chosen(entries: Sequence[TokenLogprobs]) -> list[Any]:
        return [(entry.logprob, entry.token_id, label(entry.token_id)) for entry in entries]

    def tops(entries: Sequence[TokenLogprobs]) -> list[Any]:
        return [[(value, token, label(token)) for token, value in entry.top] for entry in entries]

    # SGLang lists the token at logprob_start_len (by default the last) without a value.
    scored = completion.prompt_logprobs
    first = completion.prompt_ids[-len(scored) - 1]
    writer = writer if scored else None
    rest = writer.triples(scored, has_text) if writer else chosen(scored)
    shaped = {
        "input_token_logprobs": [(None, first, label(first)), *rest],
        "output_token_logprobs": chosen(completion.logprobs),
    }
    if completion.sampling.logprobs:
        rest = writer.top_triples(scored, has_text) if writer else tops(scored)
        shaped["input_top_logprobs"] = [None, *rest]
        shaped["output_top_logprobs"] = tops(completion.logprobs)
    return shaped
