"""ASGI middleware for request ids and the API key."""

import hmac
import re
import secrets
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from replique.api.errors import StatusError
from replique.gateway.connection import error_response

_USABLE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class RequestIds:
    """Takes the caller's X-Request-Id or makes one, for the logs and the reply's header."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        scope["request_id"] = given if _USABLE_ID.fullmatch(given) else secrets.token_hex(12)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                header = (b"x-request-id", scope["request_id"].encode())
                message["headers"] = [*message["headers"], header]
            await send(message)

        return await self._app(scope, receive, send_with_id)


class ApiKey:
    def __init__(self, app: ASGIApp, key: str, open_paths: Collection[str]) -> None:
        self._app = app
        self._key = key.encode()
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in self._open_paths:
            scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
            matches = hmac.compare_digest(given.strip().encode("latin-1"), self._key)
            if scheme.lower() != "bearer" or not matches:
                message = "The API key is missing or wrong; send it as 'Authorization: Bearer KEY'."
                app = error_response(StatusError(401, "invalid_api_key", message))
        await app(scope, receive, send)
