"""Both ends of a stream's slots: outcomes to messages at the pod, and back at the worker."""

from replique.errors import GrammarError, RequestError, UnavailableError
from replique.grammar_service.calls import Answer, Failure, Outcome
from replique.grammar_service.slots import Mask, SlotTable, pack_mask, unpack_mask
from replique.proto import grammar_pb2 as messages


class AnswerWriter:
    """Sends a mask's words only when the stream's slots do not hold it.

    The reader looks each answer's slots up on arrival, so none needs pinning.
    """

    def __init__(self, slots: int) -> None:
        self._table = SlotTable(slots)

    def write(self, outcome: Outcome, message: messages.Answers) -> list[int]:
        """Add `outcome` to `message`, and return the size of each mask that had to travel."""
        if isinstance(outcome, Failure):
            message.failures.append(_failure_to_message(outcome))
            return []
        entry = message.answers.add(
            session=outcome.session,
            draft=outcome.draft,
            complete=outcome.complete,
            steered=outcome.steered,
        )
        sizes = []
        for key, words in outcome.masks:
            slot, is_new = self._table.place(key)
            entry.slots.append(slot)
            if is_new:
                packed = pack_mask(words)
                entry.writes.add(slot=slot, mask=packed)
                sizes.append(len(packed))
        return sizes


class AnswerReader:
    def __init__(self, slots: int, vocabulary_size: int) -> None:
        self._slots = slots
        self._size = vocabulary_size
        self._width = (vocabulary_size + 31) // 32
        self._masks: dict[int, Mask] = {}

    def read(self, message: messages.Answers) -> list[Outcome]:
        """Raise `ValueError` if the message contradicts itself, or the ones before it."""
        outcomes: list[Outcome] = [self._answer(entry) for entry in message.answers]
        outcomes += map(_failure_from_message, message.failures)
        return outcomes

    def _answer(self, entry: messages.Answer) -> Answer:
        for write in entry.writes:
            if write.slot >= self._slots:
                raise ValueError(f"slot {write.slot} is outside the table")
            self._masks[write.slot] = Mask.of(unpack_mask(write.mask, self._width))
        try:
            masks = [self._masks[slot] for slot in entry.slots[:]]
        except KeyError as error:
            raise ValueError(f"slot {error} was never written") from None
        # Slicing copies a repeated field several times faster than iterating over it.
        draft, complete, steered = entry.draft[:], entry.complete[:], entry.steered[:]
        if not len(masks) == len(complete) == len(steered) == len(draft) + 1:
            raise ValueError("an answer needs one mask more than it has drafted tokens")
        if draft and max(draft) >= self._size:
            raise ValueError("a drafted token is outside the vocabulary")
        return Answer(entry.session, tuple(draft), masks, tuple(complete), tuple(steered))


def _failure_to_message(failure: Failure) -> messages.Failure:
    session, error = failure
    if not isinstance(error, RequestError):
        return messages.Failure(session=session, kind="KIND_UNAVAILABLE", reason=str(error))
    field, reason = _encodable(error.field), _encodable(error.reason)
    return messages.Failure(session=session, kind="KIND_REFUSED", field=field, reason=reason)


def _failure_from_message(message: messages.Failure) -> Failure:
    if message.kind == messages.Failure.KIND_REFUSED:
        return Failure(message.session, GrammarError(message.field, message.reason))
    return Failure(message.session, UnavailableError(message.reason))


def _encodable(text: str) -> str:
    """A refusal may quote a key with a lone surrogate, which protobuf would reject."""
    return text.encode(errors="backslashreplace").decode()
