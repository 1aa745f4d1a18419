"""Reads one HTTP request and writes its reply. It uses plain ASGI, so a token costs one write."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from io import BytesIO
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from replique.api.encoding import encode
from replique.api.errors import StatusError, describe, describe_for_anthropic
from replique.gateway.config import GatewayConfig

MIN_BODY_BYTES_PER_SECOND = 1024
"""After the first `client_timeout`, so that a trickle cannot hold a request open."""

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx holds events back.
]
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


def json_response(content: Any) -> Response:
    return Response(encode(content), media_type="application/json")


def is_for_anthropic(scope: Scope) -> bool:
    """Anthropic's SDKs send the header on every route, /v1/models included."""
    return scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)


def error_response(error: Exception, scope: Scope | None = None) -> Response:
    """In the shape of the API that the request is for, if that is known."""
    if scope is not None and is_for_anthropic(scope):
        status, body = describe_for_anthropic(error, scope.get("request_id"))
    else:
        status, body = describe(error)
    return Response(encode(body), status, _ERROR_HEADERS.get(status), "application/json")


class Connection:
    def __init__(self, scope: Scope, receive: Receive, send: Send, config: GatewayConfig) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._config = config
        self.streaming = self.has_begun = False

    async def read_body(self, reserve: Callable[[int], None]) -> bytes:
        """`reserve` is called with the size of each chunk, and raises if there is no room."""
        declared = Headers(scope=self._scope).get("content-length", "")
        self._check_size(int(declared) if declared.isdecimal() else 0)
        body, began = BytesIO(), time.monotonic()
        while True:
            behind = time.monotonic() - began - body.tell() / MIN_BODY_BYTES_PER_SECOND
            try:
                async with asyncio.timeout(self._config.client_timeout - max(behind, 0)):
                    message = await self._receive()
            except TimeoutError:
                raise StatusError(408, "timeout", "The body is arriving too slowly.") from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            size = body.write(message.get("body", b""))
            self._check_size(body.tell())
            reserve(size)
            if not message.get("more_body"):
                return body.getvalue()

    async def while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work`, or cancel it and raise ClientDisconnect if the client leaves."""
        working = asyncio.create_task(work)
        # With the body read, the only message left is the one that says the client has gone.
        leaving = asyncio.ensure_future(self._receive())
        tasks: list[asyncio.Future[Any]] = [working, leaving]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if working.cancelled():
            raise ClientDisconnect
        working.result()

    async def respond(self, response: Response) -> None:
        await response(self._scope, self._receive, self._send)

    async def refuse(self, error: Exception) -> None:
        await self.respond(error_response(error, self._scope))

    async def start_stream(self) -> None:
        self.streaming = self.has_begun = True
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    async def start_json(self) -> None:
        """For a reply whose length is not known yet."""
        self.has_begun, headers = True, [(b"content-type", b"application/json")]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, data: bytes, *, last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    def _check_size(self, size: int) -> None:
        if size > (limit := self._config.max_body_bytes):
            raise StatusError(
                413, "body_too_large", f"The body is over the limit of {limit} bytes."
            )
