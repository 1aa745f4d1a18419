"""What a worker needs of a pod that runs in the worker's own process."""

from collections.abc import Callable, Iterable
from typing import Protocol

from replique.core.constraints import GrammarSpec
from replique.core.vocabulary import Vocabulary
from replique.grammar_service.protocol.calls import Call, Outcome


class Pod(Protocol):
    """Used from one thread. Each call gets one outcome, from `answer` or from a later `poll`."""

    def open(self, session: int, spec: GrammarSpec, request_id: str) -> None:
        """Start a session. Its first call compiles `spec`."""
        ...

    def close(self, session: int) -> None:
        """End a session, and drop its unanswered call."""
        ...

    def answer(self, calls: Iterable[Call]) -> list[Outcome]:
        """The outcomes of the calls that are quick. The others go on in the background."""
        ...

    def poll(self, timeout: float) -> list[Outcome]:
        """Outcomes from the background, waiting up to `timeout` seconds if there are none."""
        ...

    def shutdown(self) -> None: ...


PodFactory = Callable[[Vocabulary, Callable[[], None]], Pod]
"""Takes the vocabulary, and a function to call from any thread when `poll` has work to do."""
