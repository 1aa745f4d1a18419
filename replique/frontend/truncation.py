"""Shortening a prompt on request: by tokens, or a conversation by its oldest turns."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate, count
from operator import neg

from replique.frontend.chat import Chat
from replique.frontend.messages import ChatMessage
from replique.frontend.options import Options

_CHARACTERS_PER_TOKEN = 4
_MARKUP_CHARACTERS = 16
_SECANT_TRIES = 6


def truncate_tokens(
    token_ids: Sequence[int], options: Options, context: int, added: tuple[int, int] = (0, 0)
) -> Sequence[int]:
    """Apply `truncate_prompt_tokens`. The tokens `added` before and after, such as BOS, stay."""
    keep = options.truncate_prompt_tokens
    if keep == -1:
        keep = max(1, context - (options.max_tokens or 1))
    if not keep or len(token_ids) <= keep:
        return token_ids
    before, after = added if sum(added) < keep else (0, 0)
    head = keep - after if options.truncation_side == "right" else before
    return [*token_ids[:head], *token_ids[len(token_ids) - (keep - head) :]]


def room_for_turns(context: int, max_tokens: int | None, keep: int | None) -> int:
    """The most tokens for a conversation. An output with no limit is left an eighth."""
    return keep if keep and keep > 0 else max(1, context - (max_tokens or context // 8 or 1))


def drop_oldest_turns(chat: Chat, length: Callable[[Chat], int], room: int) -> Chat:
    """The longest ending of a conversation that fits, or else the shortest that makes sense.

    System messages and the last user message always stay. After that message an agent's oldest
    steps go, each with its tool results.
    """
    roles = [message.role for message in chat.messages]
    users = [index for index, role in enumerate(roles) if role == "user"]
    last_user = users[-1] if users else -1
    steps = [
        index
        for index in range(last_user + 2, len(roles))
        if roles[index] == "assistant" != roles[index - 1]
    ]

    def ending(start: int) -> Chat:
        messages = [
            message
            for index, message in enumerate(chat.messages)
            if index >= start or index == last_user or message.role in ("system", "developer")
        ]
        return chat.model_copy(update={"messages": messages})

    starts = sorted({0, *users, *steps})
    sizes = list(accumulate(map(_characters, reversed(chat.messages))))[::-1]
    sizes = [sizes[start] for start in starts]
    return ending(starts[_first_that_fits(sizes, lambda at: length(ending(starts[at])), room)])


def _characters(message: ChatMessage) -> int:
    return len(message.content) + sum(map(len, message.argument_texts())) + _MARKUP_CHARACTERS


def _first_that_fits(sizes: Sequence[int], length: Callable[[int], int], room: int) -> int:
    """Or else the last. `sizes` descend, and are roughly in proportion to the lengths.

    The secant method. It needs fewer tries than bisection, and each tokenises a whole prompt.
    """
    too_long, fitting = -1, len(sizes) - 1
    last_size, last_length, aim = 0, 0, float(_CHARACTERS_PER_TOKEN * room)
    for attempt in count():
        if fitting - too_long == 1:
            break
        at = min(bisect_left(sizes, -aim, lo=too_long + 1, key=neg), fitting - 1)
        if attempt >= _SECANT_TRIES:
            at = (too_long + fitting) // 2
        size, tokens = sizes[at], length(at)
        too_long, fitting = (too_long, at) if tokens <= room else (at, fitting)
        if tokens != last_length:
            aim = size + (room - tokens) * (size - last_size) / (tokens - last_length)
        last_size, last_length = size, tokens
    return fitting
