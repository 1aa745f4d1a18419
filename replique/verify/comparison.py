"""The first place where a recorded reply is not the model's."""

from collections.abc import Sequence
from typing import Any

from replique.batch.lines import Json
from replique.errors import RequestError
from replique.frontend.fields import join_path

_NOT_THE_MODELS = ("id", "created", "created_at", "model", "max_output_tokens", "_request_id")
"""A reply's own fields that say nothing of the output."""
_VARYING = ("prompt_tokens_details", "input_tokens_details")
_ESSENTIAL = (
    *("message", "role", "content", "text", "tool_calls", "function", "name", "arguments"),
    *("finish_reason", "logprobs", "steered", "output", "status", "type"),
)
"""A record may leave out any other field, since a later release may add some."""


def outputs(reply: Json) -> list[list[int]]:
    """Each choice's token ids."""
    choices = reply.get("choices", [reply])
    if not isinstance(choices, list) or not all(isinstance(each, dict) for each in choices):
        raise RequestError("response.choices", "must be an array of objects")
    token_ids = [choice.get("token_ids") for choice in choices]
    if not all(isinstance(ids, list) and set(map(type, ids)) <= {int} for ids in token_ids):
        raise RequestError("response", 'has no token ids; ask with "return_token_ids": true')
    return token_ids


def first_difference(recorded: Json, replayed: Json) -> str | None:
    """Tokens come first, since all the rest follows from them."""
    claimed, actual = outputs(recorded), outputs(replayed)
    if len(claimed) != len(actual):
        return f"it has {len(claimed)} choices, but the request asks for {len(actual)}"
    for index, pair in enumerate(zip(claimed, actual, strict=True)):
        if difference := _token_difference(*pair):
            return f"choice {index}: {difference}" if len(actual) > 1 else difference
    stated = {name: value for name, value in recorded.items() if name not in _NOT_THE_MODELS}
    return _difference("", stated, replayed)


def _token_difference(claimed: list[int], actual: list[int]) -> str | None:
    if claimed == actual:
        return None
    same = _common_length(claimed, actual)
    if same == len(claimed):
        return f"token {same} is missing; the model goes on with {actual[same]}"
    if same == len(actual):
        return f"token {same} is {claimed[same]}, but the model's reply has ended"
    return f"token {same} is {claimed[same]}, but the model gives {actual[same]}"


def _difference(path: str, claimed: Any, actual: Any) -> str | None:
    if isinstance(claimed, dict) and isinstance(actual, dict):
        # Clients write null for the fields that a reply did not have.
        steps = [
            name
            for name in {**actual, **claimed}
            if name not in _VARYING and (name in _ESSENTIAL or claimed.get(name) is not None)
        ]
        pairs = [(name, claimed.get(name), actual.get(name)) for name in steps]
    elif isinstance(claimed, list) and isinstance(actual, list):
        if len(claimed) != len(actual):
            return f"{path} has {len(claimed)} entries, but the model gives {len(actual)}"
        pairs = list(zip(range(len(actual)), claimed, actual, strict=True))
    elif claimed == actual or (claimed == [] and actual is None):
        return None
    elif isinstance(claimed, str) and isinstance(actual, str) and len(claimed + actual) > 60:
        same = _common_length(claimed, actual)
        return (
            f"{path} has {claimed[same:][:30]!r} at character {same}, "
            f"but the model gives {actual[same:][:30]!r}"
        )
    else:
        return f"{path} is {_shown(claimed)}, but the model gives {_shown(actual)}"
    for step, *values in pairs:
        if values[0] != values[1] and (found := _difference(join_path(path, step), *values)):
            return found
    return None


def _common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    shorter = min(len(first), len(second))
    return next((index for index in range(shorter) if first[index] != second[index]), shorter)


def _shown(value: Any) -> str:
    return "none" if value is None else f"{value!r:.80}"
