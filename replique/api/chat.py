"""/v1/chat/completions"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from replique.api.encoding import Json, event
from replique.api.exchange import (
    ChoicesExchange,
    ChoicesRequest,
    Context,
    check_output_wanted,
)
from replique.api.limits import check_repeated
from replique.api.logprobs import LogprobsWriter
from replique.api.prompt_logprobs import PromptLogprobsWriter
from replique.api.thinking import ThinkingOptions
from replique.core.request import TokenLogprobs
from replique.errors import RequestError
from replique.frontend import Chat, Completion, Delta, LogprobOptions
from replique.frontend.fields import Fields, Flag, Integer, Text
from replique.frontend.options import TopCount
from replique.text.replies.parts import PartDelta

# vLLM calls the field `reasoning`, and SGLang and DeepSeek call it `reasoning_content`.
_FIELDS = {"text": ("content",), "reasoning": ("reasoning", "reasoning_content")}


class _Reasoning(Fields):
    """OpenRouter's shape for the reasoning options, which SGLang reads too."""

    effort: Text | None = None
    enabled: Flag | None = None
    max_tokens: Annotated[Integer, Field(ge=0, lt=2**31)] | None = None
    exclude: Flag | None = None


def _from_shorthand(value: Any) -> Any:
    if isinstance(value, bool):
        return {"enabled": value}
    return {"effort": value} if isinstance(value, str) else value


class ChatRequest(ChoicesRequest, ThinkingOptions, Chat):
    logprobs: Flag = False
    top_logprobs: TopCount = 0
    reasoning: Annotated[_Reasoning | None, BeforeValidator(_from_shorthand)] = None
    return_prompt_text: Flag = False
    return_prompt_token_ids: Flag = False
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] | None = None

    unsupported: ClassVar[Mapping[str, str]] = {
        **ChoicesRequest.unsupported,
        "audio": "audio is not supported",
        "chat_template": "cannot be set by a request; start the server with --chat-template",
        "echo": "is not supported in chat; use /v1/completions",
        "functions": "is not supported; use tools",
        "function_call": "is not supported; use tool_choice",
        "web_search_options": "web search is not supported",
    }

    @model_validator(mode="after")
    def _read_reasoning(self) -> Self:
        if self.reasoning is None and self.thinking is None:
            return self
        given = self.reasoning or _Reasoning()
        asked = "none" if given.enabled is False else given.effort or self.reasoning_effort
        self.reasoning_effort = self.effort(asked)
        if self.omits_thinking:
            self.include_reasoning = False
        if given.enabled and not self.reasoning_effort:
            self.reasoning_effort = "medium"
        if given.max_tokens is not None:
            self.thinking_token_budget = given.max_tokens
        if given.exclude is not None:
            self.include_reasoning = not given.exclude
        return self


class ChatExchange(ChoicesExchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, context: Context, body: Json) -> None:
        self.request = request = ChatRequest.parse(body)
        super().__init__(context, request)
        check_output_wanted(request)
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        logprob_options = LogprobOptions(
            request.top_logprobs if request.logprobs else None, request.prompt_logprobs
        )
        self.completions = context.frontend.prepare_chat(request, request, logprob_options)
        if request.return_prompt_token_ids and not request.stream:
            check_repeated("return_prompt_token_ids", [(self.completions[0].prompt_ids, request.n)])
        self._writer = LogprobsWriter(
            context.frontend.tokenizer, as_token_ids=request.return_tokens_as_token_ids
        )
        self._prompt_writer = PromptLogprobsWriter(
            context.frontend, request.return_tokens_as_token_ids
        )

    def whole(self) -> Json:
        reply = super().whole() | self._prompt()
        if (top := self.request.prompt_logprobs) is not None:
            reply["prompt_logprobs"] = self._prompt_writer.ranked(
                self.completions[0].prompt_logprobs, top
            )
        return reply

    def whole_choice(self, index: int, completion: Completion) -> Json:
        message: Json = {"role": "assistant", "content": completion.text, "refusal": None}
        if completion.reasoning_tokens is not None:
            message |= dict.fromkeys(_FIELDS["reasoning"], completion.reasoning or None)
        if completion.calls:
            message["content"] = completion.text or None
            message["tool_calls"] = [call.as_tool_call() for call in completion.calls]
        choice: Json = {"message": message, "logprobs": self._logprobs(completion.logprobs)}
        if self.request.return_prompt_token_ids:  # SGLang has them here, and vLLM at the top.
            choice["prompt_token_ids"] = completion.prompt_ids
        return choice

    def opening(self) -> bytes:
        super().opening()
        role = {
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        first = self._prompt() | self.warnings()
        return b"".join(
            event(self.chunk({"index": index, **role}, None if index else first))
            for index in range(len(self.completions))
        )

    def delta_choice(self, delta: Delta) -> Json:
        added: Json = {}
        for piece in delta.parts:
            if piece.part.kind == "call":
                added.setdefault("tool_calls", []).append(_call_delta(piece))
                continue
            for field in _FIELDS[piece.part.kind]:
                added[field] = added.get(field, "") + piece.text
        return {"delta": added, "logprobs": self._logprobs(delta.logprobs)}

    def _logprobs(self, logprobs: Sequence[TokenLogprobs]) -> Json | None:
        if not self.request.logprobs:
            return None
        return {"content": self._writer.entries(logprobs), "refusal": None}

    def _prompt(self) -> Json:
        prompt_ids, fields = self.completions[0].prompt_ids, Json()
        if self.request.return_token_ids or self.request.return_prompt_token_ids:
            fields["prompt_token_ids"] = prompt_ids
        if self.request.return_prompt_text:
            fields["prompt_text"] = self.context.frontend.tokenizer.decode(prompt_ids)
        return fields


def _call_delta(piece: PartDelta) -> Json:
    call = piece.part
    if not piece.is_first:
        return {"index": call.position, "function": {"arguments": piece.text}}
    function = {"name": call.name, "arguments": piece.text}
    return {"index": call.position, "id": call.id, "type": "function", "function": function}
