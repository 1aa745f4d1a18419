"""ASGI middleware for request ids and the API key."""

import hmac
import re
import secrets
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from replique.api.errors import StatusError
from replique.gateway.connection import error_response, is_for_anthropic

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
        names = [b"x-request-id", b"request-id"] if is_for_anthropic(scope) else [b"x-request-id"]

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = [(name, scope["request_id"].encode()) for name in names]
                message["headers"] = [*message["headers"], *headers]
            await send(message)

        return await self._app(scope, receive, send_with_id)


class ApiKey:
    def __init__(self, app: ASGIApp, key: str, open_paths: Collection[str]) -> None:
        self._app = app
        self._key = key.encode()
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        is_guarded = scope["type"] == "http" and scope["path"] not in self._open_paths
        if is_guarded and not self._has_key(Headers(scope=scope)):
            ways = "'Authorization: Bearer KEY' or 'X-Api-Key: KEY'"
            message = f"The API key is missing or wrong; send it as {ways}."
            app = error_response(StatusError(401, "invalid_api_key", message), scope)
        await app(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(hmac.compare_digest(each.strip().encode("latin-1"), self._key) for each in given)
