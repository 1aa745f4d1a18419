"""/v1/responses, without state."""

import time
from collections.abc import Iterator, Sequence
from itertools import chain, count
from typing import Any

from replique.api.encoding import Json, named_event
from replique.api.errors import describe
from replique.api.exchange import Context, Events, Exchange, check_output_wanted
from replique.api.logprobs import LogprobsWriter
from replique.api.responses_request import ResponsesRequest
from replique.frontend import Delta, LogprobOptions


class ResponsesExchange(Exchange):
    """The output is a message, then one item for each call. Calls alone have no message."""

    closes_whole = True

    def __init__(self, context: Context, body: Json) -> None:
        self._request = request = ResponsesRequest.parse(body)
        check_output_wanted(request)
        logprob_options = LogprobOptions(request.top_logprobs if request.wants_logprobs else None)
        self.streams = request.stream
        self.completions = context.frontend.prepare_chat(
            request.as_chat(), request, logprob_options, "input"
        )
        self._completion = self.completions[0]
        self._context = context
        self._body = body
        self._created = int(time.time())
        self._writer = LogprobsWriter(context.frontend.tokenizer)
        self._message_id = self._completion.part_id("msg")

        self._sequence = count()
        self._place: Json = {}
        """Where the item being streamed stands."""
        self._open_call: int | None = None
        self._unsent_logprobs: list[Json] = []

    def whole(self) -> Json:
        completion = self._completion
        output = [self._call(position) for position in range(len(completion.calls))]
        if completion.text or not output:
            output.insert(0, self._message())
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
        events = [] if self._place else list(self._open_message())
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
            if part.kind == "text":
                if is_first:
                    yield from self._open_message()
                logprobs, self._unsent_logprobs = self._unsent_logprobs, []
                yield self._event("output_text.delta", **self._place, delta=text, logprobs=logprobs)
                continue
            if is_first:
                yield from self._close_item("completed")
                self._open_call = part.position
                yield self._open_item(self._call(part.position) | {"arguments": ""})
            if text:
                yield self._event("function_call_arguments.delta", **self._place, delta=text)

    def _open_message(self) -> Iterator[bytes]:
        yield self._open_item(self._message() | {"content": []})
        self._place["content_index"] = 0
        yield self._event("content_part.added", **self._place, part=_text_part("", []))

    def _open_item(self, item: Json) -> bytes:
        index = self._place.get("output_index", -1) + 1
        self._place = {"item_id": item["id"], "output_index": index}
        item["status"] = "in_progress"
        return self._event("output_item.added", output_index=index, item=item)

    def _close_item(self, status: str) -> Iterator[bytes]:
        if not self._place:
            return
        if self._open_call is None:
            item = self._message()
            part = item["content"][0]
            text = {"text": part["text"], "logprobs": part["logprobs"]}
            yield self._event("output_text.done", **self._place, **text)
            yield self._event("content_part.done", **self._place, part=part)
        else:
            item = self._call(self._open_call)
            call = {"name": item["name"], "arguments": item["arguments"]}
            yield self._event("function_call_arguments.done", **self._place, **call)
        item["status"] = status
        yield self._event("output_item.done", output_index=self._place["output_index"], item=item)

    def _event(self, kind: str, **fields: Any) -> bytes:
        number = next(self._sequence)
        return named_event({"type": f"response.{kind}", "sequence_number": number, **fields})

    def _message(self) -> Json:
        # The tokens of calls are not the message's, and no token marks where they begin.
        scores = () if self._completion.calls else self._completion.logprobs
        return {
            "id": self._message_id,
            "type": "message",
            "role": "assistant",
            "status": "completed",
            "content": [_text_part(self._completion.text, self._writer.entries(scores))],
        }

    def _call(self, position: int) -> Json:
        call = self._completion.calls[position]
        return {
            "id": call.id.replace("call", "fc", 1),
            "type": "function_call",
            "status": "completed",
            "call_id": call.id,
            "name": call.name,
            "arguments": call.text,
        }

    def _status(self) -> str:
        return "incomplete" if self._completion.finish_reason == "length" else "completed"

    def _response(self, status: str) -> Json:
        request, sampling = self._request, self._completion.sampling
        return {
            "id": f"resp_{self._context.reply_id}",
            "object": "response",
            "created_at": self._created,
            "model": self._context.model,
            "system_fingerprint": self._completion.fingerprint,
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
            "truncation": "disabled",
            **self.warnings(),
        }

    def _usage(self) -> Json:
        prompt, output = len(self._completion.prompt_ids), len(self._completion.token_ids)
        cached = self._completion.cached_tokens if self._context.report_cached_tokens else 0
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": prompt + output,
        }


def _text_part(text: str, logprobs: list[Json]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
