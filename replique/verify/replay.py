"""Asking for a recorded reply again, with its own tokens as the draft.

A draft is checked in one pass by the ordinary sampler and never changes the result. So the replay
is the model's true reply whatever the record says, and it is quick when the record is right.
"""

from typing import Protocol

from replique.batch.context import (
    deciding_context,
    drops_old_turns,
    options_for_context,
    shortest_context,
)
from replique.batch.lines import Json
from replique.batch.records import TOKEN_LIMITS, Record, Request
from replique.errors import RepliqueError, RequestError

_DELIVERY = ("model", "lora_path", "stream", "stream_options", "draft_token_ids")
"""Fields that are dropped, since they never change a reply. The fingerprint names the weights."""
_SHAPED_BY_LIMIT = ("finish_within_limit", "truncate_prompt_tokens")
"""With one of these, another token limit would give other tokens."""


class ContextMismatchError(RepliqueError):
    """The record cannot be replayed with the target's context length."""

    def __init__(self, need: str, context: int) -> None:
        super().__init__(f"{need}, and this model has {context}")


class Target(Protocol):
    """A model to ask: a server, or one in this process."""

    fingerprint: str
    adapters: dict[str, str]
    """The name of each loaded one, by the fingerprint of its replies."""
    max_model_len: int
    concurrency: int

    async def call(self, url: str, body: Json) -> Json:
        """The whole reply. A `RequestError` is the model's refusal of this request."""
        ...


async def replay(record: Record, outputs: list[list[int]], target: Target) -> Json:
    request = record.seeded_request
    body = {name: value for name, value in request.body.items() if name not in _DELIVERY}
    body |= {"return_token_ids": True, **_context_options(record, target.max_model_len)}
    if adapter := target.adapters.get(record.fingerprint):
        body["lora_path"] = adapter
    outputs = [request.resumed_tokens + each for each in outputs]
    shortcuts = {"draft_token_ids": outputs} | _tight_limit(Request(request.url, body), outputs)
    while True:
        try:
            return await target.call(request.url, body | shortcuts)
        except RequestError as error:
            # The draft may be invalid, or the limit past the context. Retry without that one.
            if not shortcuts:
                raise
            shortcuts.pop(error.field if error.field in shortcuts else next(reversed(shortcuts)))


def _context_options(record: Record, context: int) -> Json:
    """What makes a model with this context reply as the record's model did."""
    needed = deciding_context(record)
    if needed is None and (shortest := shortest_context(record)) > context:
        raise ContextMismatchError(f"it needs a --max-model-len of {shortest} or more", context)
    if needed in (None, context):
        return {}
    # A reply that is cut short and does not say why may have been cut by hand.
    if record.max_model_len and record.max_model_len < context:
        options = options_for_context(record.max_model_len, record)
        if options is not None:
            return options
    raise ContextMismatchError(f"it needs a --max-model-len of {needed}", context)


def _tight_limit(request: Request, outputs: list[list[int]]) -> Json:
    """Stop one token past the record: enough to show a missing token, and it bounds the cost."""
    limit = max(map(len, outputs), default=0) + 1
    tighter = request.token_limit is None or request.token_limit > limit
    shaped = any(map(request.body.get, _SHAPED_BY_LIMIT)) or drops_old_turns(request)
    return {TOKEN_LIMITS[0]: limit} if tighter and not shaped else {}
