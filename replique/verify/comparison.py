"""The first place where a recorded reply is not the model's."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from replique.batch.context import input_tokens
from replique.batch.lines import Json
from replique.errors import RequestError
from replique.frontend.fields import join_path

_IGNORED = ("id", "created", "created_at", "model", "max_output_tokens", "_request_id")
"""Top-level fields that are not part of the output."""
_VARYING = ("prompt_tokens_details", "input_tokens_details", "cache_read_input_tokens")
"""Prefix cache hits, which differ between runs."""
_REQUIRED = (
    *("message", "role", "content", "text", "tool_calls", "function", "name", "arguments"),
    *("finish_reason", "logprobs", "steered", "output", "status", "type", "input", "thinking"),
)
"""A record may leave out any other field, since a later release may add some."""
_WRITTEN_BY_MODEL = ("input", "arguments")
"""Objects of which a record may leave out nothing."""


def outputs(reply: Json) -> list[list[int]]:
    """Each choice's token ids."""
    choices = reply.get("choices", [reply])
    if not isinstance(choices, list) or not all(isinstance(each, dict) for each in choices):
        raise RequestError("response.choices", "must be an array of objects")
    token_ids = [choice.get("token_ids") for choice in choices]
    if not all(isinstance(ids, list) and set(map(type, ids)) <= {int} for ids in token_ids):
        raise RequestError("response", 'has no token ids; ask with "return_token_ids": true')
    return token_ids


def was_aborted(reply: Json) -> bool:
    """Whether a pause ended it, in any route's words. `outputs` has checked its choices."""
    return (
        any(each.get("finish_reason") == "abort" for each in reply.get("choices", ()))
        or reply.get("stop_reason") == "pause_turn"
        or (reply.get("status") == "incomplete" and not reply.get("incomplete_details"))
    )


def first_difference(recorded: Json, replayed: Json) -> str | None:
    """Tokens come first, since all the rest follows from them."""
    recorded_ids, replayed_ids = outputs(recorded), outputs(replayed)
    if len(recorded_ids) != len(replayed_ids):
        return f"it has {len(recorded_ids)} choices, but the request asks for {len(replayed_ids)}"
    for index, pair in enumerate(zip(recorded_ids, replayed_ids, strict=True)):
        if difference := _token_difference(*pair):
            return f"choice {index}: {difference}" if len(replayed_ids) > 1 else difference
    stated = {name: value for name, value in recorded.items() if name not in _IGNORED}
    return _difference("", _as_if_uncached(stated), _as_if_uncached(replayed))


def _as_if_uncached(reply: Json) -> Json:
    with suppress(LookupError, TypeError):
        return reply | {"usage": reply["usage"] | {"input_tokens": input_tokens(reply["usage"])}}
    return reply


def _token_difference(recorded: list[int], replayed: list[int]) -> str | None:
    if recorded == replayed:
        return None
    same = _common_length(recorded, replayed)
    if same == len(recorded):
        return f"token {same} is missing; the model goes on with {replayed[same]}"
    if same == len(replayed):
        return f"token {same} is {recorded[same]}, but the model's reply has ended"
    return f"token {same} is {recorded[same]}, but the model gives {replayed[same]}"


def _difference(path: str, recorded: Any, replayed: Any) -> str | None:
    is_ours = path.rpartition(".")[2] not in _WRITTEN_BY_MODEL
    if is_ours and isinstance(recorded, dict) and isinstance(replayed, dict):
        # Clients write null for the fields that a reply did not have.
        steps = [
            name
            for name in {**replayed, **recorded}
            if name not in _VARYING and (name in _REQUIRED or recorded.get(name) is not None)
        ]
        pairs = [(name, recorded.get(name), replayed.get(name)) for name in steps]
    elif isinstance(recorded, list) and isinstance(replayed, list):
        if len(recorded) != len(replayed):
            return f"{path} has {len(recorded)} entries, but the model gives {len(replayed)}"
        pairs = list(zip(range(len(replayed)), recorded, replayed, strict=True))
    elif recorded == replayed or (recorded == [] and replayed is None):
        return None
    elif isinstance(recorded, str) and isinstance(replayed, str) and len(recorded + replayed) > 60:
        same = _common_length(recorded, replayed)
        return (
            f"{path} has {recorded[same:][:30]!r} at character {same}, "
            f"but the model gives {replayed[same:][:30]!r}"
        )
    else:
        return f"{path} is {_shown(recorded)}, but the model gives {_shown(replayed)}"
    for step, *values in pairs:
        if values[0] != values[1] and (found := _difference(join_path(path, step), *values)):
            return found
    return None


def _common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    shorter = min(len(first), len(second))
    return next((index for index in range(shorter) if first[index] != second[index]), shorter)


def _shown(value: Any) -> str:
    return "none" if value is None else f"{value!r:.80}"
