"""Guessing a sequence's next tokens. A guess changes the speed and never the output."""

from dataclasses import dataclass

from replique.inference.scheduling.sequence import Sequence

MAX_DRAFT = 8
MAX_GIVEN_DRAFT = 512
_MAX_DRAFTED_BIASES = 2**19
"""Each drafted row carries its own copy of the request's `logit_bias`."""
_NGRAM_SIZES = (4, 3, 2)
_SEARCH_WINDOW = 16384
_MAX_REST = 32


@dataclass(slots=True)
class _Record:
    """How well guessing has gone for one sequence."""

    length: int = 4
    misses: int = 0
    rest: int = 0
    """Tokens to let pass before guessing again."""


class Drafter:
    """Drafts what followed the last occurrence of a sequence's ending.

    `free_rows` is how many rows a step can have before more rows cost time. Drafts only use the
    ones that running sequences leave over, so speculation fades out as load grows.
    """

    def __init__(self, free_rows: int) -> None:
        self._free_rows = free_rows
        self._records: dict[int, _Record] = {}

    def allowance(self, running: int) -> int:
        """The longest draft that each of this many sequences may have."""
        return max(0, min(MAX_DRAFT, self._free_rows // max(running, 1) - 1))

    def propose(self, sequence: Sequence, allowance: int) -> tuple[int, ...]:
        if sequence.request.draft_ids and (given := _rest_of_given_draft(sequence)):
            return given
        if not allowance:
            return ()
        record = self._records.setdefault(sequence.number, _Record())
        if record.rest:
            record.rest -= 1
            return ()
        return _continue_ngram(sequence, min(allowance, record.length))

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        record = self._records.setdefault(sequence.number, _Record())
        grown = 2 * record.length if accepted == drafted else accepted + 2
        record.length = min(MAX_DRAFT, grown)
        record.misses = 0 if accepted else record.misses + 1
        record.rest = min(_MAX_REST, 2**record.misses // 4)

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence.number, None)


def _rest_of_given_draft(sequence: Sequence) -> tuple[int, ...]:
    given, done = sequence.request.draft_ids, sequence.output_length
    if list(given[:done]) != sequence.tokens[sequence.prompt_length :].tolist():
        return ()
    affordable = _MAX_DRAFTED_BIASES // max(len(sequence.request.sampling.logit_bias), 1)
    return tuple(given[done : done + min(MAX_GIVEN_DRAFT, affordable)])


def _continue_ngram(sequence: Sequence, length: int) -> tuple[int, ...]:
    tokens = sequence.tokens[-_SEARCH_WINDOW:]
    text, width = tokens.tobytes(), tokens.itemsize
    for size in _NGRAM_SIZES:
        ending = text[-size * width :]
        found = text.rfind(ending, 0, len(text) - width)
        while found > 0 and found % width:  # The bytes matched across token boundaries.
            found = text.rfind(ending, 0, found + len(ending) - 1)
        if found >= 0:
            following = tokens[found // width + size :][:length]
            # If that runs into the end, the text is in a loop of this period.
            return tuple((following * length)[:length])
    return ()
