"""One request's constraint, compiled."""

from collections.abc import Iterator
from typing import NamedTuple

from replique.core.constraints import (
    Choice,
    Concat,
    Constraint,
    ControlToken,
    Ebnf,
    Either,
    FreeText,
    JsonSchema,
    Regex,
    Repeat,
    Thinking,
)
from replique.errors import GrammarError
from replique.grammar_service.compiler.ebnf.builder import build_grammar
from replique.grammar_service.compiler.frames.factory import RuleFactory
from replique.grammar_service.compiler.frames.lexicon import LexemeSpec, Lexicon
from replique.grammar_service.compiler.frames.literals import ControlLiteral
from replique.grammar_service.compiler.frames.mask_work import FEW_LEXEMES
from replique.grammar_service.compiler.frames.rule import (
    Alternation,
    Concatenation,
    Repetition,
    Symbol,
    Terminal,
)
from replique.grammar_service.compiler.frames.stacks import push
from replique.grammar_service.compiler.frames.thinking import (
    SHORTEST_MARKER,
    AnyTokens,
    StartMarker,
)
from replique.grammar_service.compiler.schema.attempts import SchemaCompiler
from replique.grammar_service.compiler.work import LimitExceeded, Refusal

_LAST_TEXT_BYTE = 0xF4


class CompiledThinking(NamedTuple):
    rule: AnyTokens
    end_ids: tuple[int, ...]
    min_length: int
    """Of an output with empty reasoning. Room is kept for that, since a model may always think."""


class Grammar:
    def __init__(self, constraint: Constraint, lexicon: Lexicon) -> None:
        limits, factory = lexicon.limits, RuleFactory(lexicon)
        sources = list(_sources(constraint))
        self.field = max(sources, default=(0, "grammar"))[1]
        """The request field of the largest part, for errors that no single part causes."""
        length = sum(size for size, _ in sources)
        try:
            if length > limits.source_bytes:
                raise LimitExceeded("is too long", "source_bytes", limits.source_bytes)
            compiler, self.thinking = _ConstraintCompiler(factory), None
            if isinstance(constraint, Thinking):
                symbols, self.thinking = compiler.thinking(constraint)
            else:
                symbols = [compiler.symbol(constraint, is_last=True)]
        except Refusal as error:
            raise GrammarError(self.field, str(error)) from None
        except RecursionError:
            raise GrammarError(self.field, "nests too deeply; simplify it") from None
        self._owners = factory.rules, lexicon  # Freeing these empties the rules and the trie.
        self.stacks = push((*(symbol.start for symbol in symbols), lexicon.ending), ())
        self.min_length = self.thinking.min_length if self.thinking else symbols[0].min_length
        """The length in bytes of a short valid output."""
        self.mask_work, self.has_many_lexemes = limits.mask_work, factory.has_many_lexemes
        self.memo = factory.scope.memo
        self.key = ""
        """Its key in Redis, computed on first use."""
        self.warnings = tuple(compiler.schemas.warnings)
        self.size = factory.size + length + sum(map(len, self.warnings))


def _sources(constraint: Constraint) -> Iterator[tuple[int, str]]:
    """The size and the field of each distinct part that a user wrote."""
    pending, seen = [constraint], set()
    while pending:
        match symbol := pending.pop():
            case JsonSchema(text, field) | Regex(text, field) | Ebnf(text, field) if (
                symbol not in seen
            ):
                seen.add(symbol)
                yield len(text.encode(errors="replace")), field
            case Choice(options, field):
                yield len("\n".join(options).encode(errors="replace")), field
            case Concat(symbols) | Either(symbols):
                pending += symbols
            case Repeat(inner) | FreeText(_, inner):
                pending.append(inner)
            case Thinking(separator=separator, then=then):
                pending += [separator, then or Concat(())]


