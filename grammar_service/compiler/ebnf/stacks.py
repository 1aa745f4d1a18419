"""A generalised left-corner parser (Nederhof's), on a hash-consed graph-structured stack.

Stacks that read a terminal in the same way are merged, so ambiguity takes polynomial time. Equal
stacks are the same object, so that what is cached for one parse serves the next.
"""

import threading
from collections.abc import Callable, Collection, Iterable
from weakref import WeakValueDictionary

from replique.grammar_service.compiler.digests import HasDigest
from replique.grammar_service.compiler.ebnf.bnf import END
from replique.grammar_service.compiler.ebnf.corners import Frame, Frames
from replique.grammar_service.compiler.work import LimitExceeded, Meter, checkpoint

Tops = frozenset[tuple[Frame, "Stack"]]

ENDING = Frame(None, -1, 1 << ~END, 0)
"""The last frame of a parse."""
_UNKNOWN = Frame(None, -2, 0, 0)

_NODE_STEPS = 2
_MAX_TOPS_SHARE = 16


class Stack(HasDigest):
    """A set of stacks: top frames, each with the stacks beneath it."""

    __slots__ = ("__weakref__", "distance", "expected", "size", "tops")

    def __init__(self, tops: Tops) -> None:
        self.tops = tops
        expected = deepest = 0
        distance = -1
        for frame, beneath in tops:
            expected |= frame.expected if frame.distance else frame.expected | beneath.expected
            if distance < 0 or frame.distance + beneath.distance < distance:
                distance = frame.distance + beneath.distance
            deepest = max(deepest, beneath.size)
        self.expected: int = expected
        self.distance: int = max(distance, 0)
        self.size: int = deepest + _NODE_STEPS + len(tops)
        """What it keeps in memory along its longest path."""

    def digest_key(self) -> object:
        checkpoint()
        return self.tops


BOTTOM = Stack(frozenset())
"""What lies beneath the last frame."""


def next_frames(stack: Stack, terminals: int, meter: Meter) -> list[tuple[Frame, Stack]]:
    """The frames that can read one of these terminals next, each with what lies beneath it."""
    found, pending, seen = [], [stack], set()
    for current in pending:
        meter.spend(1 + len(current.tops) // 2)
        for frame, beneath in current.tops:
            if frame.expected & terminals:
                found.append((frame, beneath))
            if not frame.distance and beneath.expected & terminals and beneath not in seen:
                seen.add(beneath)
                pending.append(beneath)
    return found


class Stacks:
    """Makes one grammar's stacks. What it charges never depends on which of them exist already."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._known: WeakValueDictionary[Tops, Stack] = WeakValueDictionary()
        self._lock = threading.Lock()

    def whole(self, start: Frame, meter: Meter) -> Stack:
        return self._push((start, ENDING), BOTTOM, meter)

    def alone(self, frame: Frame, meter: Meter) -> Stack:
        """The frame, on a stack that is not known. Its distance is 0 once the frame can end."""
        return self._push((frame,) if frame is ENDING else (frame, _UNKNOWN), BOTTOM, meter)

    def after(
        self, stack: Stack, terminal: int, shift: Callable[[Frame, int], list[Frames]], meter: Meter
    ) -> Stack:
        """The stacks after a terminal, which must be expected."""
        bases: dict[Frames, set[Stack]] = {}
        for frame, beneath in next_frames(stack, 1 << ~terminal, meter):
            meter.spend(len(ways := shift(frame, terminal)) // 2)
            for frames in ways:
                bases.setdefault(frames, set()).add(beneath)
        pushed = {
            self._push(frames, self.union(each, meter), meter) for frames, each in bases.items()
        }
        return self.union(pushed, meter)

    def union(self, stacks: Collection[Stack], meter: Meter) -> Stack:
        if len(stacks) == 1:
            return next(iter(stacks))
        meter.spend(sum([len(stack.tops) for stack in stacks]) // 32)
        return self._make(frozenset().union(*[stack.tops for stack in stacks]), meter)

    def _push(self, frames: Frames, stack: Stack, meter: Meter) -> Stack:
        for frame in reversed(frames):
            if frame.goal == frame.place and any(top is frame for top, _ in stack.tops):
                stack = self._make(frozenset(self._without(frame, stack, meter)), meter)
            stack = self._make(frozenset([(frame, stack)]), meter)
        return stack

    def _without(self, loop: Frame, stack: Stack, meter: Meter) -> Iterable[tuple[Frame, Stack]]:
        """A goal that is its own corner is a Kleene star, and two in a row match what one does.

        So an ambiguous `a + b + c + ...` keeps a stack of one size.
        """
        for frame, beneath in stack.tops:
            meter.spend(len(beneath.tops) // 16)
            yield from beneath.tops if frame is loop else [(frame, beneath)]

    def _make(self, tops: Tops, meter: Meter) -> Stack:
        meter.spend(_NODE_STEPS + len(tops) // 4)
        if (stack := self._known.get(tops)) is None:
            stack = Stack(tops)
            if stack.size > self._max_size or len(tops) > self._max_size // _MAX_TOPS_SHARE:
                reason = "the output nests too deeply, or can be parsed in too many ways"
                raise LimitExceeded(reason, "mask_work", self._max_size)
            with self._lock:
                stack = self._known.setdefault(tops, stack)
        return stack
