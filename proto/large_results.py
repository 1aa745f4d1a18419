"""Keeps messages small where results are large, since gRPC holds each three times over."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from replique.core.logprob_table import LogprobTable
from replique.core.request import TokenEvent, TokenLogprobs

_LARGE_BYTES = 2**19
_BYTES_PER_LOGPROB = 16
_LOGPROBS_IN_A_PART = 2**18


def message_starts(events: Sequence[TokenEvent]) -> list[int]:
    """A message ends after a scored or pooled prompt that makes it large."""
    starts, size = [0], 0
    for index, each in enumerate(events[:-1], 1):
        if scored := each.prompt_logprobs:
            size += _BYTES_PER_LOGPROB * len(scored) * _width(scored)
        if (size := size + len(each.pooled)) > _LARGE_BYTES:
            starts.append(index)
            size = 0
    return starts


def split_tables(events: Iterable[TokenEvent]) -> Iterator[TokenEvent]:
    """A long prompt's first logprobs go ahead of their event, in events that have nothing else."""
    for event in events:
        scored = event.prompt_logprobs
        if not scored or len(scored) <= (rows := _LOGPROBS_IN_A_PART // _width(scored)):
            yield event
            continue
        *parts, last = (scored[start : start + rows] for start in range(0, len(scored), rows))
        for part in parts:
            yield TokenEvent(event.request_id, prompt_logprobs=part)
        yield replace(event, prompt_logprobs=last)


class TableJoiner:
    """Undoes `split_tables` for one stream, in which an event's parts come in a row."""

    def __init__(self) -> None:
        self._parts: list[Sequence[TokenLogprobs]] = []

    def take(self, event: TokenEvent) -> bool:
        """For an event with a prompt's logprobs. Returns whether it now has all of them."""
        self._parts.append(event.prompt_logprobs)
        if not (event.token_ids or event.finish_reason or event.error):
            return False
        parts, self._parts = self._parts, []
        if len(parts) > 1:
            event.prompt_logprobs = LogprobTable.joined(parts)
        return True


def _width(scored: Sequence[TokenLogprobs]) -> int:
    return len(scored[0].top) + 1
