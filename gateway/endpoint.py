"""Serves the POST routes: read, prepare off the event loop, generate, reply."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from replique.api.encoding import decode, encode_in_pieces
from replique.api.errors import describe
from replique.api.exchange import MANY_SCORES, Exchange
from replique.api.routes import Api
from replique.gateway.admission import Admission
from replique.gateway.config import GatewayConfig
from replique.gateway.connection import Connection, json_response
from replique.gateway.metrics import GatewayMetrics
from replique.gateway.siblings import Siblings

logger = logging.getLogger(__name__)

_LARGE_BODY_BYTES = 128 * 2**10
_BULK_BODY_BYTES = 2 * 2**20
_POOLED_BYTES_PER_SCORE = 64
"""Writing this many takes about as long as writing one logprob."""
_CLIENT_LEFT = 499  # As nginx logs it.

_Result = TypeVar("_Result")


@dataclass(slots=True)
class _Call:
    route: str
    request_id: str
    connection: Connection
    arrival: float = field(default_factory=time.monotonic)
    exchange: Exchange | None = None


class Endpoint:
    def __init__(
        self, api: Api, config: GatewayConfig, metrics: GatewayMetrics, siblings: Siblings
    ) -> None:
        self._api = api
        self._config = config
        self._metrics = metrics
        self._admission = Admission(config, siblings)
        metrics.open_requests.set_function(lambda: siblings.own["requests"])
        # Few threads, since each competes with the event loop for the GIL. Each size has its own
        # queue, so a pipeline's batch does not delay an agent's history, nor that a short chat.
        self._small_jobs = ThreadPoolExecutor(2, "replique-small")
        self._large_jobs = ThreadPoolExecutor(1, "replique-large")
        self._bulk_jobs = ThreadPoolExecutor(1, "replique-bulk")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = Connection(scope, receive, send, self._config)
        call = _Call(scope["path"], scope["request_id"], connection)
        status = _CLIENT_LEFT
        try:
            with self._admission.admit() as reserve:
                body = await connection.read_body(reserve)
                await connection.while_connected(self._answer(call, body))
            status = 200
        except ClientDisconnect:
            pass
        except Exception as error:
            status = await self._fail(call, error)
            # Its frames hold the parsed body in a reference cycle, until a full collection.
            error.__traceback__ = error.__context__ = error.__cause__ = None
        finally:
            self._record(call, status)

    async def _answer(self, call: _Call, body: bytes) -> None:
        prepare = partial(self._prepare, call.route, body)
        exchange = await _off_loop(self._jobs_for(body), prepare)
        if isinstance(exchange, Response):
            await call.connection.respond(exchange)
            return
        call.exchange, completions, connection = exchange, exchange.completions, call.connection

        observe = self._metrics.observer(completions, call.arrival)
        async with self._api.generate(exchange, call.request_id, observe) as generation:
            self._metrics.prompt_tokens.inc(sum(len(each.prompt_ids) for each in completions))
            if exchange.streams:
                await connection.start_stream()
                await connection.write(exchange.opening())
                async for deltas in generation:
                    events = await self._written(*exchange.events(deltas))
                    if isinstance(events, bytes):
                        await connection.write(events)
                    else:
                        await self._write_pieces(connection, events)
            else:
                await generation.finish()
        self._metrics.record_reply(completions)

        scores = sum(each.prompt_logprob_count + each.output_logprob_count for each in completions)
        scores += sum(len(each.pooled) for each in completions) // _POOLED_BYTES_PER_SCORE
        if exchange.streams:
            closing = await self._written(exchange.closing, scores if exchange.closes_whole else 0)
            await connection.write(closing, last=True)
        elif scores > MANY_SCORES:
            reply = await _off_loop(self._large_jobs, exchange.whole)
            await connection.start_json()
            await self._write_pieces(connection, encode_in_pieces(reply))
            await connection.write(b"", last=True)
        else:
            await connection.respond(json_response(exchange.whole()))

    async def _write_pieces(self, connection: Connection, pieces: Iterator[bytes]) -> None:
        """Each is made once the client has room for it."""
        while piece := await _off_loop(self._large_jobs, partial(next, pieces, b"")):
            await connection.write(piece)

    def _prepare(self, route: str, body: bytes) -> Exchange | Response:
        prepared = self._api.prepare(route, decode(body))
        return prepared if isinstance(prepared, Exchange) else json_response(prepared)

    async def _written(self, job: Callable[[], _Result], scores: int) -> _Result:
        """Serialise a reply, on a thread if it has enough logprobs to block the event loop."""
        return await _off_loop(self._large_jobs, job) if scores > MANY_SCORES else job()

    def _jobs_for(self, body: bytes) -> ThreadPoolExecutor:
        if len(body) > _BULK_BODY_BYTES:
            return self._bulk_jobs
        return self._large_jobs if len(body) > _LARGE_BODY_BYTES else self._small_jobs

    async def _fail(self, call: _Call, error: Exception) -> int:
        status, _ = describe(error)
        if status == 500:
            logger.error("request failed", exc_info=error, extra={"request_id": call.request_id})
        if call.exchange and call.connection.streaming:
            await call.connection.write(call.exchange.failure(error), last=True)
        elif not call.connection.has_begun:  # Else the reply is left unfinished, which clients see.
            await call.connection.refuse(error)
        return status

    def _record(self, call: _Call, status: int) -> None:
        seconds = time.monotonic() - call.arrival
        self._metrics.requests.labels(call.route, status).inc()
        self._metrics.duration.labels(call.route).observe(seconds)
        completions = call.exchange.completions if call.exchange else []
        facts = {
            "request_id": call.request_id,
            "route": call.route,
            "status": status,
            "prompt_tokens": sum(len(each.prompt_ids) for each in completions),
            "output_tokens": sum(len(each.token_ids) for each in completions),
            "seconds": round(seconds, 3),
        }
        logger.info("request ended", extra=facts)


async def _off_loop(jobs: ThreadPoolExecutor, job: Callable[[], _Result]) -> _Result:
    return await asyncio.get_running_loop().run_in_executor(jobs, job)
