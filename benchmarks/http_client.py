"""A streaming HTTP client that does almost nothing, so that the server is what gets measured."""

import asyncio
import json
import time
from typing import Any
from urllib.parse import urlsplit

import httptools


class Stream(asyncio.Protocol):
    """One streamed completion on a connection of its own."""

    def __init__(self, request: bytes) -> None:
        loop = asyncio.get_running_loop()
        self.sent = time.perf_counter()
        self.status: asyncio.Future[int] = loop.create_future()
        self.ended: asyncio.Future[None] = loop.create_future()
        self.headers: dict[bytes, bytes] = {}
        self.arrivals: list[float] = []
        """When each chunk with tokens came."""
        self._request = request
        self._chunks: list[bytes] = []
        self._parser = httptools.HttpResponseParser(self)

    @property
    def events(self) -> int:
        return b"".join(self._chunks).count(b'"text"')

    def output_tokens(self) -> int:
        """As the server counted them. Raises unless the stream ended well."""
        body = b"".join(self._chunks)
        if not body.endswith(b"data: [DONE]\n\n") or b'"error"' in body[-2000:].split(b"\n\n")[-3]:
            raise RuntimeError(f"status {self.status.result()}: {body[-400:]!r}")
        return json.loads(body.rsplit(b"data: ", 2)[1])["usage"]["completion_tokens"]

    def hang_up(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.status.done():
            self.status.set_result(0)
        self.ended.set_result(None)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self.status.set_result(self._parser.get_status_code())

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        if b'"text"' in chunk:
            self.arrivals.append(time.perf_counter())

    def on_message_complete(self) -> None:
        self._transport.close()


def completion_request(
    url: str, model: str, prompt: list[int], max_tokens: int, api_key: str | None = None
) -> bytes:
    """Greedy, streamed, and deaf to end tokens."""
    body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    payload = json.dumps(body, separators=(",", ":"))
    lines = [
        "POST /v1/completions HTTP/1.1",
        f"Host: {urlsplit(url).netloc}",
        "Content-Type: application/json",
        f"Content-Length: {len(payload)}",
        *([f"Authorization: Bearer {api_key}"] if api_key else []),
    ]
    return "\r\n".join([*lines, "", payload]).encode()


async def send_all(url: str, requests: list[bytes]) -> list[Stream]:
    """Send every request at once."""
    loop, target = asyncio.get_running_loop(), urlsplit(url)

    async def send(request: bytes) -> Stream:
        stream = Stream(request)
        await loop.create_connection(lambda: stream, target.hostname, target.port)
        return stream

    return await asyncio.gather(*map(send, requests))


def milliseconds_at(seconds: list[float], share: float) -> float:
    """A percentile, by nearest rank."""
    return round(1000 * sorted(seconds)[min(int(share * len(seconds)), len(seconds) - 1)], 2)
