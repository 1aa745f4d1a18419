"""A context-free grammar as one rule of the pushdown automaton, with the parse as its position."""

from collections.abc import Sequence

from replique.grammar_service.compiler.ebnf.job import Tables
from replique.grammar_service.compiler.ebnf.parse import Parse, Thread
from replique.grammar_service.compiler.ebnf.search import Search, Walk
from replique.grammar_service.compiler.ebnf.stacks import Stack
from replique.grammar_service.compiler.frames.rule import Continuations, Frames, Rule, Scope, Symbol
from replique.grammar_service.compiler.tokens.sets import TokenSet
from replique.grammar_service.compiler.tokens.trie import Nodes
from replique.grammar_service.compiler.work import checkpoint

Position = frozenset[Thread]


class ContextFree(Rule, Symbol):
    def __init__(self, scope: Scope, name: object, tables: Tables, start: Stack) -> None:
        super().__init__(scope, name)
        self._tables = tables
        self.start = self, frozenset([(tables.lexer.beginning, b"", start)])
        self.min_length = start.distance

    def feed(self, position: Position, text: bytes) -> Continuations:
        threads, ends = Parse(self._tables).advance(position, text)
        continuations: list[tuple[Frames, bytes]] = [((), text[end:]) for end in ends]
        if threads:
            continuations.append((((self, frozenset(threads)),), b""))
        return continuations

    def scan(self, position: Position, frontier: Nodes) -> tuple[Sequence[TokenSet], Continuations]:
        token_sets, past = Search(self._tables).tokens(position, frontier)
        return list(dict.fromkeys(token_sets)), [((), past)] if past else []

    def walk_at(self, position: Position, frontier: Nodes, is_steered: bool) -> dict[object, int]:
        search = Search(self._tables)
        (search.scored if is_steered else search.tokens)(position, frontier)
        return {(self.serial, position, frontier): search.meter.spent}

    def distance(self, position: Position) -> int:
        if (known := self.memo.get(key := (self.serial, position, "distance"))) is None:
            parse = Parse(self._tables)
            known = min(
                terminal.distance(inner) + parse.distance_after(terminal, stack)
                for terminal, inner, stack in position
            )
            self.memo.put(key, known)
        return known

    def max_distance(self, position: Position, frontier: Nodes) -> int:
        groups = Search(self._tables).scored(position, frontier)
        distances = [most + later + lower for group, lower in groups for _, most, later in group]
        return max(distances, default=0)

    def tokens_within(self, position: Position, frontier: Nodes, budget: int) -> Sequence[TokenSet]:
        allowances: dict[tuple[Walk, int], int] = {}
        for group, lower in Search(self._tables).scored(position, frontier):
            for walk, most, later in group:
                allowances[walk, most] = max(
                    allowances.get((walk, most), -1), budget - later - lower
                )
        token_sets = []
        for (walk, most), allowance in allowances.items():
            if allowance >= most:
                token_sets.append(walk.tokens)
            elif allowance >= 0:
                checkpoint()
                token_sets.append(
                    walk.terminal.tokens_within(walk.position, walk.frontier, allowance)
                )
        return token_sets

    def forced_prefixes(self, position: Position) -> Continuations:
        leads: list[bytes | None] = []
        for terminal, inner, stack in position:
            if (lead := terminal.forced(inner)) != b"":
                leads.append(lead)
                continue
            terminals, first_bytes = Parse(self._tables).starts(stack.expected, terminal.guard)
            if first_bytes.bit_count() > 1:
                return []
            leads += [each.forced(each.start) for each in terminals]
            leads += [] if stack.distance else [b""]
        return [] if None in leads else [((), lead) for lead in leads if lead is not None]
