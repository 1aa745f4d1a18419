"""A graph-structured stack, as in GLR parsing: all live stacks, sharing their common parts."""

from collections.abc import Callable, Iterator

from replique.grammar_service.compiler.frames.literals import common_prefix
from replique.grammar_service.compiler.frames.machine import Scan, feed
from replique.grammar_service.compiler.frames.rule import Frame, Frames
from replique.grammar_service.compiler.tokens.sets import MaskParts, TokenSet
from replique.grammar_service.compiler.tokens.trie import ROOT, Nodes

Stacks = tuple[tuple[Frame, "Stacks"], ...]
"""The distinct top frames, each with the stacks beneath it. Nodes are immutable."""

Scanner = Callable[[Frame, Nodes], Scan]

_MAX_PREFIXES = 64


def push(frames: Frames, stacks: Stacks) -> Stacks:
    for frame in reversed(frames):
        stacks = ((frame, stacks),)
    return stacks


def advance(stacks: Stacks, text: bytes) -> Stacks:
    """The stacks after `text`. Empty if it is not allowed."""
    if len(stacks) == 1 and (idle := stacks[0][0])[0].loops_on(idle[1], text):
        return stacks  # Usual inside a string. The caller can then keep its mask.
    found: Stacks = ()
    pending = [(stacks, text)]
    for current, text in pending:
        for frame, beneath in current:
            successors, leftovers = feed(frame, text)
            for frames in successors:
                found += ((frames[0], beneath),) if len(frames) == 1 else push(frames, beneath)
            for rest in leftovers:
                if not rest:
                    found += beneath
                elif _is_new(pending, beneath, rest):
                    pending.append((beneath, rest))
    if len(found) < 2 or len(dict(found)) == len(found):
        return found
    return _merge([found], {})


def _merge(several: list[Stacks], merged: dict[frozenset[int], Stacks]) -> Stacks:
    """Merge stacks with equal tops, or nested alternatives would double at every level."""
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


def allowed(stacks: Stacks, scan: Scanner) -> MaskParts:
    """The tokens that may come next. Lower frames see only the tokens that outrun upper ones."""
    shared: tuple[TokenSet, ...] = ()
    inline = b""
    pending = [(stacks, ROOT)]
    for stacks, frontier in pending:
        for frame, beneath in stacks:
            more, some, past = scan(frame, frontier)
            shared += more
            inline += some
            if past and _is_new(pending, beneath, past):
                pending.append((beneath, past))
    return shared, inline


def reached(stacks: Stacks, scan: Scanner) -> Iterator[tuple[Frame, Nodes, Stacks]]:
    """Each frame and frontier that `allowed` scans, with the stacks beneath it."""
    pending = [(stacks, ROOT)]
    for stacks, frontier in pending:
        for frame, beneath in stacks:
            yield frame, frontier, beneath
            if (past := scan(frame, frontier)[2]) and _is_new(pending, beneath, past):
                pending.append((beneath, past))


def forced_text(stacks: Stacks) -> bytes:
    """The bytes that every continuation begins with, up to the end of one terminal."""
    leads: list[bytes] = []
    pending = [stacks]
    for stacks in pending:
        for (rule, position), beneath in stacks:
            ways = rule.forced_prefixes(position)
            if not ways or len(pending) > _MAX_PREFIXES:
                return b""
            for frames, text in ways:
                if not text:
                    pending.append(push(frames, beneath))
                elif leads and leads[0][0] != text[0]:
                    return b""
                else:
                    leads.append(text)
    return common_prefix(min(leads), max(leads)) if leads else b""
