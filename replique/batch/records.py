"""The record of one request: a line of OpenAI's batch output, with what it takes to replay it."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from replique.api.errors import describe
from replique.batch.lines import Json
from replique.core.request import SAMPLING_OPTIONS
from replique.errors import RequestError

RECORD_VERSION = 1
RECORD_START = b'{"id":"batch_req_'
"""Every record begins with this, so a truncated one can be told from someone else's data."""

TOKEN_LIMITS = SAMPLING_OPTIONS["max_tokens"].aliases
"""In order of precedence."""

_ROUTES_BY_FIELD = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "input": "/v1/responses",
}
_MESSAGES_ROUTE = "/v1/messages"
_ROUTES = (*_ROUTES_BY_FIELD.values(), _MESSAGES_ROUTE)


@dataclass(frozen=True, slots=True)
class Request:
    url: str
    body: Json

    @classmethod
    def read(cls, value: Json) -> "Request":
        """Read `url` and `body`. Without a `url`, the body's fields tell the route."""
        url, body = value.get("url"), value.get("body")
        if body is None and isinstance(value.get("params"), dict):  # Anthropic's batches.
            url, body = url or _MESSAGES_ROUTE, value["params"]
        if not isinstance(body, dict):
            raise RequestError("body", "is required, and must be an object")
        if url is None:
            url = _ROUTES_BY_FIELD[next(filter(body.get, _ROUTES_BY_FIELD), "messages")]
        # Azure's files leave out the /v1, and people paste whole addresses.
        route = "/v1/" + str(url).strip().rpartition("v1/")[2].strip("/")
        if route not in _ROUTES:
            routes = ", ".join(_ROUTES)
            raise RequestError("url", f"{url!r:.60} is not supported; use one of {routes}")
        return cls(route, body)

    @property
    def has_seed(self) -> bool:
        return any(self.body.get(name) is not None for name in ("seed", "sampling_seed"))

    @property
    def token_limit(self) -> int | None:
        """None if it has no valid one, so that the output may fill the context."""
        limit = next((self.body[n] for n in TOKEN_LIMITS if self.body.get(n) is not None), None)
        is_whole = isinstance(limit, int) or (isinstance(limit, float) and limit.is_integer())
        return int(limit) if limit is not None and is_whole else None

    @property
    def resumed_tokens(self) -> list[Any]:
        """They are in neither the prompt nor the reply, but count towards the token limit."""
        resumed = self.body.get("resume_token_ids")
        return resumed if isinstance(resumed, list) else []

    @property
    def model_choice(self) -> tuple[str | None, str | None]:
        """Its `model` and `lora_path`, either of which may name an adapter."""
        model, adapter = (self.body.get(name) for name in ("model", "lora_path"))
        return (str(model) if model else None), (str(adapter) if adapter else None)

    def with_seed(self, seed: Any) -> "Request":
        """The request with this seed, unless it has its own."""
        return self if self.has_seed else Request(self.url, {**self.body, "seed": seed})

    def digest(self) -> bytes:
        # Only the top level is sorted, since the order of a schema's properties shapes the reply.
        return digest(encode([self.url, sorted(self.body.items())]))


@dataclass(frozen=True, slots=True)
class Record:
    custom_id: Any
    request: Request
    reply: Json
    max_model_len: int | None = None
    """The context length, if it decided the reply."""

    @classmethod
    def read(cls, value: Json) -> "Record | None":
        """The record on a line, or None if it is an error's.

        `request` and `response` may also be plain bodies, as a client would save them.
        """
        version = value.get("version", RECORD_VERSION)
        if version != RECORD_VERSION:
            raise RequestError(
                "version", f"{version!r:.20} is not one that this release reads; upgrade Replique"
            )
        request, response = value.get("request"), value.get("response")
        reply = response.get("body", response) if isinstance(response, dict) else None
        if not isinstance(reply, dict) or reply.keys().isdisjoint(("choices", "output", "content")):
            if value.get("error") or (isinstance(reply, dict) and reply.get("error")):
                return None
            raise RequestError("response", "is required, and must hold the model's reply")
        if not isinstance(request, dict):
            raise RequestError("request", "is required, and must be an object")
        # The body of a Messages request looks like a chat's, but its reply does not.
        url = value.get("url") or (_MESSAGES_ROUTE if reply.get("type") == "message" else None)
        wrapped = request if "body" in request else {"url": url, "body": request}
        context = value.get("max_model_len")
        if context is not None and (type(context) is not int or context < 1):
            raise RequestError("max_model_len", "must be a positive integer")
        return cls(value.get("custom_id"), Request.read(wrapped), reply, context)

    @property
    def fingerprint(self) -> Any:
        return self.reply.get("system_fingerprint")

    @property
    def seeded_request(self) -> Request:
        """The request, with the seed that the server drew if it had none."""
        return self.request.with_seed(self.reply.get("seed"))

    def to_line(self) -> bytes:
        """Ids are derived and times are 0, so that the same request always gives the same bytes."""
        name = digest(encode(self.custom_id) + self.request.digest()).hex()
        kind = self.reply["id"].rstrip("0123456789abcdef")  # Such as "chatcmpl-".
        times = dict.fromkeys(self.reply.keys() & {"created", "created_at"}, 0)
        reply = self.reply | {"id": kind + name} | times
        request = {"url": self.request.url, "body": self.request.body}
        context = {"max_model_len": self.max_model_len} if self.max_model_len else {}
        return _line(name, self.custom_id, 200, reply, error=None, request=request, **context)


def error_line(number: int, custom_id: Any, error: Exception) -> bytes:
    """The record of an input line that could not be answered."""
    status, reply = describe(error)
    details = {name: reply["error"][name] for name in ("code", "message", "param")}
    details |= {"message": f"line {number}: {details['message']}", "line": number}
    name = digest(encode([custom_id, details])).hex()
    return _line(name, custom_id, status, reply, error=details)


def encode(value: Any) -> bytes:
    # ASCII, so that no reader finds a line break, such as U+2028, inside a record.
    return json.dumps(value, separators=(",", ":")).encode()


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def _line(name: str, custom_id: Any, status: int, reply: Json, **rest: Any) -> bytes:
    response = {"status_code": status, "request_id": f"req_{name}", "body": reply}
    record = {"id": f"batch_req_{name}", "custom_id": custom_id, "response": response, **rest}
    return encode(record | {"version": RECORD_VERSION}) + b"\n"
