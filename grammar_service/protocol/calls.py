"""What is asked of a grammar session and what it answers, as plain data."""

from collections.abc import Sequence
from typing import NamedTuple

from replique.errors import RepliqueError
from replique.grammar_service.protocol.packing import Mask

MAX_DRAFT_TOKENS = 1023
"""Longer drafts are cut, so that the masks of one answer fit a stream's slots together."""


class Call(NamedTuple):
    session: int
    tokens: Sequence[int]
    """The tokens generated since the last call."""
    draft: Sequence[int] = ()
    max_forced: int = 0


class Answer(NamedTuple):
    session: int
    draft: tuple[int, ...]
    masks: Sequence[Mask]
    """One for the next token, then one for the token after each drafted one."""
    complete: tuple[bool, ...]
    steered: tuple[bool, ...]
    warnings: tuple[str, ...] = ()
    """The keywords that were relaxed in the grammar. Set in a session's first answer."""


class Failure(NamedTuple):
    """The session is over."""

    session: int
    error: RepliqueError


Outcome = Answer | Failure
