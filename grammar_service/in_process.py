"""A pod inside the caller's process, with no gRPC and no Redis."""

import queue
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

from replique.core.constraints import GrammarSpec
from replique.core.vocabulary import Vocabulary
from replique.errors import UnavailableError
from replique.grammar_service.admission import MemoryBudget
from replique.grammar_service.compiler.limits import Limits
from replique.grammar_service.grammar_table import GrammarTable
from replique.grammar_service.protocol.calls import Call, Failure, Outcome
from replique.grammar_service.scheduler import JobScheduler
from replique.grammar_service.sessions import SessionGroup
from replique.grammar_service.stats import Stats

if TYPE_CHECKING:
    from replique.grammar_service.compiler import GrammarCompiler


class InProcessPod:
    """A `Pod`. The first call loads the compiler on a thread, since most jobs never need it."""

    def __init__(
        self, vocabulary: Vocabulary, wake: Callable[[], None], limits: Limits | None = None
    ) -> None:
        self._vocabulary = vocabulary
        self._wake = wake
        self._limits = limits
        self._scheduler = JobScheduler()
        self._loader: threading.Thread | None = None
        self._sessions: SessionGroup | None = None
        # These two wait for the compiler to load.
        self._opens: dict[int, tuple[GrammarSpec, str]] = {}
        self._calls: dict[int, Call] = {}
        # Other threads leave callbacks here for `poll`, whose thread owns the sessions.
        self._callbacks: queue.SimpleQueue[Callable[[], list[Outcome]]] = queue.SimpleQueue()

    def open(self, session: int, spec: GrammarSpec, request_id: str) -> None:
        if self._sessions is None:
            self._opens[session] = spec, request_id
        else:
            self._sessions.open(session, spec, request_id)

    def close(self, session: int) -> None:
        if self._sessions is None:
            self._opens.pop(session, None)
            self._calls.pop(session, None)
        else:
            self._sessions.close(session)

    def answer(self, calls: Iterable[Call]) -> list[Outcome]:
        if self._sessions is not None:
            return self._sessions.answer(calls)
        self._calls.update((call.session, call) for call in calls)
        if self._calls and self._loader is None:
            self._loader = threading.Thread(target=self._load, name="grammar-loader")
            self._loader.start()
        return []

    def poll(self, timeout: float) -> list[Outcome]:
        outcomes: list[Outcome] = []
        deadline = time.monotonic() + timeout
        while True:
            wait = 0 if outcomes else max(0, deadline - time.monotonic())
            try:
                callback = self._callbacks.get(timeout=wait)
            except queue.Empty:
                return outcomes
            outcomes += callback()

    def shutdown(self) -> None:
        self._scheduler.close()
        if self._loader is not None:
            self._loader.join()

    def _post(self, callback: Callable[[], list[Outcome]]) -> None:
        self._callbacks.put(callback)
        self._wake()

    def _load(self) -> None:
        try:
            from replique.grammar_service.compiler import GrammarCompiler
            from replique.grammar_service.warmup import prime, warm_up

            warm_up()  # Otherwise numba would compile inside `answer`.
            compiler = GrammarCompiler(self._vocabulary, self._limits)
            prime(compiler)
        except Exception as error:
            self._post(partial(self._on_load_failed, error))
        else:
            self._post(partial(self._on_loaded, compiler))

    def _on_loaded(self, compiler: "GrammarCompiler") -> list[Outcome]:
        stats = Stats()
        grammars = GrammarTable(compiler, stats, MemoryBudget())
        self._sessions = SessionGroup(grammars, self._scheduler, stats, self._post)
        for session, (spec, request_id) in self._opens.items():
            self._sessions.open(session, spec, request_id)
        calls, self._opens, self._calls = self._calls, {}, {}
        return self._sessions.answer(calls.values())

    def _on_load_failed(self, error: Exception) -> list[Outcome]:
        """Fail the waiting sessions. The next call tries again."""
        calls, self._opens, self._calls, self._loader = self._calls, {}, {}, None
        reason = f"The grammar compiler did not load: {error}"
        return [Failure(session, UnavailableError(reason)) for session in calls]
