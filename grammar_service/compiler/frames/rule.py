"""What every rule offers the machine, and the rules that only arrange others."""

import sys
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple

from replique.grammar_service.compiler.cache import Memo
from replique.grammar_service.compiler.digests import Digestible
from replique.grammar_service.compiler.limits import Limits
from replique.grammar_service.compiler.tokens.sets import Piece
from replique.grammar_service.compiler.tokens.trie import Nodes, Trie

Frame = tuple["Rule", Any]
"""A rule and a place in it. From every frame that is ever made, the rule can be finished."""

Frames = tuple[Frame, ...]
"""To be matched in turn."""

Onward = Sequence[tuple[Frames, bytes]]
"""The ways on from a frame: what comes next, and the text or the frontier that is left for it."""

NEVER = sys.maxsize
"""The weight of what nothing matches."""

FRAME_BYTES = 130

_serials = count()


class Scope(NamedTuple):
    trie: Trie
    limits: Limits
    memo: Memo


class Part:
    """Something to match from its start. Its weight is the start's distance, or NEVER."""

    start: Frame
    weight: int = NEVER
    work = 0
    """Of one `weigh`, beyond a look at each part."""

    def parts(self) -> Iterable["Part"]:
        """Those that `weigh` reads."""
        return ()

    def weigh(self) -> int:
        """Take in the parts' weights so far. The last call sees their final ones."""
        return self.weight


class Fixed(Part):
    def __init__(self, start: Frame) -> None:
        self.start = start
        self.weight = start[0].distance(start[1])


class Rule(Digestible):
    """A rule either reads bytes, or gives the `options` for what stands in its place."""

    remembers_feeds = True

    def __init__(self, scope: Scope, name: object) -> None:
        """`name` is the same in every process, and within a grammar no other rule has it."""
        self.scope = scope
        self.memo = scope.memo
        self.name = name
        self.serial = next(_serials)
        """Stands for the rule in keys, which the garbage collector can then leave alone."""

    def describe(self) -> object:
        return self.name

    def options(self, place: Any) -> Sequence[Frames]:
        raise NotImplementedError

    def feed(self, place: Any, text: bytes) -> Onward:
        return [(frames, text) for frames in self.options(place)]

    def ignores(self, place: Any, text: bytes) -> bool:
        """A quick test for text that only leads back to `place`. It may miss some."""
        return False

    def scan(self, place: Any, frontier: Nodes) -> tuple[Sequence[Piece], Onward]:
        """The tokens that end within this rule's own bytes, and where the longer ones go on."""
        return (), [(frames, frontier) for frames in self.options(place)]

    def simplify(self, place: Any) -> Any:
        """A commoner place that no one token can tell from this one, or else `place` itself."""
        return place

    def distance(self, place: Any) -> int:
        """Bytes enough to finish. Unless it is 0, some byte leads to a smaller distance."""
        return min(map(distance_of, self.options(place)))

    def onward(self, place: Any, frontier: Nodes) -> Onward:
        """As from `scan`, which may cut corners that change distances but no mask."""
        return self.scan(place, frontier)[1]

    def farthest(self, place: Any, frontier: Nodes) -> int:
        """At least the distance after any token of `scan`."""
        return 0

    def within(self, place: Any, frontier: Nodes, allowance: int) -> Sequence[Piece]:
        """The tokens of `scan` after which the distance is at most `allowance`."""
        return ()

    def lead(self, place: Any) -> Onward:
        """Each way on, with the bytes that it has to begin with. No ways: there is no telling."""
        return [(frames, b"") for frames in self.options(place)]


def distance_of(frames: Frames) -> int:
    return sum([rule.distance(place) for rule, place in frames])


class Series(Rule, Part):
    """Each part in turn."""

    def __init__(self, scope: Scope, name: object, parts: Sequence[Part]) -> None:
        super().__init__(scope, name)
        self.start = self, None
        self._parts = parts

    def parts(self) -> Iterable[Part]:
        return self._parts

    def weigh(self) -> int:
        return min(sum(part.weight for part in self._parts), NEVER)

    def options(self, place: None) -> Sequence[Frames]:
        return [tuple([part.start for part in self._parts])]

    def distance(self, place: None) -> int:
        return self.weight


class Alternatives(Rule, Part):
    """Any one of the parts. They may be given later, as they can lead back here."""

    def __init__(self, scope: Scope, name: object, parts: Sequence[Part] = ()) -> None:
        super().__init__(scope, name)
        self.start = self, None
        self.choices = parts

    def parts(self) -> Iterable[Part]:
        return self.choices

    def weigh(self) -> int:
        if len(self.choices) == 1 and self.choices[0].weight < NEVER:
            self.start = self.choices[0].start
        return min((part.weight for part in self.choices), default=NEVER)

    def options(self, place: None) -> Sequence[Frames]:
        return [(part.start,) for part in self.choices if part.weight < NEVER]

    def distance(self, place: None) -> int:
        return self.weight


class Loop(Rule, Part):
    """A part that is never empty, any number of times."""

    def __init__(self, scope: Scope, name: object, part: Part) -> None:
        super().__init__(scope, name)
        self.start, self.weight = (self, None), 0
        self._part = part

    def options(self, place: None) -> Sequence[Frames]:
        return [(), (self._part.start, self.start)]

    def distance(self, place: None) -> int:
        return 0
