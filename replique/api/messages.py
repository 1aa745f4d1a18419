"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

from replique.api.encoding import Json, decode_arguments, named_event
from replique.api.errors import describe_for_anthropic
from replique.api.exchange import Context, Events, Exchange
from replique.api.messages_content import signature_holding
from replique.api.messages_request import MessagesRequest
from replique.frontend import Delta
from replique.frontend.spans import fingerprint_fields
from replique.text.replies.parts import Part

_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "abort": "pause_turn",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
"""For each kind of part, the type of its deltas and the field that has their text."""


def count_tokens(context: Context, body: Json) -> Json:
    request, frontend = MessagesRequest.parse(body), context.frontend
    chat, budget = request.as_chat(), request.thinking_token_budget
    prompt = frontend.render_chat(chat, request.answer(), budget).prompt
    [token_ids] = frontend.encoder("messages", bool(request.add_special_tokens)).overlong([prompt])
    return {"input_tokens": len(token_ids)}


class MessagesExchange(Exchange):
    """Each part of the reply is a content block."""

    def __init__(self, context: Context, body: Json) -> None:
        self._request = request = MessagesRequest.parse(body)
        self.streams = request.stream
        self.completions = context.frontend.prepare_chat(request.as_chat(), request)
        self._completion = self.completions[0]
        self._context = context
        self._streamed: list[Part] = []
        self._opened_with: str | None = None

    def whole(self) -> Json:
        content = [self._block(part) for part in self._completion.parts]
        ending = {"content": content, **self._stop(), "usage": self._usage()}
        return self._message() | ending | self._extensions()

    def opening(self) -> bytes:
        self._opened_with = (message := self._message())["system_fingerprint"]
        return _event("message_start", message=message)

    def events(self, deltas: Sequence[Delta]) -> Events:
        return Events(lambda: b"".join(self._block_events(deltas)))

    def closing(self) -> bytes:
        ending = {"delta": self._stop(), "usage": self._usage(), **self._extensions()}
        events = [*self._close_block(), _event("message_delta", **ending), _event("message_stop")]
        return b"".join(events)

    def failure(self, error: Exception) -> bytes:
        return named_event(describe_for_anthropic(error)[1])

    def _block_events(self, deltas: Sequence[Delta]) -> Iterator[bytes]:
        for part, text, is_first in (each for delta in deltas for each in delta.parts):
            if is_first:
                yield from self._close_block()
                self._streamed.append(part)
                yield self._block_event("start", content_block=_empty_block(part))
            if part.kind == "reasoning" and self._request.omits_thinking:
                yield _event("ping")  # Clients give up on a stream that stays silent.
            elif text:
                kind, field = _DELTAS[part.kind]
                yield self._block_event("delta", delta={"type": kind, field: text})

    def _close_block(self) -> Iterator[bytes]:
        if not self._streamed:
            return
        if (part := self._streamed[-1]).kind == "reasoning":
            signed = {"type": "signature_delta", "signature": self._signature(part)}
            yield self._block_event("delta", delta=signed)
        yield self._block_event("stop")

    def _block_event(self, kind: str, **fields: Any) -> bytes:
        return _event(f"content_block_{kind}", index=len(self._streamed) - 1, **fields)

    def _block(self, part: Part) -> Json:
        block = _empty_block(part)
        if part.kind == "call":
            return block | {"input": decode_arguments(part.text)}
        if part.kind == "reasoning":
            shown = "" if self._request.omits_thinking else part.text
            return block | {"thinking": shown, "signature": self._signature(part)}
        return block | {"text": part.text}

    def _signature(self, part: Part) -> str:
        if self._request.omits_thinking:
            return signature_holding(part.text)
        # Nothing checks it, but clients drop a thinking block that has none.
        return self._completion.part_id("sig", part.position)

    def _message(self) -> Json:
        """As it stands before the first token."""
        return {
            "id": f"msg_{self._context.reply_id}",
            "type": "message",
            "role": "assistant",
            "model": self._context.model,
            **fingerprint_fields(self._completion),
            "seed": self._completion.seed,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": len(self._completion.prompt_ids), "output_tokens": 0},
            **self.warnings(),
        }

    def _stop(self) -> Json:
        finish, stop = self._completion.finish_reason, self._completion.stop
        if finish == "stop" and isinstance(stop, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": finish and _STOP_REASONS[finish], "stop_sequence": None}

    def _usage(self) -> Json:
        completion = self._completion
        usage: Json = {
            "input_tokens": len(completion.prompt_ids),
            "output_tokens": len(completion.token_ids),
        }
        if completion.reasoning_tokens:
            usage["output_tokens_details"] = {"thinking_tokens": completion.reasoning_tokens}
        if self._context.report_cached_tokens:  # Anthropic's clients add the two counts up.
            usage["input_tokens"] -= completion.cached_tokens
            usage["cache_read_input_tokens"] = completion.cached_tokens
        return usage

    def _extensions(self) -> Json:
        completion, fields = self._completion, Json()
        made_by = fingerprint_fields(completion)
        if made_by["system_fingerprint"] != self._opened_with:  # The weights changed meanwhile.
            fields |= made_by
        if self._request.finish_within_limit:
            fields["steered"] = completion.steered
        if self._request.return_token_ids:
            fields |= {"prompt_token_ids": completion.prompt_ids, "token_ids": completion.token_ids}
        return fields


def _event(kind: str, **fields: Any) -> bytes:
    return named_event({"type": kind, **fields})


def _empty_block(part: Part) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}
