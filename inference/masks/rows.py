"""Which row of the worker's mask table holds which mask."""

from replique.errors import RepliqueError
from replique.grammar_service.protocol.calls import Answer
from replique.grammar_service.protocol.slots import SlotTable
from replique.inference.masks.source import MaskUpdate, SessionMasks


class RowTable:
    """Turns answers into updates of the table. Equal masks share a row, wherever they came from.

    A session pins the rows of its latest answer. Free rows are counted as if sessions shared none,
    so a running session always has a row for its next answer. Drafts take at most half of the
    table. A new session's first answer waits while the table is full.
    """

    def __init__(self, rows: int) -> None:
        self._table = SlotTable(rows)
        self._size = rows
        self._pinned: dict[int, tuple[int, ...]] = {}
        self._draft_rows = 0
        self._waiting: dict[int, Answer] = {}
        self._answers: dict[int, Answer] = {}
        self._failures: dict[int, RepliqueError] = {}

    def answer(self, answer: Answer) -> None:
        queue = self._answers if answer.session in self._pinned else self._waiting
        queue[answer.session] = answer

    def fail(self, session: int, error: RepliqueError) -> None:
        self.forget(session)
        self._failures[session] = error

    def forget(self, session: int) -> None:
        """Free a session's rows, and drop its undelivered answer or failure."""
        for queue in (self._waiting, self._answers, self._failures):
            queue.pop(session, None)
        if session in self._pinned:
            self._unpin(session)

    def has_update(self) -> bool:
        return bool(self._answers or self._failures or (self._waiting and self._free_rows()))

    def take(self) -> MaskUpdate:
        update = MaskUpdate(failed=list(self._failures.items()))
        self._failures.clear()
        for session, answer in self._answers.items():
            self._unpin(session)
            self._pin(answer, update)
        self._answers.clear()
        if self._waiting and self._free_rows():
            for session in list(self._waiting):
                if self._free_rows():
                    self._pin(self._waiting.pop(session), update)
        return update

    def _free_rows(self) -> int:
        return self._size - len(self._pinned) - self._draft_rows

    def _pin(self, answer: Answer, update: MaskUpdate) -> None:
        session, draft, masks, complete, steered, warnings = answer
        if draft:
            kept = self._masks_that_fit(answer)
            draft, masks = draft[: kept - 1], masks[:kept]
            complete, steered = complete[:kept], steered[:kept]
        rows = []
        for mask in masks:
            row, is_new = self._table.place(mask.key)
            if is_new:
                update.writes[row] = mask.unpack()
            self._table.pin(row)
            rows.append(row)
        self._pinned[session] = pinned = tuple(rows)
        if draft:
            self._draft_rows += len(set(pinned)) - 1
        update.ready.append(SessionMasks(session, draft, pinned, complete, steered, warnings))

    def _masks_that_fit(self, answer: Answer) -> int:
        for_drafts = self._size // 2 - self._draft_rows
        room = 1 + max(0, min(for_drafts, self._free_rows() - 1 - len(self._waiting)))
        keys = set()
        for index, mask in enumerate(answer.masks):
            keys.add(mask.key)
            if len(keys) > room:
                return index
        return len(answer.masks)

    def _unpin(self, session: int) -> None:
        pinned = self._pinned.pop(session)
        if len(pinned) > 1:
            self._draft_rows -= len(set(pinned)) - 1
        for row in pinned:
            self._table.unpin(row)
