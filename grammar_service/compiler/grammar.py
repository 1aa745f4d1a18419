"""One request's constraint, compiled."""

from collections.abc import Iterator

from replique.core.constraints import (
    Choice,
    Concat,
    Constraint,
    ControlToken,
    Either,
    FreeText,
    JsonSchema,
    Regex,
    Repeat,
)
from replique.errors import GrammarError
from replique.grammar_service.compiler.frames.lexicon import Lexicon, Recipe
from replique.grammar_service.compiler.frames.rule import Alternatives, Fixed, Loop, Part, Series
from replique.grammar_service.compiler.frames.stacks import push
from replique.grammar_service.compiler.frames.words import Control
from replique.grammar_service.compiler.frames.workshop import Workshop
from replique.grammar_service.compiler.schema.builder import Builder
from replique.grammar_service.compiler.work import PastLimit, Refusal

_LAST_TEXT_BYTE = 0xF4


class Grammar:
    def __init__(self, constraint: Constraint, lexicon: Lexicon) -> None:
        limits, workshop = lexicon.limits, Workshop(lexicon)
        sources = list(_sources(constraint))
        self.field = max(sources, default=(0, "grammar"))[1]
        """Where the largest part was written, for errors that no one part is to blame for."""
        length = sum(size for size, _ in sources)
        try:
            if length > limits.source_bytes:
                raise PastLimit("is too long", "source_bytes", limits.source_bytes)
            root = _Assembler(workshop).part(constraint, is_last=True)
        except Refusal as error:
            raise GrammarError(self.field, str(error)) from None
        except RecursionError:
            raise GrammarError(self.field, "nests too deeply; simplify it") from None
        self.stacks = push((root.start, lexicon.ending), ())
        self.shortest = root.weight
        """Bytes enough for some whole output."""
        self.mask_work, self.is_wide = limits.mask_work, workshop.is_wide
        self.memo = workshop.scope.memo
        self.key = ""
        """Its name between processes, once that has been needed."""
        self.size = workshop.size + length


def _sources(constraint: Constraint) -> Iterator[tuple[int, str]]:
    """The size and the field of each distinct part that a user wrote."""
    pending, seen = [constraint], set()
    while pending:
        match part := pending.pop():
            case JsonSchema(text, field) | Regex(text, field) if part not in seen:
                seen.add(part)
                yield len(text.encode(errors="replace")), field
            case Choice(options, field):
                yield len("\n".join(options).encode(errors="replace")), field
            case Concat(parts) | Either(parts):
                pending += parts
            case Repeat(inner) | FreeText(_, inner):
                pending.append(inner)


class _Assembler:
    def __init__(self, workshop: Workshop) -> None:
        self._workshop = workshop
        self._lexicon = workshop.lexicon
        self._known: dict[Constraint, Part] = {}

    def part(self, constraint: Constraint, is_last: bool = False) -> Part:
        """If it `is_last`, nothing follows it but tokens that spell no text."""
        if not isinstance(constraint, JsonSchema | Regex | Choice):
            part = self._composed(constraint, is_last)
            self._workshop.settle()
            return part
        try:
            if isinstance(constraint, Regex):
                return self._text(self._lexicon.regex(constraint.pattern, is_last))
            if constraint not in self._known:
                self._known[constraint] = self._written(constraint)
        except Refusal as error:
            raise GrammarError(constraint.field, str(error)) from None
        return self._known[constraint]

    def _written(self, constraint: JsonSchema | Choice) -> Part:
        if isinstance(constraint, JsonSchema):
            return Builder(constraint, self._workshop).build()
        if not constraint.options:
            raise Refusal("must hold at least one string")
        self._workshop.meter.spend(len(constraint.options) // 2)
        try:
            words = [option.encode() for option in constraint.options]
        except UnicodeEncodeError:
            raise Refusal("holds half of a surrogate pair") from None
        if not all(map(self._lexicon.can_spell, words)):
            raise Refusal("holds a character that this vocabulary cannot spell")
        return self._workshop.literals(words)

    def _composed(
        self, constraint: ControlToken | Concat | Either | Repeat | FreeText, is_last: bool
    ) -> Part:
        make, lexicon = self._workshop.make, self._lexicon
        match constraint:
            case ControlToken():
                if (word := self._spelling(constraint))[0] > _LAST_TEXT_BYTE:
                    return make(Control, [word])
                return self._workshop.literals([word])
            case Concat(parts):
                last = len(parts) - 1 if is_last else None
                return make(Series, [self.part(each, at == last) for at, each in enumerate(parts)])
            case Either(options):
                if not options:
                    raise Refusal("a choice between constraints has no options")
                return make(Alternatives, [self.part(option, is_last) for option in options])
            case Repeat(inner):
                if not (part := self.part(inner)).weight:
                    raise Refusal("a repeated part must not match the empty text")
                return make(Loop, part)
            case FreeText(str(trigger), then):
                if not trigger:
                    raise Refusal("the trigger of free text must not be empty")
                opening = self._text(lexicon.free_text(trigger, reached=True, is_last=False))
                only_text = self._text(lexicon.free_text(trigger, reached=False, is_last=is_last))
                return make(Alternatives, [only_text, make(Series, [opening, self.part(then)])])
            case FreeText(ControlToken() as control, then):
                rest = Either((Concat(()), Concat((control, then))))
                is_last &= self._spelling(control)[0] > _LAST_TEXT_BYTE
                return make(Series, [self._text(lexicon.regex("(?s).*", is_last)), self.part(rest)])
        raise TypeError(f"{constraint!r} is not a constraint")

    def _spelling(self, control: ControlToken) -> bytes:
        if not 0 <= control.token_id < len(self._lexicon.trie.spellings):
            raise Refusal(f"token id {control.token_id} is outside the vocabulary")
        return self._lexicon.trie.spellings[control.token_id]

    def _text(self, recipe: Recipe) -> Part:
        text = self._workshop.using(recipe)
        if (place := text.begin()) is None:
            raise Refusal("matches no text that this vocabulary can spell")
        return Fixed((text, place))
