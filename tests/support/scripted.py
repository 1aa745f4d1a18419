"""A token stream that plays a script, and a real gateway in front of it."""

import asyncio
import contextlib
import json
import socket
import threading
from functools import cache
from itertools import cycle

import httpx

from replique.core.request import TokenEvent, TokenLogprobs, WorkerInfo
from replique.core.validation import output_limit, validate
from replique.errors import UnavailableError
from replique.frontend import Frontend
from replique.gateway.app import create_app
from replique.gateway.config import GatewayConfig
from replique.gateway.protocol import http_server
from replique.runtime.hub import resolve_model
from replique.text.tokenizer import Tokenizer
from tests.support.mesh import SMOL_MODEL, wait_until

END = 2
"""SmolLM2's end token."""


@cache
def smol_folder():
    return resolve_model(SMOL_MODEL, weights=False)


@cache
def smol_tokenizer():
    return Tokenizer(smol_folder())


class ScriptedStream:
    """Answers every request with the same tokens, up to its limit or an end token."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.model = WorkerInfo("scripted", 49152, 8192, (END,))
        self.requests = []
        self.live = 0
        self.refusal = None
        """Raised in place of accepting a request."""
        self.say("Hello there.")

    def say(self, script, *, groups=(1,), then=END):
        """`then` is the end token, an error to raise, or None to hang."""
        self._script = smol_tokenizer().encode(script) if isinstance(script, str) else list(script)
        self._groups, self._then = groups, then
        return self._script

    def info(self):
        if self.model is None:
            raise UnavailableError("No worker is up.")
        return self.model

    async def generate(self, request):
        validate(request, self.info())
        self.requests.append(request)
        if self.refusal:
            raise self.refusal
        self.live += 1
        try:
            yield TokenEvent(request.request_id, fingerprint=self.model.fingerprint)
            for event in self._events(request):
                await asyncio.sleep(0)
                yield event
                if event.finish_reason:
                    return
            if self._then is not None:
                raise self._then
            await asyncio.Event().wait()
        finally:
            self.live -= 1

    def _events(self, request):
        sampling = request.sampling
        tokens = self._script + ([END] if self._then == END else [])
        limit = output_limit(request, self.model.max_model_len)
        tokens, finish = tokens[:limit], "length" if len(tokens) >= limit else None
        ends = {END, *sampling.stop_token_ids}
        if stops := [index for index, token in enumerate(tokens) if token in ends]:
            tokens, finish = tokens[: stops[0] + 1], "stop"

        prompt = request.prompt_ids[sampling.prompt_logprobs_start :]
        prompt_scores = _scores(prompt, sampling.prompt_logprobs)
        start = len(request.resume_ids)
        for size in cycle(self._groups):
            group, start = tokens[start : start + size], start + size
            last = start >= len(tokens)
            if group or finish:
                scores = _scores(group, sampling.logprobs)
                reason = finish if last else None
                yield TokenEvent(request.request_id, group, scores, prompt_scores, reason)
            prompt_scores = ()
            if last:
                return


def _scores(token_ids, top):
    if top is None:
        return ()
    alternatives = tuple((100 + rank, -1.0 - rank) for rank in range(top))
    return [TokenLogprobs(token, -token / 1024, alternatives, token + 1) for token in token_ids]


@cache
def _smol_frontend():
    return Frontend(smol_folder(), ScriptedStream())


def scripted_frontend():
    """SmolLM2's frontend, loaded once, with its stream reset."""
    _smol_frontend().stream.reset()
    return _smol_frontend()


@contextlib.contextmanager
def serve_gateway(frontend, ready=None, **settings):
    """An httpx client of a uvicorn server on a thread. The model is called "smol"."""
    config = GatewayConfig(("smol",), **settings)
    server = http_server(create_app(frontend, config, ready=ready), config)
    server.config.timeout_graceful_shutdown = 1
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started, interval=0.005)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with httpx.Client(base_url=url, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def read_events(response):
    """The JSON of a finished stream's events, with "[DONE]" as a string."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    lines = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]
