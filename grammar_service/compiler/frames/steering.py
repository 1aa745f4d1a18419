"""`finish_within`: keeps the tokens after which the shortest completion still fits the budget."""

from replique.grammar_service.compiler.frames.machine import scan
from replique.grammar_service.compiler.frames.mask_work import check_work
from replique.grammar_service.compiler.frames.rule import Frame, distance_of
from replique.grammar_service.compiler.frames.stacks import Stacks, reached
from replique.grammar_service.compiler.tokens.sets import TokenSet
from replique.grammar_service.compiler.tokens.trie import Nodes
from replique.grammar_service.compiler.work import checkpoint

Distances = dict[int, tuple[int, Stacks]]
"""Each stack node's distance, by its `id`. Holding the node keeps the `id` from being reused."""


def measure(stacks: Stacks, known: Distances) -> Distances:
    """The distance of `stacks` and of every node beneath. `known` holds the last step's."""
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
                min(
                    rule.distance(position) + distances[id(lower)][0]
                    for (rule, position), lower in top
                ),
                top,
            )
    return distances


def steer(
    stacks: Stacks, distances: Distances, budget: int, max_work: int | None
) -> list[TokenSet] | None:
    """The tokens after which the distance is within `budget`, or None if that is all of them."""
    tops = [
        (frame, frontier, budget - distances[id(beneath)][0])
        for frame, frontier, beneath in reached(stacks, scan)
    ]
    if all(_max_distance(frame, frontier) <= allowance for frame, frontier, allowance in tops):
        return None
    if max_work is not None:
        check_work(stacks, max_work, is_steered=True)
    token_sets: list[TokenSet] = []
    pending = dict.fromkeys(tops)
    for frame, frontier, allowance in tops:
        if allowance < 0:
            continue
        if _max_distance(frame, frontier) <= allowance:
            shared, inline, _ = scan(frame, frontier)
            token_sets += *shared, inline
            continue
        checkpoint()
        rule, position = frame
        token_sets += rule.tokens_within(position, frontier, allowance)
        for inner, nodes, later in _inner(frame, frontier):
            if (entry := (inner, nodes, allowance - later)) not in pending:
                pending[entry] = None
                tops.append(entry)
    return token_sets


def _max_distance(frame: Frame, frontier: Nodes) -> int:
    rule, position = frame
    key = frame, frontier, "farthest"
    if (known := rule.memo.get(key)) is None:
        checkpoint()
        inner = [
            _max_distance(each, nodes) + later for each, nodes, later in _inner(frame, frontier)
        ]
        known = max([rule.max_distance(position, frontier), *inner])
        rule.memo.put(key, known, 0, [frontier])
    return known


def _inner(frame: Frame, frontier: Nodes) -> list[tuple[Frame, Nodes, int]]:
    """The frames that tokens reach inside this one, each with the distance of what follows it."""
    rule, position = frame
    found = []
    for frames, nodes in rule.continuations(position, frontier):
        for done, inner in enumerate(frames, 1):
            found.append((inner, nodes, distance_of(frames[done:])))
            if not (nodes := scan(inner, nodes)[2]):
                break
    return found
