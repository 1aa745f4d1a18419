"""What `replique verify` prints, and the status that it exits with."""

import json
import sys
from collections import Counter

from replique.runtime.progress import Progress
from replique.verify.verdicts import Finding, Verdict

_TOTALS = {
    Finding.CONFIRMED: "confirmed",
    Finding.DIFFERS: "not what this model gives",
    Finding.OTHER_FINGERPRINT: "from another fingerprint",
    Finding.UNCHECKED: "could not be checked",
    Finding.NO_REPLY: "skipped as errors with no reply",
}


class Report:
    """A line for each record that is not confirmed or, `as_json`, an object for every record."""

    def __init__(self, progress: Progress, as_json: bool) -> None:
        self._progress = progress
        self._as_json = as_json
        self._counts: Counter[Finding] = Counter()
        self._fingerprint_notes: set[str] = set()

    def add(self, verdict: Verdict) -> None:
        self._counts[verdict.finding] += 1
        self._progress.advance(verdict.tokens)
        if self._as_json:
            self._progress.print(json.dumps(verdict._asdict()), sys.stdout)
        elif verdict.detail and verdict.detail not in self._fingerprint_notes:
            name = "" if verdict.custom_id is None else f" ({verdict.custom_id!s:.80})"
            line = f"line {verdict.line}{name}: {verdict.detail}"
            if verdict.finding is Finding.OTHER_FINGERPRINT:  # Once, not for a whole file.
                self._fingerprint_notes.add(verdict.detail)
                line += "; records with that fingerprint are not checked"
            self._progress.print(line, sys.stdout)

    def summary(self) -> str:
        counts = [
            f"{self._counts[each]} {text}" for each, text in _TOTALS.items() if self._counts[each]
        ]
        total = self._counts.total()
        return f"{total} record{'s' * (total != 1)}: {', '.join(counts) or 'nothing to check'}."

    def exit_status(self) -> int:
        if self._counts[Finding.DIFFERS]:
            return 1
        unchecked = self._counts[Finding.OTHER_FINGERPRINT] + self._counts[Finding.UNCHECKED]
        return 3 if unchecked or not self._counts[Finding.CONFIRMED] else 0