class _ConstraintCompiler:
    def __init__(self, factory: RuleFactory) -> None:
        self._factory = factory
        self._lexicon = factory.lexicon
        self.schemas = SchemaCompiler(factory)
        self._known: dict[Constraint, Symbol] = {}
        self._grammars: dict[tuple[Ebnf, bool], Symbol] = {}

    def symbol(self, constraint: Constraint, is_last: bool = False) -> Symbol:
        """`is_last` says that only control tokens and end tokens can follow it."""
        self._factory.meter.spend(2)
        if isinstance(constraint, Thinking):
            raise Refusal("reasoning can only begin the output")
        if not isinstance(constraint, JsonSchema | Regex | Choice | Ebnf):
            symbol = self._composed(constraint, is_last)
            self._factory.compute_min_lengths()
            return symbol
        try:
            if isinstance(constraint, Regex):
                return self._lexeme(self._lexicon.regex(constraint.pattern, is_last))
            if isinstance(constraint, Ebnf):
                return self._grammar(constraint, is_last)
            if constraint not in self._known:
                self._known[constraint] = self._user_constraint(constraint)
        except Refusal as error:
            raise GrammarError(constraint.field, str(error)) from None
        return self._known[constraint]

    def thinking(self, thinking: Thinking) -> tuple[list[Symbol], CompiledThinking]:
        """The symbols to match in turn. Reasoning that is open must be the top frame at once."""
        make, ending = self._factory.make, self._lexicon.ending
        start, end = self._marker(thinking.start_ids), self._marker(thinking.end_ids)
        separator = self.symbol(thinking.separator)
        if thinking.then is None:
            then: Symbol = make(AnyTokens, b"", ending)
        else:
            then = self.symbol(thinking.then, is_last=True)
        rule = make(AnyTokens, end, ending if thinking.may_end else None)
        starts = [lead.encode(errors="replace") + start for lead in thinking.leads]
        if starts:
            marked = make(Concatenation, [make(StartMarker, starts), rule, separator])
            symbols = [make(Alternation, [marked, make(Concatenation, [])]), then]
        else:
            symbols = [rule, separator, then]
        self._factory.compute_min_lengths()
        markers = max(map(len, starts), default=0) + len(thinking.end_ids)
        length = markers + separator.min_length + then.min_length
        return symbols, CompiledThinking(rule, thinking.end_ids, length)

    def _marker(self, token_ids: tuple[int, ...]) -> bytes:
        marker = b"".join(self._control_bytes(ControlToken(token)) for token in token_ids)
        if len(marker) < SHORTEST_MARKER or set(token_ids) & set(self._lexicon.trie.eos_ids):
            raise Refusal(f"a marker of reasoning needs {SHORTEST_MARKER} bytes and no end token")
        return marker

    def _grammar(self, constraint: Ebnf, is_last: bool) -> Symbol:
        if (constraint, is_last) not in self._grammars:
            self._grammars[constraint, is_last] = build_grammar(constraint, self._factory, is_last)
            self._factory.has_many_lexemes |= len(self._grammars) > FEW_LEXEMES
        return self._grammars[constraint, is_last]

    def _user_constraint(self, constraint: JsonSchema | Choice) -> Symbol:
        if isinstance(constraint, JsonSchema):
            return self.schemas.compile(constraint)
        if not constraint.options:
            raise Refusal("must hold at least one string")
        self._factory.meter.spend(len(constraint.options) // 2)
        try:
            words = [option.encode() for option in constraint.options]
        except UnicodeEncodeError:
            raise Refusal("holds half of a surrogate pair") from None
        if not all(map(self._lexicon.can_encode, words)):
            raise Refusal("holds a character that this vocabulary cannot write")
        return self._factory.literals(words)

    def _composed(
        self, constraint: ControlToken | Concat | Either | Repeat | FreeText, is_last: bool
    ) -> Symbol:
        make, lexicon = self._factory.make, self._lexicon
        match constraint:
            case ControlToken():
                if (word := self._control_bytes(constraint))[0] > _LAST_TEXT_BYTE:
                    return make(ControlLiteral, [word])
                return self._factory.literals([word])
            case Concat(symbols):
                last = len(symbols) - 1 if is_last else None
                return make(
                    Concatenation,
                    [self.symbol(each, at == last) for at, each in enumerate(symbols)],
                )
            case Either(options):
                if not options:
                    raise Refusal("a choice between constraints has no options")
                return make(Alternation, [self.symbol(option, is_last) for option in options])
            case Repeat(inner):
                if not (symbol := self.symbol(inner)).min_length:
                    raise Refusal("a repeated part must not match the empty text")
                return make(Repetition, symbol)
            case FreeText(str(trigger), then):
                if not trigger:
                    raise Refusal("the trigger of free text must not be empty")
                opening = self._lexeme(lexicon.free_text(trigger, reached=True, is_last=False))
                only_text = self._lexeme(lexicon.free_text(trigger, reached=False, is_last=is_last))
                return make(
                    Alternation, [only_text, make(Concatenation, [opening, self.symbol(then)])]
                )
            case FreeText(ControlToken() as control, then):
                rest = Either((Concat(()), Concat((control, then))))
                is_last &= self._control_bytes(control)[0] > _LAST_TEXT_BYTE
                return make(
                    Concatenation,
                    [self._lexeme(lexicon.regex("(?s).*", is_last)), self.symbol(rest)],
                )
        raise TypeError(f"{constraint!r} is not a constraint")

    def _control_bytes(self, control: ControlToken) -> bytes:
        if not 0 <= control.token_id < len(self._lexicon.trie.token_bytes):
            raise Refusal(f"token id {control.token_id} is outside the vocabulary")
        return self._lexicon.trie.token_bytes[control.token_id]

    def _lexeme(self, spec: LexemeSpec) -> Symbol:
        text = self._factory.lexeme(spec)
        if (position := text.begin()) is None:
            raise Refusal("matches no text that this vocabulary can write")
        return Terminal((text, position))
