"""Holds a mask's walks to one limit together, whatever is cached of them.

Each walk has that limit to itself as well, so a mask with few alternatives needs no counting.
"""

from replique.grammar_service.compiler.frames.distinct import Distinct
from replique.grammar_service.compiler.frames.machine import scan
from replique.grammar_service.compiler.frames.rule import Frame
from replique.grammar_service.compiler.frames.stacks import Stacks, reached
from replique.grammar_service.compiler.frames.text import Text
from replique.grammar_service.compiler.tokens.trie import Nodes
from replique.grammar_service.compiler.work import PastLimit, checkpoint

FEW_ALTERNATIVES = 8

_WALK_BYTES = 200


class _Walks:
    """Each distinct walk, with the steps that it takes when nothing is cached."""

    def __init__(self, limit: int) -> None:
        self.steps: dict[object, int] = {}
        self._limit = limit
        self._total = 0

    def add(self, more: dict[object, int]) -> None:
        for walk, steps in more.items():
            if walk not in self.steps:
                self.steps[walk] = steps
                self._total += steps
        if self._total > self._limit and len(self.steps) > FEW_ALTERNATIVES:
            raise PastLimit("its alternatives take too much work", "mask_work", self._limit)


def check_work(stacks: Stacks, limit: int, is_steered: bool) -> None:
    walks = _Walks(limit)
    for frame, frontier, _ in reached(stacks, scan):
        walks.add(_walks_of(frame, frontier, limit, is_steered))


def _walks_of(frame: Frame, frontier: Nodes, limit: int, is_steered: bool) -> dict[object, int]:
    rule, place = frame
    if isinstance(rule, Text):  # Gaps and numerals are ours, and cost little.
        return rule.walk_at(place, frontier, is_steered) if type(rule) is Text else {}
    place = rule.simplify(place)
    key = rule.serial, place, frontier, limit, is_steered, "walks"
    if (known := rule.memo.get(key)) is None:
        checkpoint()
        walks = _Walks(limit)
        if isinstance(rule, Distinct):
            walks.add(rule.text.walk_at(place[0], frontier, is_steered))
        for frames, nodes in rule.scan(place, frontier)[1]:
            for inner in frames:
                walks.add(_walks_of(inner, nodes, limit, is_steered))
                if not (nodes := scan(inner, nodes)[2]):
                    break
        rule.memo.put(key, known := walks.steps, _WALK_BYTES * len(walks.steps), [frontier])
    return known
