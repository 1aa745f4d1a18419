"""/v1/responses, without state."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from typing import Any

from replique.api.encoding import Deferred, Json, named_event
from replique.api.errors import describe
from replique.api.exchange import Context, Events, Exchange, check_output_wanted
from replique.api.logprobs import LogprobsWriter
from replique.api.responses_items import Item, Message, Reasoning, call_item
from replique.api.responses_request import ResponsesRequest
from replique.frontend import Delta, LogprobOptions, Options
from replique.frontend.spans import fingerprint_fields
from replique.text.replies.parts import Part


class ResponsesExchange(Exchange):
    """Each part of the reply is an output item. A reply with no parts has an empty message."""

    closes_whole = True

    def __init__(self, context: Context, body: Json) -> None:
        self._request = request = ResponsesRequest.parse(body)
        check_output_wanted(request)
        logprob_options = LogprobOptions(request.top_logprobs if request.wants_logprobs else None)
        self.streams = request.stream
        chat, self._callees = request.as_chat()
        options: Options = request
        if request.truncation == "auto":
            chat, options = context.frontend.fit_chat(chat, options, "input")
        self.completions = context.frontend.prepare_chat(chat, options, logprob_options, "input")
        self._completion = self.completions[0]
        self._context = context
        self._body = body
        self._created = int(time.time())
        self._writer = LogprobsWriter(context.frontend.tokenizer)

        self._sequence = count()
        self._streamed: list[Item] = []
        self._unsent_logprobs: list[Deferred] = []

    def whole(self) -> Json:
        completion = self._completion
        parts = completion.parts or [Part("text", 0)]
        output = [self._item(part).as_json("completed") for part in parts]
        output[-1]["status"] = self._status()
        reply = self._response(self._status()) | {"output": output, "usage": self._usage()}
        if completion.finish_reason == "length":
            reply["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._request.finish_within_limit:
            reply["steered"] = completion.steered
        if self._request.return_token_ids:
            reply |= {"prompt_token_ids": completion.prompt_ids, "token_ids": completion.token_ids}
        return reply

    def opening(self) -> bytes:
        response = self._response("in_progress")
        return b"".join(self._event(kind, response=response) for kind in ("created", "in_progress"))

    def events(self, deltas: Sequence[Delta]) -> Events:
        # They read the growing completion, so they are always written on the event loop.
        return Events(lambda: b"".join(chain.from_iterable(map(self._delta_events, deltas))))

    def closing(self) -> bytes:
        events = [] if self._streamed else list(self._open_item(Part("text", 0)))
        events += self._close_item(self._status())
        return b"".join([*events, self._event(self._status(), response=self.whole())])

    def failure(self, error: Exception) -> bytes:
        details = describe(error)[1]["error"]
        response = self._response("failed")
        response["error"] = {"code": "server_error", "message": details["message"]}
        # The API documents the flat fields, and OpenAI's SDK raises on the nested ones.
        event = {**details, "type": "error", "error": details}
        reported = named_event({**event, "sequence_number": next(self._sequence)})
        return reported + self._event("failed", response=response)

    def _delta_events(self, delta: Delta) -> Iterator[bytes]:
        self._unsent_logprobs += self._writer.entries(delta.logprobs)
        for part, text, is_first in delta.parts:
            if is_first:
                yield from self._close_item("completed")
                yield from self._open_item(part)
            if text:
                yield from self._item_events(self._streamed[-1].delta(text))

    def _open_item(self, part: Part) -> Iterator[bytes]:
        item, index = self._item(part), len(self._streamed)
        self._streamed.append(item)
        yield self._event("output_item.added", output_index=index, item=item.as_json("in_progress"))
        yield from self._item_events(item.opening())

    def _close_item(self, status: str) -> Iterator[bytes]:
        if self._streamed:
            item, index = self._streamed[-1], len(self._streamed) - 1
            yield from self._item_events(item.closing())
            yield self._event("output_item.done", output_index=index, item=item.as_json(status))

    def _item_events(self, events: Iterable[tuple[str, Json]]) -> Iterator[bytes]:
        place = {"item_id": self._streamed[-1].id, "output_index": len(self._streamed) - 1}
        return (self._event(kind, **place, **fields) for kind, fields in events)

    def _event(self, kind: str, **fields: Any) -> bytes:
        number = next(self._sequence)
        return named_event({"type": f"response.{kind}", "sequence_number": number, **fields})

    def _item(self, part: Part) -> Item:
        if part.kind == "call":
            return call_item(part, self._callees[part.name])
        if part.kind == "reasoning":
            return Reasoning(part, self._completion.part_id("rs", part.position))
        item_id = self._completion.part_id("msg", part.position)
        return Message(part, item_id, self._message_logprobs, self._take_unsent_logprobs)

    def _message_logprobs(self) -> list[Deferred]:
        # The tokens of calls are not the message's, and no token marks where they begin.
        return [] if self._completion.calls else self._writer.entries(self._completion.logprobs)

    def _take_unsent_logprobs(self) -> list[Deferred]:
        logprobs, self._unsent_logprobs = self._unsent_logprobs, []
        return logprobs

    def _status(self) -> str:
        cut_short = self._completion.finish_reason in ("length", "abort")
        return "incomplete" if cut_short else "completed"

    def _response(self, status: str) -> Json:
        request, sampling = self._request, self._completion.sampling
        return {
            "id": f"resp_{self._context.reply_id}",
            "object": "response",
            "created_at": self._created,
            "model": self._context.model,
            **fingerprint_fields(self._completion),
            "seed": self._completion.seed,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "instructions": request.instructions,
            "max_output_tokens": request.max_tokens,
            "metadata": self._body.get("metadata") or {},
            "parallel_tool_calls": request.parallel_tool_calls,
            "store": False,
            "temperature": sampling.temperature,
            "text": self._body.get("text") or {"format": {"type": "text"}},
            "tool_choice": request.tool_choice,
            "tools": request.tools,
            "top_p": sampling.top_p,
            "truncation": request.truncation,
            **self.warnings(),
        }

    def _usage(self) -> Json:
        prompt, output = len(self._completion.prompt_ids), len(self._completion.token_ids)
        cached = self._completion.cached_tokens if self._context.report_cached_tokens else 0
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": self._completion.reasoning_tokens or 0},
            "total_tokens": prompt + output,
        }
