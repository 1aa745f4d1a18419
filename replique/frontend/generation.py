"""Runs a request's completions side by side on a token stream."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from itertools import count
from typing import Self

from replique.core.adapters import UnknownAdapterError
from replique.core.request import TokenStream
from replique.errors import RequestError, UnavailableError
from replique.frontend.completion import Completion, Delta

# Callers may reuse a request id, but a worker needs each of its own to be unique.
_serials = count()
_TOKENS_PER_TURN = 2**19


class Generation:
    """An async context: entering waits until every completion is accepted, leaving aborts the rest.

    Each completion is read by a task of its own, so a slow consumer delays no stop and gets
    all the deltas since its last read at once.
    """

    def __init__(
        self,
        stream: TokenStream,
        completions: Sequence[Completion],
        request_id: str,
        fingerprint: Callable[[str], str],
        observe: Callable[[Delta], None] | None = None,
    ) -> None:
        self.completions = completions
        self._stream = stream
        self._request_id = request_id
        self._full_fingerprint = fingerprint
        self._observe = observe
        self._worker_fingerprints: dict[str, str] = {}
        """By adapter."""
        self._unaccepted = self._unfinished = len(completions)
        self._tasks: list[asyncio.Task[None]] = []
        self._deltas: list[Delta] = []
        self._wants_deltas = True
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def __aenter__(self) -> Self:
        try:
            await self._start()
            while self._unaccepted:
                await self._wait()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        while self._deltas or self._unfinished:
            if self._deltas:
                deltas, self._deltas = self._deltas, []
                yield deltas
            else:
                await self._wait()

    async def finish(self) -> Sequence[Completion]:
        """Wait for the end, in place of iterating."""
        self._wants_deltas = False
        while self._unfinished:
            await self._wait()
        return self.completions

    async def _start(self) -> None:
        """A prompt's choices start in one turn of the event loop, so that it is sent only once.

        Many long prompts take several turns, to let the loop's other work in.
        """
        tokens, prompt_ids = 0, None
        for choice, completion in enumerate(self.completions):
            if completion.prompt_ids is not prompt_ids:
                if tokens > _TOKENS_PER_TURN:
                    tokens = 0
                    await asyncio.sleep(0)
                    if self._error is not None:
                        raise self._error
                prompt_ids = completion.prompt_ids
                tokens += len(prompt_ids)
            self._tasks.append(asyncio.create_task(self._run(choice, completion)))

    async def _wait(self) -> None:
        if self._error is not None:
            raise self._error
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def _run(self, choice: int, completion: Completion) -> None:
        try:
            await self._read(choice, completion)
            self._unfinished -= 1
        except Exception as error:
            self._error = self._error or _for_caller(error, completion)
        self._wake()

    async def _read(self, choice: int, completion: Completion) -> None:
        while request := completion.next_request(f"{self._request_id}.{next(_serials)}"):
            async with aclosing(self._stream.generate(request)) as events:
                accepted = False
                async for event in events:
                    if not accepted:
                        accepted = True
                        warnings = dict.fromkeys([*completion.warnings, *event.warnings])
                        completion.warnings[:] = warnings
                        self._accept(completion, request.adapter, event.fingerprint)
                    elif event.fingerprint:
                        completion.fingerprint = self._full_fingerprint(event.fingerprint)
                    if event.token_ids or event.finish_reason:
                        self._publish(completion.feed(event, choice))
                        if completion.finish_reason:
                            return
        raise UnavailableError("The worker's stream ended before the reply did.")

    def _accept(self, completion: Completion, adapter: str, worker_fingerprint: str) -> None:
        differs = self._worker_fingerprints.get(adapter) not in (None, worker_fingerprint)
        if differs and not self._is_trained(adapter):
            raise UnavailableError("The workers changed to another fingerprint during the request.")
        self._worker_fingerprints[adapter] = worker_fingerprint
        if not completion.fingerprint:
            self._unaccepted -= 1
            self._wake()
        completion.fingerprint = self._full_fingerprint(worker_fingerprint)

    def _is_trained(self, adapter: str) -> bool:
        """Only one who changes weights or adapters expects a reply of several fingerprints."""
        state = self._stream.info().control
        return bool(state.weights_digest or (adapter and state.version))

    def _publish(self, delta: Delta) -> None:
        if self._observe is not None:
            self._observe(delta)
        if self._wants_deltas:
            self._deltas.append(delta)
            self._wake()


def _for_caller(error: Exception, completion: Completion) -> Exception:
    if isinstance(error, UnknownAdapterError) and completion.token_ids:  # In a later stage.
        return UnavailableError("The request's adapter was unloaded before its reply ended.")
    return completion.with_caller_field(error) if isinstance(error, RequestError) else error
