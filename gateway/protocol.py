"""uvicorn's HTTP protocol, with limits on what a client can hold outside of a request's body.

uvicorn alone buffers headers of any size, and waits for ever on a client that stops halfway.
"""

from functools import partial
from http import HTTPStatus
from typing import Any, NoReturn

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from replique.api.errors import StatusError
from replique.gateway.config import GatewayConfig
from replique.gateway.connection import error_response

MAX_HEADER_BYTES = 64 * 2**10
"""The URL and all headers together."""
MAX_PIPELINED_REQUESTS = 128

_KEEP_ALIVE_SECONDS = 75  # Longer than clients and load balancers keep theirs, so they close first.
_TICKS_PER_TIMEOUT = 4


def http_server(app: ASGIApp, config: GatewayConfig) -> uvicorn.Server:
    protocol: Any = partial(LimitedProtocol, client_timeout=config.client_timeout)
    return uvicorn.Server(
        uvicorn.Config(
            app,
            http=protocol,
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            backlog=4096,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
    )


class LimitedProtocol(HttpToolsProtocol):
    """Counts ticks and not time, so that a stall of the gateway does not time its clients out."""

    def __init__(self, *arguments: Any, client_timeout: float, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._tick_seconds = client_timeout / _TICKS_PER_TIMEOUT
        self._header_bytes = 0
        """Received since the last byte of a body or the end of the last headers."""
        self._header_ticks = 0
        self._is_in_headers = False
        self._unsent_bytes = 0
        self._unsent_ticks = 0
        self._refusal = StatusError(400, "invalid_request", "The request is not valid HTTP/1.1.")
        self._has_refused = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._timer = self.loop.call_later(self._tick_seconds, self._tick)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._has_refused:
            return
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self._has_refused:
            self._refuse(_headers_too_large())

    def on_message_begin(self) -> None:
        self._is_in_headers = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._is_in_headers = False
        self._header_bytes = self._header_ticks = 0
        size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
        if size > MAX_HEADER_BYTES:
            self._stop_parsing(_headers_too_large())
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            self._stop_parsing(StatusError(429, "overloaded", "Too many requests are pipelined."))
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        """uvicorn calls this whenever the parser stops."""
        self._refuse(self._refusal)

    def resume_writing(self) -> None:
        self._unsent_ticks = 0
        super().resume_writing()

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _tick(self) -> None:
        self._timer = self.loop.call_later(self._tick_seconds, self._tick)
        unsent = self.transport.get_write_buffer_size()
        self._unsent_ticks = self._unsent_ticks + 1 if 0 < self._unsent_bytes <= unsent else 0
        self._unsent_bytes = unsent
        # A connection that is idle between requests has uvicorn's keep-alive timer instead.
        is_idle = self.timeout_keep_alive_task and not self._is_in_headers
        is_waiting = not (unsent or self._is_answering() or is_idle)
        self._header_ticks = self._header_ticks + 1 if is_waiting else 0

        if self._unsent_ticks >= _TICKS_PER_TIMEOUT:
            self.transport.abort()  # `close` would wait for the client to read.
        elif self._header_ticks > _TICKS_PER_TIMEOUT:
            if self._is_in_headers and not self._has_refused:
                self._refuse(StatusError(408, "timeout", "The headers stopped arriving."))
            self.transport.close()

    def _stop_parsing(self, refusal: StatusError) -> NoReturn:
        self._refusal = refusal
        raise refusal

    def _refuse(self, error: StatusError) -> None:
        """Reply, and discard the rest. Closing now would reset a client that is still sending."""
        self._has_refused = True
        if self.transport.is_closing():
            return
        if self._is_answering():
            self.transport.abort()  # The error would be taken for that request's reply.
            return
        response = error_response(error)
        headers = dict(response.raw_headers) | {b"connection": b"close"}
        lines = [f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}".encode()]
        lines += [b"%b: %b" % header for header in headers.items()]
        self.transport.write(b"\r\n".join([*lines, b"", response.body]))
        self.transport.write_eof()


def _headers_too_large() -> StatusError:
    message = f"The URL and headers are over the limit of {MAX_HEADER_BYTES} bytes."
    return StatusError(431, "headers_too_large", message)
