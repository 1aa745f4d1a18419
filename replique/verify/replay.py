"""Asking for a recorded reply again, with its own tokens as the draft.

A draft is checked in one pass by the ordinary sampler and never changes the result. So the replay
is the model's true reply whatever the record says, and it is quick when the record is right.
"""

from typing import Protocol

from replique.batch.lines import Json
from replique.batch.records import Record
from replique.errors import RequestError

_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens")
"""In order of precedence."""
_DELIVERY = ("model", "stream", "stream_options", "draft_token_ids")
"""Fields that are dropped, since they never change a reply. The fingerprint names the model."""
_SHAPED_BY_LIMIT = ("finish_within_limit", "truncate_prompt_tokens")
"""With one of these, another token limit would give other tokens."""


class Target(Protocol):
    """A model to ask: a server, or one in this process."""

    fingerprint: str
    concurrency: int

    async def call(self, url: str, body: Json) -> Json:
        """The whole reply. A `RequestError` is the model's refusal of this request."""
        ...


async def replay(record: Record, outputs: list[list[int]], target: Target) -> Json:
    request = record.seeded_request
    body = {name: value for name, value in request.body.items() if name not in _DELIVERY}
    body["return_token_ids"] = True
    shortcuts = {"draft_token_ids": outputs} | _tight_limit(body, outputs)
    while True:
        try:
            return await target.call(request.url, body | shortcuts)
        except RequestError as error:
            # The draft may be invalid, or the limit past the context. Retry without that one.
            if not shortcuts:
                raise
            shortcuts.pop(error.field if error.field in shortcuts else next(reversed(shortcuts)))


def _tight_limit(body: Json, outputs: list[list[int]]) -> Json:
    """Stop one token past the record: enough to show a missing token, and it bounds the cost."""
    limit = max(map(len, outputs), default=0) + 1
    own = next((body[name] for name in _LIMITS if body.get(name) is not None), None)
    tighter = own is None or (isinstance(own, int) and own > limit)
    shaped = any(body.get(name) for name in _SHAPED_BY_LIMIT)
    return {_LIMITS[0]: limit} if tighter and not shaped else {}
