"""How many replies differ, and where they first diverge."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from replique.check.client import Reply

_CONTEXT_CHARACTERS = 30


def summarize(pairs: Sequence[tuple[Reply, Reply]]) -> list[str]:
    """The report's lines, from pairs of a reply sent alone and the same under load."""
    in_text = [(alone, loaded) for alone, loaded in pairs if alone.text != loaded.text]
    in_logprobs = [(alone, loaded) for alone, loaded in pairs if alone != loaded]
    lines = [f"{len(in_logprobs)} of {len(pairs)} replies differ"]
    if in_logprobs:
        lines[0] += f": {len(in_text)} in text, {len(in_logprobs) - len(in_text)} in logprobs only"
    if in_text:
        lines += _text_divergence(in_text)
    if diverging := [(a, b) for a, b in in_logprobs if a.logprobs != b.logprobs]:
        lines.append(_logprob_divergence(diverging))
    return lines


def _text_divergence(pairs: Sequence[tuple[Reply, Reply]]) -> list[str]:
    index, *texts = min((_first_difference(a.text, b.text), a.text, b.text) for a, b in pairs)
    window = slice(max(index - _CONTEXT_CHARACTERS, 0), index + _CONTEXT_CHARACTERS)
    return [
        f"text first parts at character {index}:",
        f"  alone:      {texts[0][window]!r}",
        f"  under load: {texts[1][window]!r}",
    ]


def _logprob_divergence(pairs: Sequence[tuple[Reply, Reply]]) -> str:
    index, *rows = min(
        (_first_difference(a.logprobs, b.logprobs), a.logprobs, b.logprobs) for a, b in pairs
    )
    alone, loaded = (row[index] if index < len(row) else "none" for row in rows)
    return f"logprobs first part at token {index}: {alone} alone, {loaded} under load"


def _first_difference(left: Sequence[Any], right: Sequence[Any]) -> int:
    return next(index for index, (a, b) in enumerate(zip_longest(left, right)) if a != b)
