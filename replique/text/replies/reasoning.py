"""Reasoning that stands between two markers at the start of a reply, such as `<think>`."""

from dataclasses import replace
from typing import NamedTuple

from replique.core.constraints import Concat, Constraint, Regex, Thinking
from replique.text.replies.grammar import PromptState, ReplyGrammar
from replique.text.replies.markers import Markers, literal
from replique.text.replies.parser import Reading, Scanner, Write, parse_text

_WHITESPACE = Regex(r"[\n ]{0,2}", "grammar")
# U+FFFD is what is left of a character that the budget has cut short.
_TRIMMED = "\n\ufffd"


class ReasoningMarkers(NamedTuple):
    start: str
    end: str
    separator: str = ""
    """What the model usually writes between the end marker and the answer."""


class Reasoning:
    """Puts the reasoning before the grammar and the parser of the rest of a reply."""

    leads: tuple[str, ...] = ("", "\n", "\n\n", " ")
    """What may come before the start marker."""

    def __init__(self, markers: Markers, texts: ReasoningMarkers) -> None:
        self.texts = texts
        self._markers = markers
        self._starts = [lead + markers.scanned(texts.start) for lead in self.leads]
        self._end = markers.scanned(texts.end)
        self._start_ids = markers.token_ids(texts.start)
        self._end_ids = markers.token_ids(texts.end)

    def may_follow(self, state: PromptState, is_free: bool) -> bool:
        """Whether the reply may begin with reasoning. It `is_free` if nothing forces its form."""
        if not self._is_open(state) and self._is_over(state):
            return False
        if is_free:  # A template that has no switch leaves the model free to think anyway.
            return state.wants_reasoning or not self._is_open(state)
        # Reasoning inside the text would make a constrained answer invalid.
        return state.wants_reasoning and state.reasoning != "inline"

    def skipped(self, rest: ReplyGrammar, state: PromptState) -> ReplyGrammar:
        """`rest` at once, with reasoning that the prompt has opened closed first."""
        closing = ""
        if self._is_open(state):
            closing = "\n" * state.prompt.endswith("\n") + self.texts.end + self.texts.separator
        return replace(rest, prefill=closing + rest.prefill, reasoning=state.reasoning)

    def before(self, rest: ReplyGrammar, state: PromptState) -> ReplyGrammar:
        """Reasoning, and then `rest`."""
        is_open, constraint = self._is_open(state), rest.constraint
        if constraint is not None or state.closes_reasoning:
            constraint = Thinking(
                self._start_ids,
                self._end_ids,
                leads=() if is_open else self.leads,
                separator=self._separator(rest),
                then=constraint,
                may_end=rest.allows_free_text,
            )
        elif state.reasoning == "inline":
            return rest

        def parse(scanner: Scanner) -> Reading[None]:
            start = "" if is_open else (yield from scanner.accept(*self._starts))
            if is_open or start:
                if state.reasoning == "inline":
                    yield from self._parse_inline(scanner, start, rest)
                else:
                    yield from self._parse_separate(scanner, rest)
            yield from (rest.parse or parse_text)(scanner)

        return replace(rest, constraint=constraint, parse=parse, reasoning=state.reasoning)

    def copy(self, scanner: Scanner) -> Reading[None]:
        """Read from after the start marker to after the end marker."""
        return scanner.copy_reasoning(self._end, _Trimmer(scanner.write_reasoning).write)

    def _is_open(self, state: PromptState) -> bool:
        if state.begun:
            return state.begun.rfind(self.texts.start) > state.begun.rfind(self.texts.end)
        return state.prompt.rstrip().endswith(self.texts.start.rstrip())

    def _is_over(self, state: PromptState) -> bool:
        return bool(state.begun) or state.prompt.rstrip().endswith(self.texts.end)

    def _separator(self, rest: ReplyGrammar) -> Constraint:
        if rest.keeps_leading_space:
            return literal(self.texts.separator)
        return Concat(()) if rest.allows_free_text else _WHITESPACE

    def _parse_inline(self, scanner: Scanner, start: str, rest: ReplyGrammar) -> Reading[None]:
        scanner.write_text(start)
        scanner.write_text((yield from scanner.copy_until([self._end], scanner.write_text)))
        if rest.keeps_leading_space:
            scanner.write_text((yield from scanner.accept(self.texts.separator)))

    def _parse_separate(self, scanner: Scanner, rest: ReplyGrammar) -> Reading[None]:
        yield from self.copy(scanner)
        yield from scanner.accept(self.texts.separator)
        if not rest.keeps_leading_space:
            yield from scanner.skip_any("\n" if rest.allows_free_text else "\n ")


class _Trimmer:
    """Drops the newlines at both ends, which templates put back."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._held: str | None = None

    def write(self, text: str) -> None:
        text = text.lstrip("\n") if self._held is None else self._held + text
        if text:
            kept = text.rstrip(_TRIMMED)
            self._held = text[len(kept) :]
            self._write(kept)
