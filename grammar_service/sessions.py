"""One worker's grammar sessions, in a pod or in the worker's own process."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from replique.errors import GrammarError, UnavailableError
from replique.grammar_service.answers import Answerer
from replique.grammar_service.compiler.work import checkpoint_hook
from replique.grammar_service.grammar_table import GrammarTable, SharedGrammar, Source
from replique.grammar_service.protocol.calls import MAX_DRAFT_TOKENS, Answer, Call, Failure, Outcome
from replique.grammar_service.scheduler import Interrupted, Job, JobKind, JobScheduler
from replique.grammar_service.stats import Stats

if TYPE_CHECKING:
    from replique.grammar_service.compiler import Matcher

QUICK_SECONDS = 0.001
"""A call that takes longer is interrupted, and made again in the background."""
_QUICK_TOKENS = 64
_TOKEN_BYTES = 48
"""The memory that a token takes while its call waits."""

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Session:
    grammar: SharedGrammar
    request_id: str
    matcher: "Matcher | None" = None
    job: Job | None = None
    """The unanswered call, while it runs in the background."""
    slow: bool = False
    """Its last call was slow, so the next goes straight to the background."""
    reserved: int = 0
    """For a background call and its answer, until the next call shows that both are gone."""
    is_answered: bool = False


def _with_warnings(state: _Session, outcome: Outcome) -> Outcome:
    """The first answer that a session is sent carries its grammar's warnings."""
    if state.is_answered or state.matcher is None or not isinstance(outcome, Answer):
        return outcome
    state.is_answered = True
    return outcome._replace(warnings=state.matcher.grammar.warnings)


