"""A request's output so far, from which another worker can resume it."""

from dataclasses import replace

from replique.core.adapters import Adapter
from replique.core.request import GenerationRequest, TokenEvent


class Transcript:
    """Joins the events of several attempts into those of one undisturbed request."""

    __slots__ = ("_cached_tokens", "_request", "_steered", "adapter", "fingerprint", "token_ids")

    def __init__(self, request: GenerationRequest, adapter: Adapter | None = None) -> None:
        self.adapter = adapter
        """What the request's adapter was at its arrival."""
        self.fingerprint = ""
        """The one that makes its tokens. Only new weights or a replaced adapter change it."""
        self.token_ids: list[int] = []
        self._request = request
        self._cached_tokens = 0
        self._steered = False

    def resume_request(self) -> GenerationRequest:
        """The request that generates the rest of the output."""
        request = self._request
        if not self.token_ids:
            return request
        return replace(
            request,
            resume_ids=[*request.resume_ids, *self.token_ids],
            sampling=replace(request.sampling, prompt_logprobs=None),
        )

    def record(self, event: TokenEvent) -> bool:
        """Store an event's tokens and hide the failover in it. False for a second acceptance."""
        if event.fingerprint:
            if event.fingerprint == self.fingerprint and not event.finish_reason:
                return False
            self.fingerprint = event.fingerprint
        if not self.token_ids:
            self._cached_tokens = event.cached_tokens
        self.token_ids += event.token_ids
        event.request_id = self._request.request_id
        event.cached_tokens = self._cached_tokens
        event.steered = self._steered = self._steered or event.steered
        return True
