"""Every stack that the output so far may have led to, as one graph of shared parts."""

from collections.abc import Callable, Iterator

from replique.grammar_service.compiler.frames.machine import Scan, feed
from replique.grammar_service.compiler.frames.rule import Frame, Frames
from replique.grammar_service.compiler.frames.words import shared_beginning
from replique.grammar_service.compiler.tokens.sets import Parts, Piece
from replique.grammar_service.compiler.tokens.trie import ROOT, Nodes

Stacks = tuple[tuple[Frame, "Stacks"], ...]
"""Distinct top frames, each with all that may lie beneath it. They are never changed."""

Scanner = Callable[[Frame, Nodes], Scan]

_MOST_LEADS = 64


def push(frames: Frames, stacks: Stacks) -> Stacks:
    for frame in reversed(frames):
        stacks = ((frame, stacks),)
    return stacks


def advance(stacks: Stacks, text: bytes) -> Stacks:
    """The stacks after `text`: none if it is not allowed."""
    if len(stacks) == 1 and (idle := stacks[0][0])[0].ignores(idle[1], text):
        return stacks  # As in most of a string. The caller can then keep its mask.
    found: Stacks = ()
    pending = [(stacks, text)]
    for current, text in pending:
        for frame, beneath in current:
            stays, rests = feed(frame, text)
            for frames in stays:
                found += ((frames[0], beneath),) if len(frames) == 1 else push(frames, beneath)
            for rest in rests:
                if not rest:
                    found += beneath
                elif _is_new(pending, beneath, rest):
                    pending.append((beneath, rest))
    if len(found) < 2 or len(dict(found)) == len(found):
        return found
    return _merge([found], {})


def _merge(several: list[Stacks], merged: dict[frozenset[int], Stacks]) -> Stacks:
    """Without this, alternatives that nest would double the stacks at every level."""
    beneath: dict[Frame, dict[int, Stacks]] = {}
    for stacks in several:
        for frame, lower in stacks:
            beneath.setdefault(frame, {})[id(lower)] = lower
    result = []
    for frame, lowers in beneath.items():
        if len(lowers) == 1:
            result.append((frame, *lowers.values()))
        else:
            if (key := frozenset(lowers)) not in merged:
                merged[key] = _merge(list(lowers.values()), merged)
            result.append((frame, merged[key]))
    return tuple(result)  # type: ignore[arg-type]


def _is_new(pending: list[tuple[Stacks, bytes]], stacks: Stacks, left: bytes) -> bool:
    for other, other_left in pending:  # noqa: SIM110 (a generator would double the time)
        if other is stacks and other_left == left:
            return False
    return True


def allowed(stacks: Stacks, scan: Scanner) -> Parts:
    """The next tokens. It goes only as deep as a token does."""
    large: tuple[Piece, ...] = ()
    loose = b""
    pending = [(stacks, ROOT)]
    for stacks, frontier in pending:
        for frame, beneath in stacks:
            more, some, past = scan(frame, frontier)
            large += more
            loose += some
            if past and _is_new(pending, beneath, past):
                pending.append((beneath, past))
    return large, loose


def reached(stacks: Stacks, scan: Scanner) -> Iterator[tuple[Frame, Nodes, Stacks]]:
    """What `allowed` scans, each with what lies beneath it."""
    pending = [(stacks, ROOT)]
    for stacks, frontier in pending:
        for frame, beneath in stacks:
            yield frame, frontier, beneath
            if (past := scan(frame, frontier)[2]) and _is_new(pending, beneath, past):
                pending.append((beneath, past))


def forced_text(stacks: Stacks) -> bytes:
    """The bytes with which every way on begins, as far as one rule's own bytes go."""
    leads: list[bytes] = []
    pending = [stacks]
    for stacks in pending:
        for (rule, place), beneath in stacks:
            ways = rule.lead(place)
            if not ways or len(pending) > _MOST_LEADS:
                return b""
            for frames, text in ways:
                if not text:
                    pending.append(push(frames, beneath))
                elif leads and leads[0][0] != text[0]:
                    return b""
                else:
                    leads.append(text)
    return shared_beginning(min(leads), max(leads)) if leads else b""
