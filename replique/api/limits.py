"""Bounds on what a request adds up to, since a small body can ask for many copies."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from replique.api.encoding import encode
from replique.errors import RequestError
from replique.frontend import Completion, Delta
from replique.frontend.frontend import Prompt

MAX_LOGPROB_COUNT = 2**23
"""Of the prompts, and again of the outputs. Alternatives count, as do the tokens of masks."""
MAX_REPEATED_BYTES = 64 * 2**20
MAX_TOKENS_OF_TEXT = 2**22
"""Of all prompts together. Past 16 Mi characters, it is one for every four."""
MAX_STOP_CHARACTERS = 2**18
"""Of a batch whose prompts each have their own stop strings."""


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
