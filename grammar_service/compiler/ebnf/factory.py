"""Builds a grammar's terminals from their expressions."""

from replique.grammar_service.compiler.automata import characters
from replique.grammar_service.compiler.automata.characters import Characters
from replique.grammar_service.compiler.automata.terms import ASSERTS, Term, Terms
from replique.grammar_service.compiler.digests import digest_of
from replique.grammar_service.compiler.ebnf.expressions import (
    EndingIn,
    Expr,
    OneOf,
    Text,
    as_word,
    unwrapped,
)
from replique.grammar_service.compiler.ebnf.patterns import TermBuilder
from replique.grammar_service.compiler.ebnf.runs import split_by_run
from replique.grammar_service.compiler.ebnf.terminals import Regular, Terminal, Words
from replique.grammar_service.compiler.frames.factory import RuleFactory
from replique.grammar_service.compiler.frames.lexicon import LexemeSpec
from replique.grammar_service.compiler.tokens.encoding import encode
from replique.grammar_service.compiler.work import Meter


class TerminalFactory:
    def __init__(self, factory: RuleFactory, encoding: int) -> None:
        self.meter, self.trie = factory.meter, factory.lexicon.trie
        self._factory = factory
        self._lexicon = factory.lexicon
        self._encoding = encoding
        self._parsed: dict[Expr, tuple[TermBuilder, Term]] = {}
        self._known_words: dict[Expr, list[Text]] = {}
        self._known_runs: dict[Expr, list[Characters]] = {}

    def has_assertions(self, expr: Expr) -> bool:
        return not self.words(expr) and bool(self._parse(expr)[1].traits & ASSERTS)

    def split(self, expr: Expr) -> list[Expr]:
        """Terminals that together match what it does, each of which ends in one kind of run."""
        runs = self._runs(expr)
        return [EndingIn(expr, run) for run in runs] if len(runs) > 1 else [expr]

    def final_run(self, expr: Expr) -> Characters:
        """The run of a terminal that `split` gave."""
        return expr.run if isinstance(expr, EndingIn) else self._runs(expr)[0]

    def words(self, expr: Expr) -> list[Text]:
        """Its words, if it is no more than a list that `Words` can match. Otherwise none."""
        if expr not in self._known_words:
            self._known_words[expr] = self._find_words(unwrapped(expr))
        return self._known_words[expr]

    def spec(
        self, expr: Expr, encoding: int, banned: Characters | None = None, is_last: bool = False
    ) -> LexemeSpec:
        """With `banned`, the lexeme is not empty, and does not begin with one of those."""

        def term(terms: Terms, meter: Meter) -> Term:
            whole = TermBuilder(terms, meter, self._lexicon.limits.depth).terminal(expr)
            if banned is None:
                return whole
            meter.spend(len(banned) // 4)
            first = terms.concat(terms.char_set(characters.complement(banned)), terms.any_text)
            return terms.concat(terms.lookahead([(first, True)]), whole)

        name = "terminal", digest_of(expr), encoding, banned, is_last
        return self._lexicon.pattern(name, encoding, term, is_last)

    def versions(self, expr: Expr, bans: list[Characters]) -> tuple[list[Terminal | None], bool]:
        """The terminal under each ban, the first of which is empty, and whether it is nullable."""
        if words := self.words(expr):
            return self._word_versions(expr, words, bans), False
        start = self._factory.lexeme(self.spec(expr, self._encoding)).begin()
        is_nullable = start is not None and start[0].accepting
        plain = self._regular(expr, () if is_nullable else None)
        versions: list[Terminal | None] = []
        for banned in bans:
            first = plain.first_characters if plain else ()
            self.meter.spend(1 + (len(first) + len(banned)) // 4)
            shared = characters.intersection(first, banned)
            versions.append(
                plain if not shared else None if shared == first else self._regular(expr, shared)
            )
        return versions, is_nullable

    def _find_words(self, expr: Expr) -> list[Text]:
        options = expr.children if isinstance(expr, OneOf) else [expr]
        words = [word for option in options if (word := as_word(option))]
        self.meter.spend(len(options) // 4 + sum(len(word.text) for word in words) // 64)
        if len(words) < len(options) or len({word.ignores_case for word in words}) > 1:
            return []
        is_plain = all(
            word.text.isascii() and encode(word.text, self._encoding) == word.text.encode()
            for word in words
            if word.ignores_case
        )
        return words if is_plain else []

    def _word_versions(
        self, expr: Expr, words: list[Text], bans: list[Characters]
    ) -> list[Terminal | None]:
        ignores_case = words[0].ignores_case
        texts = [word.text for word in words if self._can_write(word.text, ignores_case)]
        firsts = {text[0] for text in texts}
        firsts |= {first.swapcase() for first in firsts if ignores_case}
        known: dict[frozenset[str], Terminal | None] = {frozenset(firsts): None}
        versions = []
        for banned in bans:
            self.meter.spend(1 + len(firsts) // 8)
            shared = frozenset(each for each in firsts if characters.contains(banned, ord(each)))
            if shared in known:
                pass
            elif ignores_case and any(each.swapcase() not in shared for each in shared):
                known[shared] = self._regular(expr, characters.of("".join(shared)))
            else:
                kept = [encode(text, self._encoding) for text in texts if text[0] not in shared]
                self.meter.spend(4 + len(kept) // 2 + sum(map(len, kept)) // 64)
                known[shared] = Words(self.trie, kept, ignores_case)
            versions.append(known[shared])
        return versions

    def _can_write(self, text: str, ignores_case: bool) -> bool:
        try:
            written = encode(text + text.swapcase() if ignores_case else text, self._encoding)
        except UnicodeEncodeError:
            return False
        return self._lexicon.can_encode(written)

    def _regular(self, expr: Expr, banned: Characters | None) -> Regular | None:
        lexeme = self._factory.lexeme(self.spec(expr, self._encoding, banned))
        return lexeme.begin() and Regular(lexeme, self.meter)

    def _runs(self, expr: Expr) -> list[Characters]:
        if expr not in self._known_runs:
            self._known_runs[expr] = [()]
            if not self.words(expr):
                builder, term = self._parse(expr)
                if not builder.is_lazy:
                    self._known_runs[expr] = list(split_by_run(builder.terms, term, self.meter))
        return self._known_runs[expr]

    def _parse(self, expr: Expr) -> tuple[TermBuilder, Term]:
        if expr not in self._parsed:
            self.meter.spend(20)
            terms = self._lexicon.terms(self._encoding)
            builder = TermBuilder(terms, self.meter, self._lexicon.limits.depth)
            self._parsed[expr] = builder, builder.terminal(expr)
        return self._parsed[expr]
