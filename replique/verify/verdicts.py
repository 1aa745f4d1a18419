"""A verdict on each record of a file."""

from collections.abc import Callable, Iterable
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple

from replique.batch.lines import Line
from replique.batch.ordering import in_order
from replique.batch.records import Record
from replique.errors import RequestError
from replique.verify.comparison import first_difference, outputs, was_aborted
from replique.verify.replay import ContextMismatchError, Target, replay

_MAX_HELD_VERDICTS = 100_000


class Finding(StrEnum):
    CONFIRMED = "confirmed"
    DIFFERS = "differs"
    OTHER_FINGERPRINT = "other_fingerprint"
    UNCHECKED = "unchecked"
    NO_REPLY = "no_reply"


class Verdict(NamedTuple):
    line: int
    custom_id: Any
    finding: Finding
    detail: str = ""
    tokens: int = 0
    """How many were checked."""


async def judge_all(
    lines: Iterable[Line], target: Target, report: Callable[[Verdict], None]
) -> None:
    await in_order(
        lines,
        partial(judge, target=target),
        report,
        concurrency=target.concurrency,
        weigh=lambda verdict: 1,
        max_held=_MAX_HELD_VERDICTS,
    )


async def judge(line: Line, target: Target) -> Verdict:
    verdict = partial(Verdict, line.number, None)
    try:
        value = line.parse()
        verdict = partial(Verdict, line.number, value.get("custom_id"))
        record = Record.read(value)
        if record is None:
            return verdict(Finding.NO_REPLY)
        if not record.fingerprint:
            reason = "is required; a reply that spans an update of the weights has none"
            raise RequestError("response.system_fingerprint", reason)
        token_ids = outputs(record.reply)
    except RequestError as error:
        return verdict(Finding.UNCHECKED, str(error))

    if record.fingerprint not in (target.fingerprint, *target.adapters):
        return verdict(Finding.OTHER_FINGERPRINT, _other_fingerprint(record, target.fingerprint))
    if was_aborted(record.reply):
        return verdict(Finding.UNCHECKED, "a pause ended it, at a token that timing decided")
    try:
        replayed = await replay(record, token_ids, target)
    except ContextMismatchError as error:
        return verdict(Finding.UNCHECKED, str(error))
    except RequestError as error:
        # Limits such as the context length are no part of the fingerprint, so this proves nothing.
        return verdict(Finding.UNCHECKED, f"the model refuses its request: {error}")
    # A server's workers may have changed since it was asked.
    if (fingerprint := replayed.get("system_fingerprint")) != record.fingerprint:
        return verdict(Finding.OTHER_FINGERPRINT, _other_fingerprint(record, fingerprint))
    if was_aborted(replayed):
        return verdict(Finding.UNCHECKED, "a pause of the server ended its replay")
    if replayed.get("seed") is not None and not record.seeded_request.has_seed:
        return verdict(Finding.UNCHECKED, "response.seed: is required, since the reply was sampled")

    difference = first_difference(record.reply, replayed)
    finding = Finding.DIFFERS if difference else Finding.CONFIRMED
    return verdict(finding, difference or "", sum(map(len, token_ids)))


def _other_fingerprint(record: Record, fingerprint: Any) -> str:
    return f"it is from fingerprint {record.fingerprint!s:.60}, and this model has {fingerprint}"
