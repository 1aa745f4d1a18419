"""Requests to a reward or embedding model, which the routes, `Engine` and `LLM` share."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, Field

from replique.core.pooling import Pooler, PoolingParams, Task
from replique.core.validation import check_model_kind, check_pooling_params
from replique.errors import Message, RequestError, UnavailableError
from replique.frontend.chat import Chat
from replique.frontend.completion import Completion
from replique.frontend.fields import (
    CheckedFields,
    Flag,
    Integer,
    prompt_id_lists,
    to_list,
)
from replique.frontend.foreign import REFUSED, REFUSED_IN_POOLING
from replique.frontend.frontend import Frontend, Prompt
from replique.frontend.options import CACHE_SALT_NAMES, CacheSalt, Options
from replique.frontend.tools import MAX_TOOLS

Conversation = list[Mapping[str, Any]]
Input = Prompt | Conversation

_CHAT_SETTINGS = (
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template_kwargs",
)


def pooler_of(frontend: Frontend) -> Pooler:
    """Refuses a model that generates."""
    model = frontend.stream.info()
    check_model_kind(model, pools=True)
    assert model.pooler
    return model.pooler


def whole_prompt_task(pooler: Pooler) -> Task | None:
    """The model's task that gives one vector for a prompt, if it has one."""
    return next((task for task in pooler.tasks if not PoolingParams(task).per_token), None)


def read_inputs(value: Any, field: str) -> dict[str, Input]:
    """A text, token ids or a conversation, or a batch of one kind, by their names in errors."""
    value = to_list(value)
    first = to_list(value[0]) if isinstance(value, list) and value else None
    if isinstance(value, str) or isinstance(first, Mapping):
        return {field: value}
    listed: Sequence[Input]
    if isinstance(first, str) and all(isinstance(each, str) for each in value):
        listed = value
    elif isinstance(first, list) and first and isinstance(first[0], Mapping):
        listed = [_conversation(each, f"{field}[{index}]") for index, each in enumerate(value)]
    else:
        try:
            listed = prompt_id_lists(value)
        except ValueError:
            kinds = "a string, an array of token ids or of messages, or an array of one of these"
            raise RequestError(field, f"must be {kinds}") from None
        if not isinstance(first, list):
            return {field: listed[0]}
    return {f"{field}[{index}]": each for index, each in enumerate(listed)}


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


class PoolingOptions(CheckedFields):
    """All of a request but its inputs."""

    use_activation: Flag | None = Field(
        None, validation_alias=AliasChoices("use_activation", "activation", "normalize", "softmax")
    )
    dimensions: Integer | None = None
    add_special_tokens: Flag | None = None
    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "right"
    padding: Literal["do_not_pad"] | None = None
    cache_salt: CacheSalt = Field(default="", validation_alias=CACHE_SALT_NAMES)
    priority: Integer = 0

    tools: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_TOOLS)
    add_generation_prompt: Flag = False
    continue_final_message: Flag = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    unsupported: ClassVar[Mapping[str, str | Message]] = {**REFUSED, **REFUSED_IN_POOLING}

    def prepare(
        self,
        frontend: Frontend,
        inputs: Mapping[str, Input],
        params: PoolingParams,
        count_tokens: Callable[[int], None] = lambda _: None,
    ) -> list[Completion]:
        """One for each input. `count_tokens` may refuse the rest, as in `Frontend.prepare`."""
        check_pooling_params(params, pooler := pooler_of(frontend))
        if not any(map(is_conversation, inputs.values())):
            for name in filter(vars(self).get, _CHAT_SETTINGS):
                raise RequestError(name, "is for messages; drop it, or send some")
        options, completions = self._options(frontend, params), []
        for field, given in inputs.items():
            wraps = pooler.wraps_text and isinstance(given, str)
            if wraps or is_conversation(given):
                chat = self._chat([{"role": "user", "content": given}] if wraps else given, field)
                completions += frontend.prepare_chat(chat, options, field=field)
                count_tokens(len(completions[-1].prompt_ids))
            else:
                prompt: Any = given
                completions += frontend.prepare(
                    [prompt], options, field=field, count_tokens=count_tokens
                )
        return completions

    def params(self, task: Task, raw_scores: bool = False) -> PoolingParams:
        """With `raw_scores`, a classifier's activation must be asked for, as in SGLang."""
        wanted = self.use_activation
        if wanted is None and raw_scores and task in ("classify", "token_classify"):
            wanted = False
        return PoolingParams(task, wanted, self.dimensions)

    def _options(self, frontend: Frontend, params: PoolingParams) -> Options:
        keep = self.truncate_prompt_tokens
        return Options.for_pooling(
            params,
            add_special_tokens=self.add_special_tokens,
            truncate_prompt_tokens=frontend.stream.info().max_model_len if keep == -1 else keep,
            truncation_side=self.truncation_side,
            cache_salt=self.cache_salt,
            priority=self.priority,
        )

    def _chat(self, messages: Any, field: str) -> Chat:
        settings = {name: getattr(self, name) for name in _CHAT_SETTINGS}
        try:
            return Chat.parse({"messages": messages, **settings})
        except RequestError as error:
            raise error.at(error.field.replace("messages", field, 1)) from None


def value_count(pooler: Pooler, completion: Completion) -> int:
    assert completion.options.pooling
    return math.prod(pooler.shape(completion.options.pooling, completion.prompt_ids))


def pooled_values(pooler: Pooler, completion: Completion) -> NDArray[np.float32]:
    """A finished prompt's result, read-only: a vector, or one for each token."""
    params = completion.options.pooling
    assert params
    if not completion.pooled:
        raise UnavailableError("The request was aborted before its result; send it again.")
    values = np.frombuffer(completion.pooled, "<f4")
    if not np.isfinite(values).all():  # JSON would write them as null.
        reason = "gives values that are not finite; a model in float16 may need bfloat16"
        raise completion.with_caller_field(RequestError("prompt", reason))
    return values.reshape(-1, pooler.result_width(params)) if params.per_token else values


def _conversation(value: Any, field: str) -> Conversation:
    if not is_conversation(value := to_list(value)):
        raise RequestError(field, "must be an array of messages, as the first is")
    return value
