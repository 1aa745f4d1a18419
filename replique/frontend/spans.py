"""Which fingerprint made which tokens, for replies that went on across an update of the weights."""

from collections.abc import Sequence
from typing import Any

from replique.frontend.completion import Completion


def shared_fingerprint(completions: Sequence[Completion]) -> str | None:
    """None if several made them, since no one of those would give the reply again."""
    fingerprints = {span.fingerprint for each in completions for span in each.spans}
    return None if len(fingerprints) > 1 else next(iter(fingerprints), completions[0].fingerprint)


def spans_field(completion: Completion) -> dict[str, Any]:
    """Each span is the output tokens from `start` up to `end`."""
    spans = completion.spans
    ends = [*(span.start for span in spans[1:]), len(completion.token_ids)]
    listed = [
        {"start": span.start, "end": end, "system_fingerprint": span.fingerprint}
        for span, end in zip(spans, ends, strict=False)
    ]
    return {"fingerprint_spans": listed}


def fingerprint_fields(completion: Completion) -> dict[str, Any]:
    """For a reply of one choice."""
    fingerprint = shared_fingerprint([completion])
    spans = spans_field(completion) if fingerprint is None else {}
    return {"system_fingerprint": fingerprint, **spans}
