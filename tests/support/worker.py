"""Blocking calls to a worker in this process."""

import queue
from dataclasses import dataclass, field

from replique.core.request import GenerationRequest, SamplingParams


@dataclass
class Reply:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish_reason: str | None = None
    error: Exception | None = None
    cached_tokens: int = field(default=0, compare=False)
    fingerprint: str = field(default="", compare=False)
    events: int = field(default=0, compare=False)

    def take(self, event):
        self.token_ids += event.token_ids
        self.logprobs += event.logprobs
        self.prompt_logprobs += event.prompt_logprobs
        self.finish_reason, self.error = event.finish_reason, event.error
        self.cached_tokens = event.cached_tokens
        self.fingerprint = event.fingerprint or self.fingerprint
        self.events += 1

    @property
    def done(self):
        return bool(self.finish_reason or self.error)


class Caller:
    def __init__(self, worker):
        self._steps = queue.SimpleQueue()
        self.channel = worker.connect(self._steps.put)
        self.replies = {}

    def submit(self, *requests):
        self.replies |= {each.request_id: Reply() for each in requests}
        self.channel.submit(*requests)

    def abort(self, request_id):
        self.channel.abort(request_id)
        del self.replies[request_id]

    @property
    def busy(self):
        return not all(reply.done for reply in self.replies.values())

    def read(self):
        """Take one step's events."""
        for event in self._steps.get(timeout=300):
            if event.request_id in self.replies:
                self.replies[event.request_id].take(event)

    def finish(self):
        while self.busy:
            self.read()


def generate(worker, requests):
    caller = Caller(worker)
    caller.submit(*requests)
    caller.finish()
    return [caller.replies[each.request_id] for each in requests]


def request(prompt_ids, request_id="request", *, grammar=None, draft_ids=(), **sampling):
    sampling = SamplingParams(**{"temperature": 0, **sampling})
    return GenerationRequest(request_id, prompt_ids, sampling, grammar, draft_ids=draft_ids)
