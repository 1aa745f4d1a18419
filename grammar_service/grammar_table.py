"""The grammars of one worker's open sessions, interned and reference-counted.

The choices of one request have the same spec. It is held, parsed, and compiled or refused once.
"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from replique.core.constraints import GrammarSpec
from replique.errors import GrammarError
from replique.grammar_service.admission import MemoryBudget
from replique.grammar_service.scheduler import Interrupted
from replique.grammar_service.stats import Stats

if TYPE_CHECKING:
    from replique.grammar_service.compiler import GrammarCompiler, Matcher

Source = GrammarSpec | bytes
"""A spec, or its serialised form."""

_QUICK_SPEC_BYTES = 16 << 10


@dataclass(slots=True)
class SharedGrammar:
    source: Source
    reserved: int
    sessions: int = 0
    spec: GrammarSpec | None = None
    start: "Matcher | None" = None
    refusal: GrammarError | None = None
    is_admitted: bool = False
    """Whether `reserved` includes the compiled grammar."""

    def parses_slowly(self) -> bool:
        return isinstance(self.source, bytes) and len(self.source) > _QUICK_SPEC_BYTES

    def constraint_hash(self) -> int:
        """Equal for specs that differ only in their limits, and so share one compilation."""
        if not isinstance(self.source, bytes):
            return hash(self.source.constraint)
        # The constraint is the first field: a tag, its length as a varint, and its bytes.
        length = 0
        for index, byte in enumerate(self.source[1:6]):
            length |= (byte & 127) << 7 * index
            if byte < 128:
                return hash(self.source[: 2 + index + length])
        return hash(self.source)


class GrammarTable:
    """`fetch` and `start` are safe from any thread. The rest belong to the sessions' thread."""

    def __init__(
        self,
        compiler: "GrammarCompiler",
        stats: Stats,
        budget: MemoryBudget,
        parse: Callable[[bytes], GrammarSpec] | None = None,
        prefetch: Callable[[GrammarSpec], None] | None = None,
    ) -> None:
        """`parse` reads a serialised spec. `prefetch` may wait for Redis."""
        self.compiler = compiler
        self.budget = budget
        self._stats = stats
        self._parse = parse
        self._prefetch = prefetch
        self._grammars: dict[Source, SharedGrammar] = {}

    def acquire(self, source: Source) -> SharedGrammar:
        """Raises `UnavailableError` if the budget has no room for a new spec."""
        if (grammar := self._grammars.get(source)) is None:
            size = 2 * len(source) if isinstance(source, bytes) else 0  # Serialised and parsed.
            self.budget.reserve(size)
            grammar = self._grammars[source] = SharedGrammar(source, size)
        grammar.sessions += 1
        return grammar

    def admit(self, grammar: SharedGrammar) -> None:
        """Raises `UnavailableError` if the budget has no room for the compiled grammar."""
        if not grammar.is_admitted and grammar.start:
            self.budget.reserve(size := grammar.start.grammar.size)
            grammar.reserved, grammar.is_admitted = grammar.reserved + size, True

    def release(self, grammar: SharedGrammar) -> None:
        grammar.sessions -= 1
        if not grammar.sessions:
            self.budget.used -= self._grammars.pop(grammar.source).reserved

    def fetch(self, grammar: SharedGrammar) -> None:
        """Look for other pods' masks, before the grammar is compiled."""
        if self._prefetch and not (grammar.start or grammar.refusal):
            with contextlib.suppress(GrammarError):  # `start` raises it again.
                self._prefetch(self._spec(grammar))

    def start(self, grammar: SharedGrammar, may_compile: bool) -> "Matcher":
        """The matcher at the start of the output. Copy it before use."""
        if grammar.refusal:
            raise grammar.refusal.at(grammar.refusal.field)
        if grammar.start is None:
            if grammar.parses_slowly() and not may_compile:
                raise Interrupted
            try:
                spec = self._spec(grammar)
                grammar.start = self.compiler.cached(spec) or self._compile(spec, may_compile)
            except GrammarError as error:
                grammar.refusal = error.at(error.field)
                raise
        self.compiler.cache.get(grammar.start.grammar.memo)  # Marks it as recently used.
        return grammar.start

    def _compile(self, spec: GrammarSpec, may_compile: bool) -> "Matcher":
        if not may_compile:
            raise Interrupted
        began = time.perf_counter()
        try:
            return self.compiler.compile(spec)
        finally:
            self._stats.compiles.add(time.perf_counter() - began)

    def _spec(self, grammar: SharedGrammar) -> GrammarSpec:
        if not isinstance(grammar.source, bytes):
            return grammar.source
        assert self._parse is not None
        grammar.spec = grammar.spec or self._parse(grammar.source)
        return grammar.spec
