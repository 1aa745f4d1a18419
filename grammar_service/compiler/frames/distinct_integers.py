"""An integer that must differ from an array's earlier items, from a range too large to list.

As in distinct.py, the excluded values are subtracted from a shared lexeme's masks.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from replique.grammar_service.compiler.automata.automaton import CHARACTER, State
from replique.grammar_service.compiler.frames.distinct import Owner, Pool, Position
from replique.grammar_service.compiler.frames.literals import with_prefix
from replique.grammar_service.compiler.frames.rule import (
    Continuations,
    Frames,
    Rule,
    Scope,
    distance_of,
)
from replique.grammar_service.compiler.tokens.sets import TokenSet, without
from replique.grammar_service.compiler.tokens.trie import Nodes, pack, unpack
from replique.grammar_service.compiler.work import checkpoint

_DIGITS = b"0123456789"


class DistinctInteger(Rule):
    """The lexeme must write each integer in one way only, so that equal values have equal text."""

    def __init__(self, scope: Scope, name: object, owner: Owner, number: int, pool: Pool) -> None:
        super().__init__(scope, (name, number))
        self._owner = owner
        self._number = number
        self._start = pool.start
        self.lexeme = pool.lexeme

    def begin(self, progress: Any) -> Frames:
        position = self._start, b"", progress
        return ((self, position),) if self._can_finish(position) else ()

    def feed(self, position: Position, text: bytes) -> Continuations:
        inside, prefix, progress = position
        continuations: list[tuple[Frames, bytes]] = []
        for frames, rest in self.lexeme.feed(inside, text):
            whole = prefix + text[: len(text) - len(rest)]
            if not frames and whole not in self._owner.seen(progress):
                continuations.append((self._after(progress, whole), rest))
            elif frames and self._can_finish(after := (frames[0][1], whole, progress)):
                continuations.append((((self, after),), b""))
        return continuations

    def scan(self, position: Position, frontier: Nodes) -> tuple[Sequence[TokenSet], Continuations]:
        inside, prefix, progress = position
        trie = self.scope.trie
        body, ends = self.lexeme.split(inside, frontier)
        passed = self._towards_seen(position, frontier)
        dead = pack([node for node, after in passed if not self._can_finish(after)])
        continuations = []
        for node in unpack(trie.leading_beyond(ends, _DIGITS)):
            is_origin = node in unpack(frontier)
            whole = prefix if is_origin else prefix + trie.text_between(frontier, node)
            if whole not in self._owner.seen(progress):
                continuations.append((self._after(progress, whole), pack([node])))
        return [without(trie, body, dead)], continuations

    def distance(self, position: Position) -> int:
        return (self._shortest_ending(position) or 0) + self._distance_after(position[2])

    def max_distance(self, position: Position, frontier: Nodes) -> int:
        passed = self._towards_seen(position, frontier)
        endings = [self._shortest_ending(after) or 0 for _, after in passed]
        longest = max([self.lexeme.max_distance(position[0], frontier), *endings])
        return longest + self._distance_after(position[2])

    def tokens_within(self, position: Position, frontier: Nodes, budget: int) -> Sequence[TokenSet]:
        budget -= self._distance_after(position[2])
        passed = self._towards_seen(position, frontier)
        endings = [(node, self._shortest_ending(after)) for node, after in passed]
        far = [node for node, ending in endings if ending is None or ending > budget]
        body = self.lexeme.body_within(position[0], frontier, budget)
        return [without(self.scope.trie, body, pack(far))]

    def forced_prefixes(self, position: Position) -> Continuations:
        return []

    def _towards_seen(self, position: Position, frontier: Nodes) -> list[tuple[int, Position]]:
        """The tokens after which the text begins an earlier item, with the position after each."""
        inside, prefix, progress = position
        passed, _ = self.scope.trie.follow(self._seen(prefix, progress), len(prefix), frontier)
        return [
            (node, (frames[0][1], text, progress))
            for node, text in passed
            for frames, _ in self.lexeme.feed(inside, text[len(prefix) :])
            if frames
        ]

    def _can_finish(self, position: Position) -> bool:
        (state, _, _), prefix, progress = position
        return next(self._endings(state, prefix, self._seen(prefix, progress)), None) is not None

    def _shortest_ending(self, position: Position) -> int | None:
        (state, _, _), prefix, progress = position
        if (known := self.memo.get(key := (self.serial, prefix, progress, "ending"))) is None:
            known = min(self._endings(state, prefix, self._seen(prefix, progress)), default=-1)
            self.memo.put(key, known)
        return None if known < 0 else known

    def _endings(self, state: State, text: bytes, seen: Sequence[bytes]) -> Iterator[int]:
        """Lengths of unseen endings, the shortest among them, by depth-first search."""
        if not seen or (state.accepting and seen[0] != text):
            yield state.weight % CHARACTER
            return
        checkpoint()
        for symbol in b"-" + _DIGITS:
            if target := self.lexeme.automaton.step(state, symbol):
                longer = text + bytes([symbol])
                for length in self._endings(target, longer, with_prefix(seen, longer)):
                    yield length + 1

    def _seen(self, prefix: bytes, progress: Any) -> Sequence[bytes]:
        """The earlier integers that begin with `prefix`, sorted."""
        seen = self._owner.seen(progress)
        if (words := self.memo.get(key := (seen, "integers"))) is None:
            words = sorted([text for text in seen if text.removeprefix(b"-").isdigit()])
            self.memo.put(key, words, 8 * len(words))
        return with_prefix(words, prefix)

    def _after(self, progress: Any, text: bytes) -> Frames:
        return self._owner.after_text(progress, self._number, text)

    def _distance_after(self, progress: Any) -> int:
        """It is the same after every integer, so a placeholder stands for this one."""
        return distance_of(self._after(progress, b"#%d" % len(self._owner.seen(progress))))
