"""Charges all of a mask's trie walks to `mask_work`.

Cached walks count too, so a warm pod refuses what a cold one does. Each walk is also limited on its
own, so a mask with few lexemes skips this check.
"""

from replique.grammar_service.compiler.frames.distinct import DistinctString
from replique.grammar_service.compiler.frames.lexeme import Lexeme
from replique.grammar_service.compiler.frames.machine import scan
from replique.grammar_service.compiler.frames.raw_strings import RawString
from replique.grammar_service.compiler.frames.rule import Frame
from replique.grammar_service.compiler.frames.stacks import Stacks, reached
from replique.grammar_service.compiler.tokens.trie import Nodes
from replique.grammar_service.compiler.work import LimitExceeded, checkpoint

FEW_LEXEMES = 8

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
        if self._total > self._limit and len(self.steps) > FEW_LEXEMES:
            raise LimitExceeded("its alternatives take too much work", "mask_work", self._limit)


def check_work(stacks: Stacks, limit: int, is_steered: bool) -> None:
    walks = _Walks(limit)
    for frame, frontier, _ in reached(stacks, scan):
        walks.add(_walks_of(frame, frontier, limit, is_steered))


def _walks_of(frame: Frame, frontier: Nodes, limit: int, is_steered: bool) -> dict[object, int]:
    rule, position = frame
    if isinstance(rule, Lexeme):  # Whitespace and numbers cost little.
        is_costly = type(rule) is Lexeme or isinstance(rule, RawString)
        return rule.walk_at(position, frontier, is_steered) if is_costly else {}
    position = rule.simplify(position)
    key = rule.serial, position, frontier, limit, is_steered, "walks"
    if (known := rule.memo.get(key)) is None:
        checkpoint()
        walks = _Walks(limit)
        walks.add(rule.walk_at(position, frontier, is_steered))
        if isinstance(rule, DistinctString):
            walks.add(rule.lexeme.walk_at(position[0], frontier, is_steered))
        for frames, nodes in rule.scan(position, frontier)[1]:
            for inner in frames:
                walks.add(_walks_of(inner, nodes, limit, is_steered))
                if not (nodes := scan(inner, nodes)[2]):
                    break
        rule.memo.put(key, known := walks.steps, _WALK_BYTES * len(walks.steps), [frontier])
    return known
