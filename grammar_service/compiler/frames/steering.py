"""Which tokens leave an ending that is short enough."""

from replique.grammar_service.compiler.frames.effort import check_work
from replique.grammar_service.compiler.frames.machine import scan
from replique.grammar_service.compiler.frames.rule import Frame, distance_of
from replique.grammar_service.compiler.frames.stacks import Stacks, reached
from replique.grammar_service.compiler.tokens.sets import Piece
from replique.grammar_service.compiler.tokens.trie import Nodes
from replique.grammar_service.compiler.work import checkpoint

Distances = dict[int, tuple[int, Stacks]]
"""By `id`. Holding the stacks keeps that from being reused."""


def measure(stacks: Stacks, known: Distances) -> Distances:
    """The distance of `stacks` and of all beneath them. `known` may be those of the last step."""
    distances: Distances = {id(()): (0, ())}
    pending = [stacks]
    while pending:
        top = pending[-1]
        if id(top) in distances:
            pending.pop()
        elif missing := [beneath for _, beneath in top if id(beneath) not in distances]:
            pending += missing
        else:
            distances[id(top)] = known.get(id(top)) or (
                min(rule.distance(place) + distances[id(lower)][0] for (rule, place), lower in top),
                top,
            )
    return distances


def steer(
    stacks: Stacks, distances: Distances, budget: int, most_work: int | None
) -> list[Piece] | None:
    """The tokens after which the distance is within `budget`, or None if plainly all are."""
    tops = [
        (frame, frontier, budget - distances[id(beneath)][0])
        for frame, frontier, beneath in reached(stacks, scan)
    ]
    if all(_farthest(frame, frontier) <= allowance for frame, frontier, allowance in tops):
        return None
    if most_work is not None:
        check_work(stacks, most_work, is_steered=True)
    pieces: list[Piece] = []
    pending = dict.fromkeys(tops)
    for frame, frontier, allowance in tops:
        if allowance < 0:
            continue
        if _farthest(frame, frontier) <= allowance:
            large, loose, _ = scan(frame, frontier)
            pieces += *large, loose
            continue
        checkpoint()
        rule, place = frame
        pieces += rule.within(place, frontier, allowance)
        for inner, nodes, later in _inner(frame, frontier):
            if (entry := (inner, nodes, allowance - later)) not in pending:
                pending[entry] = None
                tops.append(entry)
    return pieces


def _farthest(frame: Frame, frontier: Nodes) -> int:
    rule, place = frame
    key = frame, frontier, "farthest"
    if (known := rule.memo.get(key)) is None:
        checkpoint()
        inner = [_farthest(each, nodes) + later for each, nodes, later in _inner(frame, frontier)]
        known = max([rule.farthest(place, frontier), *inner])
        rule.memo.put(key, known, 0, [frontier])
    return known


def _inner(frame: Frame, frontier: Nodes) -> list[tuple[Frame, Nodes, int]]:
    """The frames that tokens reach inside this one, each with the distance of what follows it."""
    rule, place = frame
    found = []
    for frames, nodes in rule.onward(place, frontier):
        for done, inner in enumerate(frames, 1):
            found.append((inner, nodes, distance_of(frames[done:])))
            if not (nodes := scan(inner, nodes)[2]):
                break
    return found
