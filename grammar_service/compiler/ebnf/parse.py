"""Runs the lexer and the parser together over one token's bytes."""

from collections.abc import Collection
from functools import reduce
from operator import or_
from typing import Any

from replique.grammar_service.compiler.ebnf.corners import Frame, Frames
from replique.grammar_service.compiler.ebnf.job import Computed, Job
from replique.grammar_service.compiler.ebnf.lexer import symbols_of
from replique.grammar_service.compiler.ebnf.stacks import ENDING, Stack, next_frames
from replique.grammar_service.compiler.ebnf.terminals import Terminal
from replique.grammar_service.compiler.frames.rule import INFINITE

Thread = tuple[Terminal, Any, Stack]
"""A terminal that is being read, the position in it, and the stacks once it ends."""


class Parse(Job):
    __slots__ = ()

    def advance(self, threads: Collection[Thread], text: bytes) -> tuple[list[Thread], set[int]]:
        """The threads after `text`, and the offsets within it at which the grammar can end."""
        meter, union = self.meter, self.tables.stacks.union
        ended: dict[int, dict[int, set[Stack]]] = {}
        running: dict[tuple[Terminal, Any], set[Stack]] = {}
        accepted = set()

        def follow(terminal: Terminal, offset: int, read: Any, stack: Stack) -> None:
            ends, position = read
            for end in ends:
                ended.setdefault(offset + end, {}).setdefault(terminal.guard, set()).add(stack)
            if position is not None:
                running.setdefault((terminal, position), set()).add(stack)

        for terminal, position, stack in threads:
            meter.spend(1 + len(text))
            follow(terminal, 0, terminal.feed(position, text), stack)
        while ended:
            offset = min(ended)
            for guard, stacks in ended.pop(offset).items():
                stack = union(stacks, meter)
                if not stack.distance:
                    accepted.add(offset)
                for terminal in self.once(Parse._begun_by, stack.expected, guard, text[offset]):
                    meter.spend(1 + len(text) - offset)
                    read = terminal.feed(terminal.start, text[offset:])
                    if read[0] or read[1] is not None:
                        follow(terminal, offset, read, self.after(stack, terminal))
        return [(*place, union(stacks, meter)) for place, stacks in running.items()], accepted

    def after(self, stack: Stack, terminal: Terminal) -> Stack:
        if terminal.symbol is None:
            return stack
        return self.tables.stacks.after(stack, terminal.symbol, self._shift, self.meter)

    def distance_after(self, terminal: Terminal, stack: Stack) -> int:
        """The bytes needed once a terminal ends. Ignored text may have put some out of reach."""
        if terminal.symbol is not None or stack.expected & ENDING.expected:
            return stack.distance
        return min(
            self.once(Parse._frame_distance, frame, terminal.guard) + beneath.distance
            for frame, beneath in next_frames(stack, -1, self.meter)
        )

    def starts(self, expected: int, guard: int) -> tuple[list[Terminal], int]:
        """The terminals that may begin, and their first bytes."""
        return self.once(Parse._starts, expected, guard)

    def _shift(self, frame: Frame, terminal: int) -> list[Frames]:
        return self.once_shared(Parse._shifted, frame, terminal)

    def _shifted(self, frame: Frame, terminal: int) -> Computed[list[Frames]]:
        return self.tables.corners.shift(frame, terminal, self.meter), []

    def _frame_distance(self, frame: Frame, guard: int) -> Computed[int]:
        costs = self.tables.lexer.costs[guard]
        distances = [
            costs[symbol] + sum(each.distance for each in frames)
            for symbol in symbols_of(frame.expected)
            if symbol in costs
            for frames in self._shift(frame, symbol)
        ]
        return min(distances, default=INFINITE), []

    def _starts(self, expected: int, guard: int) -> Computed[tuple[list[Terminal], int]]:
        self.meter.spend(1 + expected.bit_count() // 4)
        terminals = self.tables.lexer.starts(expected, guard)
        return (terminals, reduce(or_, (each.first_bytes for each in terminals), 0)), []

    def _begun_by(self, expected: int, guard: int, byte: int) -> Computed[list[Terminal]]:
        terminals, _ = self.starts(expected, guard)
        return [each for each in terminals if each.first_bytes >> byte & 1], []
