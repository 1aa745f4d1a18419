"""The token stream of a worker in this process."""

import asyncio
import itertools
from collections.abc import AsyncGenerator
from dataclasses import replace
from weakref import WeakKeyDictionary, ref

from replique.core.request import GenerationRequest, TokenEvent, WorkerInfo
from replique.inference.worker import Worker


class LocalStream:
    """A `TokenStream` that any number of event loops may use at once."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._numbers = itertools.count()
        self._mailboxes: WeakKeyDictionary[asyncio.AbstractEventLoop, _Mailbox]
        self._mailboxes = WeakKeyDictionary()

    def info(self) -> WorkerInfo:
        self._worker.check_serving()
        return self._worker.info

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[TokenEvent, None]:
        loop = asyncio.get_running_loop()
        if loop not in self._mailboxes:
            self._mailboxes[loop] = _Mailbox(self._worker, loop)
        mailbox = self._mailboxes[loop]
        key = f"{request.request_id}#{next(self._numbers)}"  # Callers' ids may repeat.
        events = mailbox.queues[key] = asyncio.Queue()
        try:
            mailbox.channel.submit(replace(request, request_id=key))
            while True:
                event = await events.get()
                if event.error:
                    raise event.error
                event.request_id = request.request_id
                yield event
                if event.finish_reason:
                    return
        finally:
            del mailbox.queues[key]
            mailbox.channel.abort(key)


class _Mailbox:
    """One event loop's channel, so that a step wakes the loop once and not once a request."""

    def __init__(self, worker: Worker, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = ref(loop)
        self.queues: dict[str, asyncio.Queue[TokenEvent]] = {}
        self.channel = worker.connect(self._post)

    def _post(self, events: list[TokenEvent]) -> None:
        loop = self._loop()
        if loop is None or loop.is_closed():
            self.channel.close()
        else:
            loop.call_soon_threadsafe(self._deal, events)

    def _deal(self, events: list[TokenEvent]) -> None:
        for event in events:
            if queue := self.queues.get(event.request_id):
                queue.put_nowait(event)
