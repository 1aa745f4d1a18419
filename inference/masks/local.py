"""Masks from a compiler in this process, for `Engine`."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from replique.core.constraints import GrammarSpec
from replique.core.vocabulary import Vocabulary
from replique.errors import UnavailableError
from replique.grammar_service.compiler.limits import Limits
from replique.grammar_service.lane import SlowLane
from replique.grammar_service.protocol.calls import Answer, Call, Outcome
from replique.grammar_service.sessions import SessionGroup
from replique.grammar_service.stats import Stats
from replique.inference.masks.rows import RowTable
from replique.inference.masks.source import MaskUpdate

if TYPE_CHECKING:
    from replique.grammar_service.compiler import GrammarCompiler


class LocalMasks:
    """A `MaskSource`. Quick calls are answered in `flush`, and slow ones from other threads.

    The compiler is loaded, on a thread, by the first constraint: most jobs never need it.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        table_rows: int,
        wake: Callable[[], None],
        *,
        limits: Limits | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        self._limits = limits or Limits()
        self._wake = wake
        self._rows = RowTable(table_rows)
        self._lane = SlowLane()
        self._loader: threading.Thread | None = None
        self._sessions: SessionGroup | None = None
        self._opens: dict[int, tuple[GrammarSpec, str]] = {}
        self._calls: dict[int, Call] = {}
        self._news: queue.SimpleQueue[Callable[[], Outcome | None]] = queue.SimpleQueue()

    def open(
        self,
        session: int,
        spec: GrammarSpec,
        tokens: Sequence[int],
        draft: Sequence[int] = (),
        max_forced: int = 0,
        request_id: str = "",
    ) -> None:
        self._opens[session] = (spec, request_id)
        self.advance(session, tokens, draft, max_forced)

    def advance(
        self, session: int, tokens: Sequence[int], draft: Sequence[int] = (), max_forced: int = 0
    ) -> None:
        self._calls[session] = Call(session, tuple(tokens), tuple(draft), max_forced)

    def close(self, session: int) -> None:
        self._opens.pop(session, None)
        self._calls.pop(session, None)
        if self._sessions is not None:
            self._sessions.close(session)
        self._rows.forget(session)
        if self._rows.has_news():
            self._wake()

    def flush(self) -> None:
        if not self._calls:
            return
        if self._sessions is None:
            if self._loader is None:
                self._loader = threading.Thread(target=self._load, name="grammar-loader")
                self._loader.start()
            return
        for session, (spec, request_id) in self._opens.items():
            self._sessions.open(session, spec, request_id)
        self._opens.clear()
        calls, self._calls = self._calls, {}
        for outcome in self._sessions.answer(calls.values()):
            self._accept(outcome)
        if self._rows.has_news():
            self._wake()

    def poll(self, timeout: float) -> MaskUpdate:
        deadline = time.monotonic() + timeout
        while True:
            wait = 0 if self._rows.has_news() else max(0, deadline - time.monotonic())
            try:
                finish = self._news.get(timeout=wait)
            except queue.Empty:
                return self._rows.take()
            if outcome := finish():
                self._accept(outcome)

    def available(self) -> bool:
        return True

    def shutdown(self) -> None:
        self._lane.close()
        if self._loader is not None:
            self._loader.join()

    def _post(self, finish: Callable[[], Outcome | None]) -> None:
        self._news.put(finish)
        self._wake()

    def _accept(self, outcome: Outcome) -> None:
        if isinstance(outcome, Answer):
            self._rows.answer(outcome)
        else:
            self._rows.fail(*outcome)

    def _load(self) -> None:
        try:
            from replique.grammar_service.compiler import GrammarCompiler
            from replique.grammar_service.warmup import prime, warm_up

            warm_up()  # Or numba would compile inside `flush`.
            compiler = GrammarCompiler(self._vocabulary, limits=self._limits)
            prime(compiler)
        except Exception as error:
            self._post(partial(self._fail_to_load, error))
        else:
            self._post(partial(self._begin, compiler))

    def _begin(self, compiler: "GrammarCompiler") -> None:
        self._sessions = SessionGroup(compiler, self._lane, Stats(), self._post)
        self.flush()

    def _fail_to_load(self, error: Exception) -> None:
        for session in self._calls:
            self._rows.fail(
                session, UnavailableError(f"The grammar compiler did not load: {error}")
            )
        self._opens.clear()
        self._calls.clear()
        self._loader = None
