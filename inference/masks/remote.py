"""Masks from grammar pods, which may come and go.

A session's masks depend on its spec and its tokens alone. Both stay here, so a session reopens on
any pod without changing a token.
"""

import functools
import logging
import queue
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from replique.core.constraints import GrammarSpec
from replique.core.vocabulary import Vocabulary
from replique.errors import GrammarError, RepliqueError, UnavailableError
from replique.grammar_service.protocol.calls import MAX_DRAFT_TOKENS, Answer, Call, Outcome
from replique.grammar_service.protocol.limits import MAX_TOKENS
from replique.inference.masks.outbox import Outbox, serialise
from replique.inference.masks.pods import PodPool
from replique.inference.masks.rows import RowTable
from replique.inference.masks.source import MaskUpdate
from replique.inference.masks.stream import PodStream
from replique.runtime.rpc import Security

MAX_LOST_PODS = 5
"""A call fails once this many pods have died on it, since it may be what kills them."""

_CACHED_SPECS = 8
_FULL_POD_SECONDS = 1.0

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Session:
    spec: bytes
    request_id: str
    tokens: list[int]
    stream: PodStream | None = None
    sent_tokens: int = 0
    draft: Sequence[int] = ()
    max_forced: int = 0
    asked_at: float | None = None
    """When the unanswered call was made, if there is one."""
    lost_pods: int = 0


