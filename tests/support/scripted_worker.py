"""A worker with no model, behind the real gRPC server.

Tests use it to stall or fail a worker at an exact token, and benchmarks to load a gateway with
more tokens than a CPU could compute. As a process: `python -m tests.support.scripted_worker`.
"""

import argparse
import asyncio
import math
import threading
import time
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

from replique.core.pooling import Pooler
from replique.core.request import TokenEvent, TokenLogprobs, WorkerInfo
from replique.core.validation import output_limit, validate
from replique.errors import OverloadedError, UnavailableError
from replique.inference.server import WorkerServer
from replique.runtime.rpc import RpcServer, Security
from tests.support.mesh import free_port

POOLER = Pooler(("embed", "token_embed", "classify"), 4096, "none")
"""Every pooling route takes it, and 1,024 prompts fill a reply."""


def scripted_token(request, position, vocab_size=512):
    """Depends on the request alone, like a real worker's, and is never a control token."""
    return 32 + (request.prompt_ids[0] + position * 7919 + position**2) % (vocab_size - 32)


def scripted_output(request):
    return [scripted_token(request, position) for position in range(request.sampling.max_tokens)]


def _top(count):
    return tuple((other, -1 / (other + 3)) for other in range(count))


class ScriptedWorker:
    def __init__(
        self,
        fingerprint="scripted",
        vocab_size=512,
        places=10_000,
        step_seconds=0.001,
        hold_at=None,
        max_model_len=2**20,
        longest_output=2**20,
        pools=False,
    ):
        pooler = POOLER if pools else None
        self.info = WorkerInfo(fingerprint, vocab_size, max_model_len, (2,), pooler=pooler)
        self.failure = None
        self.places = places
        self.stall = 0.0
        self.has_masks = True
        self.submissions = self.refusals = 0
        self.hold_at = hold_at
        """Requests stop at this many output tokens, until it is raised."""
        self.on_submit = lambda request: None
        self.live = {}
        self._longest_output = longest_output
        self._step_seconds = step_seconds
        self._lock = threading.Lock()
        self._closed = False
        threading.Thread(target=self._run, daemon=True).start()

    def connect(self, sink):
        def submit(*requests):
            for request in requests:
                validate(request, self.info)
            if len(self.live) + len(requests) > self.places:
                self.refusals += len(requests) == 1
                raise OverloadedError("the queue is full")
            for request in requests:
                self.on_submit(request)
            self.submissions += 1
            with self._lock:
                for each in requests:
                    fingerprint = self.info.fingerprint_for(each.adapter)
                    self.live[sink, each.request_id] = self._events(each, fingerprint)

        def abort(request_id):
            with self._lock:
                self.live.pop((sink, request_id), None)

        def close():
            with self._lock:
                self.live = {key: events for key, events in self.live.items() if key[0] != sink}

        return SimpleNamespace(submit=submit, abort=abort, close=close)

    def fail(self, error):
        self.failure = error
        with self._lock:
            for sink, request_id in self.live:
                sink([TokenEvent(request_id, error=UnavailableError("the worker has stopped"))])
            self.live = {}

    def stats(self):
        cache = {"pages_used": 0, "pages_total": 1, "cache_tokens": 16}
        return SimpleNamespace(running=len(self.live), waiting=0, **cache)

    def stalled_for(self):
        return self.stall

    def masks_available(self):
        return self.has_masks

    def close(self):
        self._closed = True

    def _run(self):
        while not self._closed:
            began = time.monotonic()
            outboxes = {}
            with self._lock:
                for key, events in list(self.live.items()):
                    if event := next(events):
                        outboxes.setdefault(key[0], []).append(event)
                        if event.finish_reason:
                            del self.live[key]
            for sink, events in outboxes.items():
                sink(events)
            time.sleep(max(began + self._step_seconds - time.monotonic(), 0.0002))

    def _events(self, request, fingerprint):
        yield TokenEvent(request.request_id, fingerprint=fingerprint)
        sampling, start = request.sampling, len(request.resume_ids)
        limit = min(output_limit(request, self.info.max_model_len), start + self._longest_output)
        if limit == 0:
            shape = POOLER.shape(request.pooling, request.prompt_ids) if request.pooling else (0,)
            pooled = b"\xab\xaa\xaa\xbe" * math.prod(shape)  # -1/3, which has many digits.
            yield TokenEvent(request.request_id, finish_reason="length", pooled=pooled)
        for position in range(start, limit):
            while self.hold_at is not None and position >= self.hold_at:
                yield None
            token = scripted_token(request, position, self.info.vocab_size)
            event = TokenEvent(request.request_id, (token,), cached_tokens=start)
            if sampling.logprobs is not None:
                event.logprobs = [TokenLogprobs(token, -1 / token, _top(sampling.logprobs))]
            if sampling.prompt_logprobs is not None and position == start:
                top = _top(sampling.prompt_logprobs)
                scored = request.prompt_ids[sampling.prompt_logprobs_start :]
                event.prompt_logprobs = [TokenLogprobs(each, -0.5, top) for each in scored]
            event.finish_reason = "length" if position == limit - 1 else None
            yield event


@asynccontextmanager
async def serving(listen=None, security=None, tokenizer_digest="", **options):
    """A `ScriptedWorker` that also has `.address`, `.server` and `.rpc`."""
    worker = ScriptedWorker(**options)
    worker.rpc = RpcServer(listen or f"127.0.0.1:{free_port()}", security or Security())
    worker.address = worker.rpc.address
    worker.server = WorkerServer(worker, worker.rpc, 10, tokenizer_digest)
    await worker.server.start()
    try:
        yield worker
    finally:
        worker.close()
        await worker.rpc.stop()


async def until(condition, timeout=60):
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.005)


async def _main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--listen", required=True, help="one worker for each of HOST:PORT,...")
    parser.add_argument("--vocab-size", type=int, default=512)
    parser.add_argument("--places", type=int, default=10_000)
    parser.add_argument("--step-seconds", type=float, default=0.001)
    parser.add_argument("--hold-at", type=int)
    parser.add_argument("--max-model-len", type=int, default=2**20)
    parser.add_argument("--longest-output", type=int, default=2**20)
    parser.add_argument("--pools", action="store_true")
    options = vars(parser.parse_args())
    async with AsyncExitStack() as stack:
        for address in options.pop("listen").split(","):
            await stack.enter_async_context(serving(address, **options))
        print("serving", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_main())
