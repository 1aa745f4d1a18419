"""A strict client of the two routes that have choices. It shares no code with the server."""

import json
from collections import defaultdict
from typing import NamedTuple

import httpx


class Choice(NamedTuple):
    text: str
    calls: list[tuple[str, str]]
    """Each call's name and arguments."""
    finish_reason: str


def strict_json(text):
    """Python's parser takes NaN and Infinity, and other languages' parsers do not."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def choices_of(reply):
    def read(choice):
        message = choice.get("message") or {}
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        return Choice(
            choice.get("text") or message.get("content") or "",
            [(function["name"], function["arguments"]) for function in functions],
            choice["finish_reason"],
        )

    return [read(choice) for choice in reply["choices"]]


class Client(httpx.Client):
    def __init__(self, service):
        super().__init__(base_url=service.url, timeout=500)
        self._model = service.model

    def ask(self, route, body):
        return self.post(route, json={"model": self._model, **body})

    def whole(self, route, body):
        unstreamed = {name: body[name] for name in body if name not in ("stream", "stream_options")}
        response = self.ask(route, unstreamed)
        assert response.status_code == 200, response.text
        return strict_json(response.text)

    def streamed(self, route, body):
        """The choices that a stream adds up to. Its framing is checked on the way."""
        response = self.ask(route, body | {"stream": True})
        assert response.status_code == 200, response.text
        *events, last = [
            line.removeprefix("data:").strip()
            for line in response.text.split("\n")
            if line.startswith("data:")
        ]
        assert last == "[DONE]"
        chunks = [strict_json(event) for event in events]
        if body.get("stream_options", {}).get("include_usage"):
            assert chunks[-1]["choices"] == []
            assert chunks[-1]["usage"]
        pieces = defaultdict(list)
        for chunk in chunks:
            assert "error" not in chunk, chunk
            for choice in chunk["choices"]:
                pieces[choice["index"]].append(choice)
        return [_join(pieces[index]) for index in sorted(pieces)]


def _join(pieces):
    text, calls, finish_reason, roles = "", {}, None, 0
    for piece in pieces:
        delta = piece.get("delta") or {}
        roles += bool(delta.get("role"))
        text += piece.get("text") or delta.get("content") or ""
        finish_reason = piece.get("finish_reason") or finish_reason
        for call in delta.get("tool_calls") or ():
            function, is_first = call.get("function") or {}, call["index"] not in calls
            assert bool(call.get("id")) == bool(function.get("name")) == is_first, (
                f"a call's id and name must come once, first: {call}"
            )
            name, arguments = calls.get(call["index"], (function.get("name"), ""))
            calls[call["index"]] = name, arguments + (function.get("arguments") or "")
    assert roles == ("delta" in pieces[0]), f"the role came {roles} times"
    return Choice(text, list(calls.values()), finish_reason)