class RemoteMasks:
    """A `MaskSource`. The step loop's thread owns the sessions; the pool's threads queue events.

    A pod that sends nothing for `heartbeat_timeout` seconds is dropped. A session fails after
    `pod_timeout` seconds without a pod, or four times that without an answer.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        table_rows: int,
        wake: Callable[[], None],
        *,
        addresses: Sequence[str],
        security: Security | None = None,
        heartbeat_timeout: float = 3.0,
        pod_timeout: float = 30.0,
    ) -> None:
        self._wake = wake
        self._pod_timeout = pod_timeout
        self._rows = RowTable(table_rows)
        self._sessions: dict[int, _Session] = {}
        self._unsent: dict[int, _Session] = {}
        self._closed: defaultdict[PodStream, list[int]] = defaultdict(list)
        self._events: queue.SimpleQueue[tuple[PodStream, list[Outcome]] | None] = (
            queue.SimpleQueue()
        )
        self._check_due = False
        # The choices of one request come one after another, and share one copy of their spec.
        self._serialise_cached = functools.lru_cache(_CACHED_SPECS)(serialise)
        self._last_spec: tuple[GrammarSpec, bytes | GrammarError] | None = None
        self.pods = PodPool(
            addresses,
            security or Security(),
            vocabulary,
            heartbeat_timeout,
            self._post,
            self._request_check,
        )

    def open(
        self,
        session: int,
        spec: GrammarSpec,
        tokens: Sequence[int],
        draft: Sequence[int] = (),
        max_forced: int = 0,
        request_id: str = "",
    ) -> None:
        if isinstance(serialised := self._serialise(spec), GrammarError):
            self._fail(session, serialised.at(serialised.field))
            self._wake()
            return
        self._sessions[session] = _Session(serialised, request_id, [])
        self.advance(session, tokens, draft, max_forced)

    def advance(
        self, session: int, tokens: Sequence[int], draft: Sequence[int] = (), max_forced: int = 0
    ) -> None:
        state = self._sessions.get(session)
        if state is not None:  # Otherwise it has failed, and the next poll reports that.
            state.tokens += tokens
            state.draft, state.max_forced = tuple(draft[:MAX_DRAFT_TOKENS]), max_forced
            state.asked_at = time.monotonic()
            self._unsent[session] = state

    def close(self, session: int) -> None:
        self._drop(session)
        self._rows.forget(session)
        if self._rows.has_update():
            self._wake()

    def flush(self) -> None:
        outboxes: dict[PodStream, Outbox] = {}
        unsent, self._unsent = self._unsent, {}
        for session, state in unsent.items():
            is_new = state.stream is None
            if len(state.tokens) - state.sent_tokens > MAX_TOKENS - MAX_DRAFT_TOKENS:
                self._fail(session, UnavailableError("The output is too long to send to a pod."))
                self._wake()
            elif (stream := state.stream or self._place(session, state)) is None:
                self._unsent[session] = state
            else:
                outbox = outboxes.get(stream) or outboxes.setdefault(stream, Outbox(stream.send))
                tokens, state.sent_tokens = state.tokens[state.sent_tokens :], len(state.tokens)
                call = Call(session, tokens, state.draft, state.max_forced)
                if is_new:
                    outbox.open(call, state.spec, state.request_id)
                else:
                    outbox.call(call)
        for stream, closed in self._closed.items():
            outbox = outboxes.setdefault(stream, Outbox(stream.send))
            for session in closed:
                outbox.close(session)
        self._closed.clear()
        for outbox in outboxes.values():
            outbox.flush()

    def poll(self, timeout: float) -> MaskUpdate:
        deadline = time.monotonic() + timeout
        while True:
            wait = 0 if self._rows.has_update() else max(0, deadline - time.monotonic())
            try:
                event = self._events.get(timeout=wait)
            except queue.Empty:
                return self._rows.take()
            if event is None:
                self._check_sessions()
            else:
                self._accept(*event)

    def available(self) -> bool:
        return bool(self.pods.usable())

    def shutdown(self) -> None:
        self.pods.close()

    def _serialise(self, spec: GrammarSpec) -> bytes | GrammarError:
        """Hashing a spec reads all of it. Comparing two that share their constraint does not."""
        last = self._last_spec
        serialised = last[1] if last and last[0] == spec else self._serialise_cached(spec)
        self._last_spec = spec, serialised
        return serialised

    def _post(self, stream: PodStream, outcomes: list[Outcome]) -> None:
        self._events.put((stream, outcomes))
        self._wake()

    def _request_check(self) -> None:
        if (self._sessions or self._closed) and not self._check_due:
            self._check_due = True
            self._events.put(None)
            self._wake()

    def _accept(self, stream: PodStream, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            session = outcome.session
            state = self._sessions.get(session)
            if state is None or state.stream is not stream or state.asked_at is None:
                continue
            if isinstance(outcome, Answer):
                state.asked_at, state.lost_pods = None, 0
                self._rows.answer(outcome)
            elif isinstance(outcome.error, UnavailableError):
                stream.full_until = time.monotonic() + _FULL_POD_SECONDS
                self.pods.last_error = f"{stream.endpoint.address}: {outcome.error}"
                self._detach(session, state)
            else:
                self._fail(session, outcome.error)

    def _check_sessions(self) -> None:
        """Move sessions off pods that are gone or draining, and fail those that timed out."""
        self._check_due = False
        now = time.monotonic()
        can_move = self.available()
        for session, state in list(self._sessions.items()):
            stream = state.stream
            if stream is not None and (not stream.ready or (stream.leaving and can_move)):
                if state.asked_at is not None and not stream.leaving:
                    state.lost_pods += 1
                facts = {"request_id": state.request_id, "pod": stream.endpoint.address}
                logger.info("grammar session leaves its pod", extra=facts)
                self._detach(session, state)
            if reason := self._failure_reason(state, now):
                self._fail(session, UnavailableError(reason))
        self.flush()

    def _failure_reason(self, state: _Session, now: float) -> str | None:
        waited = 0 if state.asked_at is None else now - state.asked_at
        if state.lost_pods >= MAX_LOST_PODS:
            return f"{MAX_LOST_PODS} grammar pods in a row were lost while serving this request."
        if waited > self._pod_timeout and state.stream is None and not self._candidates(now):
            return (
                f"No grammar pod could be had for {self._pod_timeout:g} s ({self.pods.last_error})."
            )
        if waited > 4 * self._pod_timeout:
            return f"No grammar pod answered for {4 * self._pod_timeout:g} s."
        return None

    def _candidates(self, now: float) -> list[PodStream]:
        return [stream for stream in self.pods.usable() if stream.full_until <= now]

    def _place(self, session: int, state: _Session) -> PodStream | None:
        """Choose the pod with the fewest sessions; among equals, the one chosen longest ago."""
        now = time.monotonic()
        candidates = self._candidates(now)
        if not candidates:
            return None
        stream = min(candidates, key=lambda stream: (len(stream.sessions), stream.chosen_at))
        stream.chosen_at = now
        stream.sessions.add(session)
        state.stream = stream
        return stream

    def _detach(self, session: int, state: _Session) -> None:
        """Leave the session without a pod. Its next call, or its unanswered one, reopens it."""
        if state.stream is not None:
            state.stream.sessions.discard(session)
            state.stream, state.sent_tokens = None, 0
        if state.asked_at is not None:
            self._unsent[session] = state

    def _drop(self, session: int) -> None:
        self._unsent.pop(session, None)
        state = self._sessions.pop(session, None)
        if state is not None and state.stream is not None:
            state.stream.sessions.discard(session)
            self._closed[state.stream].append(session)

    def _fail(self, session: int, error: RepliqueError) -> None:
        self._drop(session)
        self._rows.fail(session, error)
