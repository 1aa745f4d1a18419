"""Bounds on what one request's choices add up to, since a small body can ask for many copies."""

from collections.abc import Sequence

from replique.errors import RequestError
from replique.frontend import Completion

MAX_TOTAL_SIZE = 2**27
MAX_PROMPT_SCORES = 2**23


def check_totals(completions: Sequence[Completion]) -> None:
    if (size := sum(each.size for each in completions)) > MAX_TOTAL_SIZE:
        raise RequestError(
            completions[0].options.field_path("n"),
            f"{len(completions)} choices, each with its prompt and constraint, come to {size} "
            f"tokens and characters; split them into requests of at most {MAX_TOTAL_SIZE}",
        )
    if (scores := sum(each.prompt_logprob_count for each in completions)) > MAX_PROMPT_SCORES:
        raise RequestError(
            "",
            f"The request asks for {scores} logprobs of its prompts, and the limit is "
            f"{MAX_PROMPT_SCORES}; ask for fewer alternatives, or split it.",
        )
