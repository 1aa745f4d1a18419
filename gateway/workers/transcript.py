"""What a request's reader has been given, so that another worker can carry on from there."""

from dataclasses import replace

from replique.core.request import GenerationRequest, TokenEvent


class Transcript:
    """Joins the events of several attempts into those of one undisturbed request."""

    __slots__ = ("_cached_tokens", "_request", "_steered", "fingerprint", "token_ids")

    def __init__(self, request: GenerationRequest) -> None:
        self.fingerprint = ""
        """Once the reader has seen one, only workers that have it may continue."""
        self.token_ids: list[int] = []
        self._request = request
        self._cached_tokens = 0
        self._steered = False

    def remainder(self) -> GenerationRequest:
        """The request that yields what is still to come."""
        request = self._request
        if not self.token_ids:
            return request
        return replace(
            request,
            resume_ids=[*request.resume_ids, *self.token_ids],
            sampling=replace(request.sampling, prompt_logprobs=None),
        )

    def record(self, event: TokenEvent) -> bool:
        """Note an event and make it the request's own. Return whether it is news to the reader."""
        if event.fingerprint:
            if self.fingerprint:
                return False
            self.fingerprint = event.fingerprint
        if not self.token_ids:
            self._cached_tokens = event.cached_tokens
        self.token_ids += event.token_ids
        event.request_id = self._request.request_id
        event.cached_tokens = self._cached_tokens
        event.steered = self._steered = self._steered or event.steered
        return True
