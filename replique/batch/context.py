"""How a recorded reply depends on the context length, which is no part of the fingerprint.

The context decides a reply when it cuts the output short, or when it sets the limit for
`finish_within_limit` or `truncate_prompt_tokens: -1`. A reply to `truncation: "auto"` does not show
whether turns were dropped, so it counts as decided too. Any other reply only has to fit.
"""

from typing import NamedTuple

from replique.batch.lines import Json
from replique.batch.records import Record, Request
from replique.frontend.truncation import room_for_turns

_AT_LIMIT = ("length", "incomplete", "max_tokens")
"""A choice's finish reason, a response's status, and a message's stop reason."""


class _Choice(NamedTuple):
    prompt_tokens: int
    total_tokens: int
    reached_limit: bool


def is_decided_by(context: int, record: Record) -> bool:
    """Whether a longer context could have given the record's request another reply."""
    request, choices = record.request, _choices(record)
    if drops_old_turns(request):
        return True
    if request.token_limit is None and (
        request.body.get("finish_within_limit")
        or any(each.reached_limit and each.total_tokens == context for each in choices)
    ):
        return True
    return _truncates_to_fit(request) and any(
        each.prompt_tokens == _prompt_room(request, context) for each in choices
    )


def deciding_context(record: Record) -> int | None:
    """The one context that gives this reply, or None if any that is long enough does."""
    if record.max_model_len is not None or record.request.token_limit is not None:
        return record.max_model_len
    # Older records lack the field, but a reply that was cut short still shows where.
    return next((each.total_tokens for each in _choices(record) if each.reached_limit), None)


def shortest_context(record: Record) -> int:
    """Any shorter context would have cut the reply or its prompt."""
    limit, choices = record.request.token_limit, _choices(record)
    if limit is None:
        return max((each.total_tokens for each in choices), default=0)
    if _truncates_to_fit(record.request):
        return max((each.prompt_tokens + max(limit, 1) for each in choices), default=0)
    return 0  # A request that does not fit is refused, and never answered differently.


def needs_prompt_ids(request: Request) -> bool:
    """`usage` gives only the sum of several prompts' lengths, and the rules above need each."""
    may_depend = request.token_limit is None or _truncates_to_fit(request)
    return may_depend and _has_several_prompts(request)


def options_for_context(context: int, record: Record) -> Json | None:
    """Options that make a model with a longer context reply as one with `context` does.

    None if there are none: a request has one token limit, and its prompts may need several.
    """
    request, lengths = record.request, {each.prompt_tokens for each in _choices(record)}
    if not lengths or (request.token_limit is None and len(lengths) > 1):
        return None
    options = {}
    if request.token_limit is None:
        options["max_completion_tokens"] = context - lengths.pop()
    if drops_old_turns(request):
        keep = request.body.get("truncate_prompt_tokens")
        keep = keep if isinstance(keep, int) else None
        options["truncate_prompt_tokens"] = room_for_turns(context, request.token_limit, keep)
    elif _truncates_to_fit(request):
        options["truncate_prompt_tokens"] = _prompt_room(request, context)
    return options


def input_tokens(usage: Json) -> int:
    """The whole prompt's. A message's `input_tokens` leaves out those that were cached."""
    return usage["input_tokens"] + (usage.get("cache_read_input_tokens") or 0)


def drops_old_turns(request: Request) -> bool:
    return request.url == "/v1/responses" and request.body.get("truncation") == "auto"


def _truncates_to_fit(request: Request) -> bool:
    return request.body.get("truncate_prompt_tokens") == -1


def _prompt_room(request: Request, context: int) -> int:
    return max(1, context - (request.token_limit or 1))


def _has_several_prompts(request: Request) -> bool:
    prompt = request.body.get("prompt")
    return isinstance(prompt, list) and len(prompt) > 1 and isinstance(prompt[0], str | list)


def _choices(record: Record) -> list[_Choice]:
    """Empty if the record does not show their lengths. It may have been edited by hand."""
    reply, several = record.reply, _has_several_prompts(record.request)
    try:
        usage, choices = reply["usage"], []
        for choice in reply.get("choices", [reply]):
            shared = usage.get("prompt_tokens") or input_tokens(usage)
            prompt = len(choice["prompt_token_ids"]) if several else int(shared)
            ending = choice.get("finish_reason") or choice.get("status") or choice["stop_reason"]
            output = len(record.request.resumed_tokens) + len(choice["token_ids"])
            choices.append(_Choice(prompt, prompt + output, ending in _AT_LIMIT))
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
        return []
    return choices
