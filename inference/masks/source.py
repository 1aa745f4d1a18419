"""The interface between the step loop and whatever computes its masks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from replique.core.constraints import GrammarSpec
from replique.core.vocabulary import Vocabulary
from replique.errors import RepliqueError

GRACE_SECONDS = 0.012
"""An idle device waits this long, times the share of its sequences that still lack a mask.

Waiting costs every sequence its time, and going on costs each of the late ones two steps or more.
"""
MISSING = -1
"""In place of a row of the mask table, while the mask is on its way."""


class SessionMasks(NamedTuple):
    """The answer to one `open` or `advance`. Its rows hold until the session's next call."""

    session: int
    draft: tuple[int, ...]
    """As much of the caller's draft as the grammar allows, or else tokens for text that it forces.
    It never holds an end token, and may be cut short to save rows."""
    rows: tuple[int, ...]
    """The mask table's row for the next token, then one for the token after each drafted one."""
    complete: tuple[bool, ...]
    """For each row, whether the output may end there."""
    steered: tuple[bool, ...]
    """For each row, whether `finish_within` narrowed it."""
    warnings: tuple[str, ...] = ()
    """The keywords that were relaxed in the grammar. Set in the answer to `open`."""


@dataclass(slots=True)
class MaskUpdate:
    writes: dict[int, NDArray[np.int32]] = field(default_factory=dict)
    """Table rows to fill before any of `ready` is used."""
    ready: list[SessionMasks] = field(default_factory=list)
    failed: list[tuple[int, RepliqueError]] = field(default_factory=list)
    """Sessions that are over: a `GrammarError`, or an `UnavailableError` if no pod can be had."""


class MaskSource(Protocol):
    """Called from the step loop's thread. Only `poll` may block.

    A session has at most one unanswered call, and its number is never reused.
    """

    def open(
        self,
        session: int,
        spec: GrammarSpec,
        tokens: Sequence[int],
        draft: Sequence[int] = (),
        max_forced: int = 0,
        request_id: str = "",
    ) -> None:
        """Start a session whose output so far is `tokens`. The request id is for logs."""
        ...

    def advance(
        self, session: int, tokens: Sequence[int], draft: Sequence[int] = (), max_forced: int = 0
    ) -> None:
        """Append `tokens`. With no usable `draft`, ask for up to `max_forced` forced tokens."""
        ...

    def close(self, session: int) -> None:
        """End a session at any time. Nothing more is heard of it."""
        ...

    def flush(self) -> None:
        """Send the calls made since the last flush, as one message for each pod."""
        ...

    def poll(self, timeout: float) -> MaskUpdate:
        """Take the answers that have arrived, waiting up to `timeout` seconds if there are none."""
        ...

    def available(self) -> bool:
        """Whether a new session could be served now. Safe from any thread."""
        ...

    def shutdown(self) -> None: ...


class MaskSourceFactory(Protocol):
    def __call__(
        self, vocabulary: Vocabulary, table_rows: int, wake: Callable[[], None]
    ) -> MaskSource:
        """Build a source for a table of `table_rows` masks. It calls `wake` when answers arrive."""
        ...
