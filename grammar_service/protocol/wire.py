"""Calls and their outcomes, to and from protobuf messages that hold one column for each field."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import TypeVar

from replique.errors import GrammarError, RequestError, UnavailableError, encodable
from replique.grammar_service.protocol.calls import Answer, Call, Failure, Outcome
from replique.grammar_service.protocol.limits import MAX_ERROR_LENGTH
from replique.grammar_service.protocol.packing import Mask
from replique.grammar_service.protocol.slots import SlotTable
from replique.proto import grammar_pb2 as messages

_MESSAGE_BYTES = 2**22
_MASK_BYTES = 64
"""What a mask that is not sent whole is counted as, to bound the time that a message takes."""

_Item = TypeVar("_Item")
_Record = TypeVar("_Record", Call, Answer)


def write_calls(calls: Sequence[Call], message: messages.Calls) -> None:
    if calls:
        sessions, tokens, drafts, max_forced = zip(*calls, strict=True)
        message.sessions.extend(sessions)
        message.token_counts.extend(map(len, tokens))
        message.draft_counts.extend(map(len, drafts))
        message.max_forced.extend(max_forced)
        message.tokens.extend(chain.from_iterable(tokens))
        message.drafts.extend(chain.from_iterable(drafts))


def read_calls(message: messages.Calls) -> list[Call]:
    """Raise `ValueError` if the columns do not agree."""
    # Slicing copies a repeated field several times faster than iterating over it.
    tokens = _split(message.tokens[:], message.token_counts[:])
    drafts = _split(message.drafts[:], message.draft_counts[:])
    return _records(Call, message.sessions[:], tokens, drafts, message.max_forced[:])


class AnswerWriter:
    """Sends a mask's words only when the stream's slots do not hold it.

    The reader looks each slot up on arrival, so none needs pinning.
    """

    def __init__(self, slots: int) -> None:
        self._table = SlotTable(slots)

    def write(self, outcomes: Iterator[Outcome], message: messages.Answers) -> bool:
        """Fill `message`. True means that it grew too large, and `outcomes` may hold more."""
        answers: list[Answer] = []
        slots: list[int] = []
        size, place = 0, self._table.place
        for outcome in outcomes:
            if isinstance(outcome, Failure):
                message.failures.append(failure := _failure_to_message(outcome))
                size += failure.ByteSize()
            else:
                if outcome.warnings:
                    added = message.warnings.add(position=len(answers), warnings=outcome.warnings)
                    size += added.ByteSize()
                answers.append(outcome)
                for key, packed, _ in outcome.masks:
                    slot, is_new = place(key)
                    if is_new:
                        message.writes.add(position=len(slots), mask=packed)
                        size += len(packed)
                    slots.append(slot)
                size += _MASK_BYTES * len(outcome.masks)
            if size >= _MESSAGE_BYTES:
                break
        if answers:
            sessions, drafts, _, complete, steered, _ = zip(*answers, strict=True)
            message.sessions.extend(sessions)
            message.draft_counts.extend(map(len, drafts))
            message.drafts.extend(chain.from_iterable(drafts))
            message.slots.extend(slots)
            message.complete.extend(chain.from_iterable(complete))
            message.steered.extend(chain.from_iterable(steered))
        return size >= _MESSAGE_BYTES


class AnswerReader:
    def __init__(self, slots: int, vocabulary_size: int) -> None:
        self._slots = slots
        self._size = vocabulary_size
        self._width = (vocabulary_size + 31) // 32
        self._masks: dict[int, Mask] = {}

    def read(self, message: messages.Answers) -> list[Outcome]:
        """Raise `ValueError` if the message contradicts itself, or the ones before it."""
        drafts, draft_counts = message.drafts[:], message.draft_counts[:]
        if drafts and max(drafts) >= self._size:
            raise ValueError("a drafted token is outside the vocabulary")
        mask_counts = [count + 1 for count in draft_counts]
        answers = _records(
            Answer,
            message.sessions[:],
            _split(drafts, draft_counts),
            _split(self._look_up(message), mask_counts),
            _split(message.complete[:], mask_counts),
            _split(message.steered[:], mask_counts),
            _warnings(message, len(draft_counts)),
        )
        return [*answers, *map(_failure_from_message, message.failures)]

    def _look_up(self, message: messages.Answers) -> list[Mask]:
        writes = {write.position: write.mask for write in message.writes}
        masks, known = [], self._masks
        for position, slot in enumerate(message.slots[:]):
            if position in writes and slot < self._slots:
                known[slot] = Mask.parse(writes[position], self._width)
            if slot not in known:
                raise ValueError(f"slot {slot} was never written, or is outside the table")
            masks.append(known[slot])
        return masks


def _warnings(message: messages.Answers, answers: int) -> list[tuple[str, ...]]:
    column: list[tuple[str, ...]] = [()] * answers
    for each in message.warnings:
        if each.position >= answers:
            raise ValueError("warnings belong to no answer")
        column[each.position] = tuple(each.warnings)
    return column


def _split(joined: list[_Item], counts: list[int]) -> Iterable[tuple[_Item, ...]]:
    if (total := sum(counts)) != len(joined):
        raise ValueError(f"a column has {len(joined)} entries and its counts say {total}")
    if not total:
        return [()] * len(counts)
    if counts.count(1) == len(counts):  # As at every step without drafts.
        return zip(joined)
    bounds = list(accumulate(counts, initial=0))
    return map(tuple(joined).__getitem__, map(slice, bounds, bounds[1:]))


def _records(kind: type[_Record], *columns: Iterable[object]) -> list[_Record]:
    """`kind._make` of each row, with no call into Python. The columns must be equally long."""
    return list(map(partial(tuple.__new__, kind), zip(*columns, strict=True)))


def _failure_to_message(failure: Failure) -> messages.Failure:
    session, error = failure
    if not isinstance(error, RequestError):
        return messages.Failure(session=session, kind="KIND_UNAVAILABLE", reason=str(error))
    field, reason = encodable(_shortened(error.field)), encodable(_shortened(error.reason))
    return messages.Failure(session=session, kind="KIND_REFUSED", field=field, reason=reason)


def _shortened(text: str) -> str:
    half = MAX_ERROR_LENGTH // 2 - 2
    return text if len(text) <= MAX_ERROR_LENGTH else f"{text[:half]}...{text[-half:]}"


def _failure_from_message(message: messages.Failure) -> Failure:
    if message.kind == messages.Failure.KIND_REFUSED:
        return Failure(message.session, GrammarError(message.field, message.reason))
    return Failure(message.session, UnavailableError(message.reason))
