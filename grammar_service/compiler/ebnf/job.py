"""One metered piece of work on a grammar, whose parts are cached.

A part is cached with the steps that it took, and a job is charged those whether it finds the part
cached or not. So a warm pod refuses what a cold one does.
"""

from collections.abc import Callable, Hashable, Sized
from typing import Any, NamedTuple, Self, TypeVar

from replique.grammar_service.compiler.ebnf.corners import LeftCorners
from replique.grammar_service.compiler.ebnf.lexer import Lexer
from replique.grammar_service.compiler.ebnf.stacks import Stacks
from replique.grammar_service.compiler.frames.rule import Scope
from replique.grammar_service.compiler.work import Meter

Result = TypeVar("Result")

Computed = tuple[Result, list[Sized]]
"""A part's result, and the large objects that caching it keeps alive."""

_STEP_BYTES = 200
_COSTLY_STEPS = 24


class Tables(NamedTuple):
    """A compiled grammar."""

    scope: Scope
    """Its memo holds what is true in any context, which the results for one stack would evict."""
    lexer: Lexer
    corners: LeftCorners
    stacks: Stacks
    followed_by: int
    """The bytes that can follow the grammar's text, as bits."""


class Job:
    __slots__ = ("_costly", "_costly_steps", "_paid", "_results", "meter", "tables")

    def __init__(self, tables: Tables, parent: Self | None = None) -> None:
        self.tables = tables
        self.meter: Meter = (
            parent.meter if parent else Meter("mask_work", tables.scope.limits.mask_work)
        )
        self._results: dict[Hashable, Any] = {}
        self._costly: dict[Hashable, int] = {}
        """The costly shared parts that it uses. Each is paid for once, whichever parts use it."""
        self._paid: set[Hashable] = parent._paid if parent else set()
        self._costly_steps = 0

    def once(self, compute: Callable[..., Computed[Result]], *arguments: Any) -> Result:
        key = compute, *arguments
        if (known := self._results.get(key)) is None:
            if (known := self.tables.scope.memo.get(key)) is not None:
                self.meter.spend(known[1])
            else:
                part, before = type(self)(self.tables, self), self.meter.spent
                self.meter.spend(2)
                result, held = compute(part, *arguments)
                known = result, self.meter.spent - before - part._costly_steps, part._costly
                self._costly_steps += part._costly_steps
                size = _STEP_BYTES * (len(part._costly) if held else known[1])
                self.tables.scope.memo.put(key, known, size, held)
            self._results[key] = known
            if known[2]:
                self._pay(known[2])
        return known[0]

    def once_shared(self, compute: Callable[..., Computed[Result]], *arguments: Any) -> Result:
        """The same for a part that has no parts itself, such as a walk, and that many share."""
        key = compute, *arguments
        if (known := self._results.get(key)) is None:
            if (known := self.tables.scope.memo.get(key)) is None:
                part = type(self)(self.tables)
                result, held = compute(part, *arguments)
                known = result, part.meter.spent
                self.tables.scope.memo.put(key, known, 0 if held else known[1] * _STEP_BYTES, held)
            self._results[key] = known
            if known[1] < _COSTLY_STEPS:
                self.meter.spend(2 + known[1])
            else:
                self._pay({key: known[1]})
        return known[0]

    def _pay(self, parts: dict[Hashable, int]) -> None:
        self._costly.update(parts)
        steps = sum([parts[key] for key in set(parts) - self._paid])
        self._paid.update(parts)
        self._costly_steps += steps
        self.meter.spend(steps + len(parts) // 16)
