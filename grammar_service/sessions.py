"""One worker's grammar sessions, in a pod or in the worker's own process."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from replique.core.constraints import GrammarSpec
from replique.errors import GrammarError
from replique.grammar_service.compiler.work import checkpoint_hook
from replique.grammar_service.protocol.calls import MAX_DRAFT_TOKENS, Answer, Call, Failure, Outcome
from replique.grammar_service.scheduler import Interrupted, Job, JobScheduler
from replique.grammar_service.stats import Stats

if TYPE_CHECKING:
    from replique.grammar_service.compiler import GrammarCompiler, Matcher

QUICK_SECONDS = 0.001
"""A call that takes longer is interrupted, and made again in the background."""
_QUICK_TOKENS = 64

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Session:
    spec: GrammarSpec
    request_id: str
    matcher: "Matcher | None" = None
    job: Job | None = None
    """The unanswered call, while it runs in the background."""
    slow: bool = False
    """Its last call was slow, so the next goes straight to the background."""


class SessionGroup:
    """Answers quick calls at once, and slow ones in the background.

    One thread owns the group. Other threads hand `defer` a callback, which the owner must call.
    It returns the call's outcome, or nothing if the session has been closed since.
    `prefetch` is called before a grammar is compiled, and may wait for Redis.
    """

    def __init__(
        self,
        compiler: "GrammarCompiler",
        scheduler: JobScheduler,
        stats: Stats,
        defer: Callable[[Callable[[], list[Outcome]]], None],
        prefetch: Callable[[GrammarSpec], None] | None = None,
        max_draft: int = MAX_DRAFT_TOKENS,
    ) -> None:
        self._compiler = compiler
        self._size = len(compiler.vocabulary)
        self._ends = frozenset(compiler.vocabulary.eos_token_ids)
        self._scheduler = scheduler
        self._stats = stats
        self._defer = defer
        self._prefetch = prefetch
        self._max_draft = max_draft
        self._sessions: dict[int, _Session] = {}
        self._deadline = 0.0

    def open(self, session: int, spec: GrammarSpec, request_id: str) -> None:
        """Start a session, in place of any with that number. Its first call compiles `spec`."""
        self.close(session)
        self._sessions[session] = _Session(spec, request_id)
        self._stats.sessions += 1
        logger.info("grammar session opened", extra={"request_id": request_id})

    def close(self, session: int) -> None:
        state = self._sessions.pop(session, None)
        if state is not None:
            self._stats.sessions -= 1
            if state.job is not None:
                state.job.cancelled = True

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
        if not state.slow and len(call.tokens) + len(call.draft) <= _QUICK_TOKENS:
            self._deadline = time.perf_counter() + QUICK_SECONDS
            try:
                outcome = self._attempt(state, call, self._check_deadline, may_compile=False)
            except Interrupted:
                pass
            else:
                return self._finish(state, outcome)
        self._submit(state, call)
        return None

    def _check_deadline(self) -> None:
        if time.perf_counter() > self._deadline:
            raise Interrupted

    def _submit(self, state: _Session, call: Call) -> None:
        def work(checkpoint: Callable[[], None]) -> None:
            outcome = self._attempt(state, call, checkpoint, may_compile=True)
            state.slow = not opening and job.seconds > QUICK_SECONDS * (1 + len(call.draft))
            self._defer(partial(self._finish_deferred, state, outcome))

        opening = state.matcher is None
        prepare = partial(self._prefetch, state.spec) if opening and self._prefetch else None
        job = state.job = Job(work, prepare, urgent=not opening)
        self._stats.slow_calls += not opening
        self._scheduler.submit(job, key=state.spec if opening else None)

    def _finish_deferred(self, state: _Session, outcome: Outcome) -> list[Outcome]:
        is_open = self._sessions.get(outcome.session) is state
        return [self._finish(state, outcome)] if is_open else []

    def _finish(self, state: _Session, outcome: Outcome) -> Outcome:
        state.job = None
        if isinstance(outcome, Answer):
            self._stats.masks += len(outcome.masks)
        else:
            self._stats.refusals += 1
            logger.info("grammar refused", extra={"request_id": state.request_id})
            self.close(outcome.session)
        return outcome

    def _attempt(
        self, state: _Session, call: Call, checkpoint: Callable[[], None], may_compile: bool
    ) -> Outcome:
        """Work on a copy of the matcher, so that an interrupted call can be made again."""
        try:
            matcher = state.matcher.copy() if state.matcher else self._start(state, may_compile)
            began = time.perf_counter()
            for token in call.tokens:
                if not 0 <= token < self._size:
                    raise GrammarError("tokens", f"token id {token} is outside the vocabulary")
                matcher.advance(token)
                checkpoint()
            if call.draft or call.max_forced:
                answer = self._look_ahead(matcher, call, checkpoint)
            else:
                mask, complete = matcher.packed_mask()
                answer = Answer(call.session, (), (mask,), (complete,), (matcher.steered(),))
        except GrammarError as error:
            return Failure(call.session, error.with_traceback(None))
        except Exception:
            logger.exception("grammar compiler failed", extra={"request_id": state.request_id})
            reason = "the compiler failed on this constraint; please report it as a bug"
            return Failure(call.session, GrammarError("grammar", reason))
        state.matcher = matcher
        self._stats.calls.add(time.perf_counter() - began)
        return answer

    def _start(self, state: _Session, may_compile: bool) -> "Matcher":
        if matcher := self._compiler.cached(state.spec):
            return matcher
        if not may_compile:
            raise Interrupted
        began = time.perf_counter()
        try:
            return self._compiler.compile(state.spec)
        finally:
            self._stats.compiles.add(time.perf_counter() - began)

    def _look_ahead(self, matcher: "Matcher", call: Call, checkpoint: Callable[[], None]) -> Answer:
        draft, views = [], [(*matcher.packed_mask(), matcher.steered())]
        try:
            for token, after in self._drafted(matcher, call):
                views.append((*after.packed_mask(), after.steered()))
                draft.append(token)
                checkpoint()
        except GrammarError:
            pass  # The request may never take this draft, so a limit hit here must not end it.
        return Answer(call.session, tuple(draft), *zip(*views, strict=True))

    def _drafted(self, matcher: "Matcher", call: Call) -> Iterator[tuple[int, "Matcher"]]:
        """Each drafted token, with a matcher that has just taken it."""
        draft: Sequence[int] = call.draft[: self._max_draft]
        if not (draft and self._may_draft(matcher, draft[0])):
            limit = min(call.max_forced, self._max_draft)
            draft = matcher.forced_tokens(limit) if limit else ()
        ahead = matcher.copy()
        for token in draft:
            if not self._may_draft(ahead, token):
                return
            ahead.advance(token)
            yield token, ahead

    def _may_draft(self, matcher: "Matcher", token: int) -> bool:
        return 0 <= token < self._size and token not in self._ends and matcher.allows(token)
