"""The token stream of a worker in this process."""

import asyncio
import itertools
from collections.abc import AsyncGenerator
from dataclasses import replace
from weakref import WeakKeyDictionary, ref

from replique.core.events import EventQueue, TokenRun
from replique.core.request import GenerationRequest, TokenEvent, WorkerInfo
from replique.inference.worker import Worker

_READERS_PER_TURN = 32
_REST_SECONDS = 0.004
"""About ten times what those readers take, which leaves the interpreter to the step loop."""


class LocalStream:
    """A `TokenStream` that any number of event loops may use at once."""

    def __init__(self, worker: Worker, whole: bool = False) -> None:
        """With `whole`, tokens wait for the request's end, or for other news of it."""
        self._worker = worker
        self._mailbox_kind = _GatheringMailbox if whole else _Mailbox
        self._numbers = itertools.count()
        self._mailboxes: WeakKeyDictionary[asyncio.AbstractEventLoop, _Mailbox]
        self._mailboxes = WeakKeyDictionary()

    def info(self) -> WorkerInfo:
        self._worker.check_serving()
        return self._worker.info

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[TokenEvent, None]:
        loop = asyncio.get_running_loop()
        if loop not in self._mailboxes:
            self._mailboxes[loop] = self._mailbox_kind(self._worker, loop)
        mailbox = self._mailboxes[loop]
        key = f"{request.request_id}#{next(self._numbers)}"  # Callers' ids may repeat.
        queue = mailbox.queues[key] = EventQueue()
        try:
            mailbox.channel.submit(replace(request, request_id=key))
            while True:
                while not queue.events:
                    await queue.woken()
                event = queue.pop()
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
    """One event loop's channel, so that a step wakes the loop once and not once a request.

    Many readers take turns, and meanwhile their tokens gather. A first or last token never waits.
    """

    def __init__(self, worker: Worker, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = ref(loop)
        self.queues: dict[str, EventQueue] = {}
        self._unread: dict[EventQueue, None] = {}
        self._is_resting = False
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
                queue.events.append(event)
                if event.finish_reason or event.queue_seconds or not event.token_ids:
                    queue.wake()
                else:
                    self._unread[queue] = None
        if not self._is_resting:
            self._wake_readers()

    def _wake_readers(self) -> None:
        longest_waiting = list(itertools.islice(self._unread, _READERS_PER_TURN))
        for queue in longest_waiting:
            del self._unread[queue]
            queue.wake()
        self._is_resting = len(longest_waiting) == _READERS_PER_TURN
        if self._is_resting:
            asyncio.get_running_loop().call_later(_REST_SECONDS, self._wake_readers)


class _GatheringMailbox(_Mailbox):
    """Joins tokens on the step loop's thread, so most steps do not wake the event loop at all."""

    def _post(self, events: list[TokenEvent]) -> None:
        due = []
        for event in events:
            if not (queue := self.queues.get(event.request_id)):
                continue
            if not event.token_ids:
                due += [queue.gathered.merged(), event] if queue.gathered else [event]
                queue.gathered = None
                continue
            if run := queue.gathered:
                run.add(event)
            else:
                run = queue.gathered = TokenRun(event)
            if event.finish_reason:
                due.append(run.merged())
        if due:
            super()._post(due)
