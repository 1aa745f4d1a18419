"""Masks from a pod in this process, for `Engine`."""

from collections.abc import Callable, Sequence

from replique.core.constraints import GrammarSpec
from replique.core.vocabulary import Vocabulary
from replique.grammar_service.protocol.calls import Answer, Call, Outcome
from replique.grammar_service.protocol.pod import PodFactory
from replique.inference.masks.rows import RowTable
from replique.inference.masks.source import MaskUpdate


class LocalMasks:
    """A `MaskSource`. Quick calls are answered in `flush`, and slow ones in the background."""

    def __init__(
        self, vocabulary: Vocabulary, table_rows: int, wake: Callable[[], None], *, pod: PodFactory
    ) -> None:
        self._wake = wake
        self._pod = pod(vocabulary, wake)
        self._rows = RowTable(table_rows)
        self._calls: dict[int, Call] = {}

    def open(
        self,
        session: int,
        spec: GrammarSpec,
        tokens: Sequence[int],
        draft: Sequence[int] = (),
        max_forced: int = 0,
        request_id: str = "",
    ) -> None:
        self._pod.open(session, spec, request_id)
        self.advance(session, tokens, draft, max_forced)

    def advance(
        self, session: int, tokens: Sequence[int], draft: Sequence[int] = (), max_forced: int = 0
    ) -> None:
        self._calls[session] = Call(session, tuple(tokens), tuple(draft), max_forced)

    def close(self, session: int) -> None:
        self._calls.pop(session, None)
        self._pod.close(session)
        self._rows.forget(session)
        if self._rows.has_update():
            self._wake()

    def flush(self) -> None:
        if self._calls:
            calls, self._calls = self._calls, {}
            self._accept(self._pod.answer(calls.values()))
            if self._rows.has_update():
                self._wake()

    def poll(self, timeout: float) -> MaskUpdate:
        self._accept(self._pod.poll(0 if self._rows.has_update() else timeout))
        return self._rows.take()

    def available(self) -> bool:
        return True

    def shutdown(self) -> None:
        self._pod.shutdown()

    def _accept(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            if isinstance(outcome, Answer):
                self._rows.answer(outcome)
            else:
                self._rows.fail(*outcome)
