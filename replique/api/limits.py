"""Bounds on what a request adds up to, since a small body can ask for many copies."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from replique.api.encoding import encode
from replique.errors import RequestError
from replique.frontend import Completion, Delta
from replique.frontend.frontend import Prompt
from replique.text.words import Budget

MAX_LOGPROB_COUNT = 2**23
"""Of the prompts, and again of the outputs. Alternatives count, as do the tokens of masks."""
MAX_TOKENIZING_STEPS = 3 * 2**20
"""As `Budget` counts them. This and the next three are the limits on work, and are scaled."""
MAX_PROMPT_LOGPROB_WEIGHT = 3 * 2**20
"""A scored token weighs `_POSITION_WEIGHT`, and each of its alternatives 1.

Each choice after the first adds `_CHOICE_WEIGHT`. So a context of 131,072 may have 20
alternatives.
"""
MAX_REPLY_VALUES = 2**22
"""Of a pooling model: 1,024 embeddings of 4,096."""
MAX_POOLED_TOKENS = 2**20
MAX_REPEATED_BYTES = 64 * 2**20
MAX_TOKENS_OF_TEXT = 2**22
"""Of all prompts together. Past 16 Mi characters, it is one for every four."""
MAX_STOP_CHARACTERS = 2**18
"""Of a batch whose prompts each have their own stop strings."""

_POSITION_WEIGHT = 4
_CHOICE_WEIGHT = 1024
_LONG_CONTEXT = 2**17


def with_context(scale: float, context: int) -> float:
    """A long context raises the limits on work, so that one prompt can always fill it."""
    return max(scale, context / _LONG_CONTEXT)


def tokenizing_budget(scale: float) -> Budget:
    return Budget(MAX_TOKENIZING_STEPS * scale)


def check_prompt_logprobs(completions: Sequence[Completion], scale: float) -> None:
    limit = MAX_PROMPT_LOGPROB_WEIGHT * scale
    scored = [each for each in completions if each.prompt_logprob_count]
    tokens = weight = 0
    for each in scored:
        top = each.sampling.prompt_logprobs or 0
        tokens += (count := each.prompt_logprob_count // (top + 1))
        weight += count * (_POSITION_WEIGHT + top)
    limit -= _CHOICE_WEIGHT * len(scored[1:])
    if weight > limit:
        raise RequestError(
            "",
            f"The request asks for the logprobs of {tokens} prompt tokens over all choices, and "
            f"with these alternatives the limit is {int(tokens * limit / weight)}; ask for fewer "
            "alternatives, split the request, or raise --max-body-bytes.",
        )


def check_stop_characters(field: str, stops: Iterable[Sequence[str]]) -> None:
    """`stops` has each prompt's stop strings. Equal lists are read once, and count once."""
    distinct = set(map(tuple, stops))
    if (count := sum(sum(map(len, each)) for each in distinct)) > MAX_STOP_CHARACTERS:
        reason = f"has {count} characters of stop strings, and the limit is {MAX_STOP_CHARACTERS}"
        raise RequestError(field, f"{reason}; split the request")


def token_counter(field: str, prompts: Sequence[Prompt]) -> Callable[[int], None]:
    """Stops a request's tokenising at the limit."""
    limit, count = max(MAX_TOKENS_OF_TEXT, sum(map(len, prompts)) // 4), 0

    def add(tokens: int) -> None:
        nonlocal count
        count += tokens
        if count > limit:
            raise RequestError(field, f"has more than {limit} tokens in all; split the request")

    return add


def check_logprob_count(completions: Sequence[Completion]) -> None:
    """An output counts here only for the tokens that it is sure to have. See `logprob_counter`."""
    if (count := sum(each.prompt_logprob_count for each in completions)) > MAX_LOGPROB_COUNT:
        raise _too_many_logprobs(str(count), "prompts")
    if (count := sum(map(_fewest_output_logprobs, completions))) > MAX_LOGPROB_COUNT:
        raise _too_many_logprobs(f"at least {count}", "outputs")


def logprob_counter(completions: Sequence[Completion]) -> Callable[[Delta], None]:
    """Fails a request once its outputs pass the limit. Most end long before their token limit."""
    count = 0

    def add(delta: Delta) -> None:
        nonlocal count
        if delta.logprobs:
            count += completions[delta.choice].count_logprobs(delta.logprobs)
            if count > MAX_LOGPROB_COUNT:
                raise _too_many_logprobs("too many", "outputs")

    return add


def check_repeated(field: str, values: Iterable[tuple[Any, int]]) -> None:
    """`values` are the parts of a request that its reply repeats, each with how many times."""
    size = 0
    for value, times in values:
        size += len(encode(value)) * times
        if size > MAX_REPEATED_BYTES:
            raise RequestError(
                field,
                f"would repeat more than {MAX_REPEATED_BYTES} bytes of prompts in the reply; "
                "ask for fewer choices, or split the request",
            )


def _fewest_output_logprobs(completion: Completion) -> int:
    sampling = completion.sampling
    if sampling.logprobs is None:
        return 0
    can_stop = not sampling.ignore_eos or sampling.stop_token_ids or completion.options.stop
    tokens = sampling.min_tokens if can_stop else sampling.max_tokens or sampling.min_tokens
    return tokens * (sampling.logprobs + 1)


def _too_many_logprobs(count: str, what: str) -> RequestError:
    return RequestError(
        "",
        f"The request asks for {count} logprobs of its {what}, and the limit is "
        f"{MAX_LOGPROB_COUNT}; ask for fewer alternatives or tokens, or split it.",
    )