class SessionGroup:
    """Answers quick calls at once, and slow ones in the background.

    One thread owns the group. Other threads hand `defer` a callback, which the owner must call.
    It returns the call's outcome, or nothing if the session has been closed since.
    """

    def __init__(
        self,
        grammars: GrammarTable,
        scheduler: JobScheduler,
        stats: Stats,
        defer: Callable[[Callable[[], list[Outcome]]], None],
        max_draft: int = MAX_DRAFT_TOKENS,
    ) -> None:
        self._grammars = grammars
        self._budget = grammars.budget
        self._answerer = Answerer(grammars.compiler.vocabulary)
        self._mask_bytes = len(grammars.compiler.vocabulary) // 8
        self._scheduler = scheduler
        self._stats = stats
        self._defer = defer
        self._max_draft = max_draft
        self._sessions: dict[int, _Session] = {}
        self._deadline = 0.0

    def open(self, session: int, source: Source, request_id: str) -> None:
        """Start a session, in place of any with that number. Its first call compiles the spec.

        Raises `UnavailableError` if the budget has no room for it.
        """
        self.close(session)
        self._sessions[session] = _Session(self._grammars.acquire(source), request_id)
        self._stats.sessions += 1
        logger.info("grammar session opened", extra={"request_id": request_id})

    def close(self, session: int) -> None:
        state = self._sessions.pop(session, None)
        if state is None:
            return
        self._stats.sessions -= 1
        if state.job is not None:
            state.job.cancel()
        self._budget.used -= state.reserved
        self._grammars.release(state.grammar)

    def close_all(self) -> None:
        for session in list(self._sessions):
            self.close(session)

    def answer(self, calls: Iterable[Call], seconds: float = float("inf")) -> list[Outcome]:
        """The outcomes of the quick calls. It stops reading `calls` after `seconds`."""
        outcomes = []
        until = time.perf_counter() + seconds
        with self._scheduler.paused(), checkpoint_hook(self._check_deadline):
            for call in calls:
                if outcome := self._begin(call):
                    outcomes.append(outcome)
                if time.perf_counter() > until:
                    break
        return outcomes

    def _begin(self, call: Call) -> Outcome | None:
        state = self._sessions.get(call.session)
        if state is None or state.job is not None:
            self.close(call.session)
            fault = "is not open" if state is None else "has an unanswered call"
            return Failure(call.session, GrammarError("session", fault))
        if state.reserved:
            self._budget.used -= state.reserved
            state.reserved = 0
        if len(call.draft) > (limit := self._max_draft) or call.max_forced > limit:
            call = call._replace(draft=call.draft[:limit], max_forced=min(call.max_forced, limit))
        if not state.slow and len(call.tokens) + len(call.draft) <= _QUICK_TOKENS:
            self._deadline = time.perf_counter() + QUICK_SECONDS
            try:
                outcome = self._attempt(state, call, self._check_deadline, may_compile=False)
            except Interrupted:
                pass
            else:
                return _with_warnings(state, self._finish(state, outcome))
        try:
            self._submit(state, self._reserve(state, call))
        except UnavailableError as error:
            return self._turn_away(call.session, error)
        return None

    def _check_deadline(self) -> None:
        if time.perf_counter() > self._deadline:
            raise Interrupted

    def _reserve(self, state: _Session, call: Call) -> Call:
        """Charge a background call to the budget. Without room, a draft is dropped first."""
        size = _TOKEN_BYTES * len(call.tokens) + self._mask_bytes
        draft_size = (_TOKEN_BYTES + self._mask_bytes) * max(len(call.draft), call.max_forced)
        if self._budget.fits(size + draft_size):
            size += draft_size
        else:
            call = Call(call.session, call.tokens)
        if state.matcher is None or len(call.tokens) > _QUICK_TOKENS:
            self._budget.reserve(size)
        else:
            self._budget.used += size  # A running session is never turned away for one step.
        state.reserved = size
        return call

    def _submit(self, state: _Session, call: Call) -> None:
        opening = state.matcher is None
        is_bulk = len(call.tokens) + max(len(call.draft), call.max_forced) > _QUICK_TOKENS
        # Other sessions may wait for this compilation, so a long call follows as another job.
        first, then = (Call(call.session, ()), call) if opening and is_bulk else (call, None)

        fetch = partial(self._grammars.fetch, state.grammar) if opening else None
        # A fetch parses the spec. If that is slow, it must wait for the job's turn.
        fetch_early, fetch_late = (None, fetch) if state.grammar.parses_slowly() else (fetch, None)

        def work(checkpoint: Callable[[], None]) -> None:
            if fetch_late:
                fetch_late()
            outcome = self._attempt(state, first, checkpoint, may_compile=True)
            state.slow = not opening and job.seconds > QUICK_SECONDS * (1 + len(call.draft))
            self._defer(partial(self._finish_deferred, state, outcome, then))

        kind = JobKind.COMPILE if opening else JobKind.BULK if is_bulk else JobKind.MASK
        job = state.job = Job(work, fetch_early, kind)
        self._stats.slow_calls += not opening
        self._scheduler.submit(job, key=state.grammar.constraint_hash() if opening else None)

    def _finish_deferred(
        self, state: _Session, outcome: Outcome, then: Call | None
    ) -> list[Outcome]:
        if self._sessions.get(outcome.session) is not state:
            return []
        outcome = self._finish(state, outcome)
        if then is None or isinstance(outcome, Failure):
            return [_with_warnings(state, outcome)]
        self._submit(state, then)
        return []

    def _finish(self, state: _Session, outcome: Outcome) -> Outcome:
        state.job = None
        if not isinstance(outcome, Answer):
            self._stats.refusals += 1
            logger.info("grammar refused", extra={"request_id": state.request_id})
            self.close(outcome.session)
            return outcome
        if not state.grammar.is_admitted:
            try:
                self._grammars.admit(state.grammar)
            except UnavailableError as error:
                return self._turn_away(outcome.session, error)
        self._stats.masks += len(outcome.masks)
        return outcome

    def _turn_away(self, session: int, error: UnavailableError) -> Failure:
        self.close(session)
        return Failure(session, error.with_traceback(None))

    def _attempt(
        self, state: _Session, call: Call, checkpoint: Callable[[], None], may_compile: bool
    ) -> Outcome:
        """Work on a copy of the matcher, so that an interrupted call can be made again."""
        try:
            matcher = (state.matcher or self._grammars.start(state.grammar, may_compile)).copy()
            began = time.perf_counter()
            answer = self._answerer.answer(matcher, call, checkpoint)
        except GrammarError as error:
            # A copy, since the original's traceback holds all that the compiler was working on.
            refusal = error.at(error.field)
            if state.matcher is None and not call.tokens:  # Every first mask would fail alike.
                state.grammar.refusal = refusal
            return Failure(call.session, refusal)
        except Exception:
            logger.exception("grammar compiler failed", extra={"request_id": state.request_id})
            reason = "the compiler failed on this constraint; please report it as a bug"
            return Failure(call.session, GrammarError("grammar", reason))
        state.matcher = matcher
        self._stats.calls.add(time.perf_counter() - began)
        return answer
