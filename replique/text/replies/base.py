"""What every reply format is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from replique.core.constraints import Choice, Constraint, JsonSchema, Regex
from replique.errors import RequestError
from replique.text.replies.markers import Markers
from replique.text.replies.parser import Parse
from replique.text.replies.tools import Tool, ToolChoice
from replique.text.tokenizer import Tokenizer

Answer = JsonSchema | Regex | Choice
"""A caller's constraint on the text of a reply."""


@dataclass(frozen=True, slots=True)
class PromptState:
    """What a reply continues."""

    prompt: str
    """As the chat template rendered it."""


@dataclass(frozen=True, slots=True)
class ReplyGrammar:
    """How one request's output is constrained and parsed."""

    constraint: Constraint | None = None
    parse: Parse | None = None
    """None if the whole output is text."""
    allows_free_text: bool = False
    """Whether the text is the model's own, so that it may end anywhere and stop strings apply."""
    prefill: str = ""
    """Escaped text that ends the prompt, such as the start of a forced call. It costs no steps."""

    @classmethod
    def plain(cls, answer: Answer | None) -> "ReplyGrammar":
        """For an output that is nothing but text."""
        return cls(answer, allows_free_text=answer is None)


class ReplyFormat(ABC):
    """One model family's way of writing a reply, for one vocabulary."""

    name: ClassVar[str]
    """Part of the fingerprint."""
    call_markers: ClassVar[tuple[str, ...]]
    """What may open the calls. Prompts use the first."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._markers = Markers(tokenizer.control_tokens)
        self._escape = tokenizer.escape

    def grammar(
        self, tools: ToolChoice, answer: Answer | None, prompt_state: PromptState
    ) -> ReplyGrammar:
        if not tools.allowed:
            return ReplyGrammar.plain(answer)
        if tools.required:
            return self._calls(tools.allowed, tools.parallel)
        if answer is None:
            return self._calls_or_text(tools.allowed, tools.parallel)
        if not isinstance(answer, JsonSchema | Choice) or self._starts_like_a_call(answer):
            raise RequestError(
                answer.field, 'a match could be taken for a tool call; set tool_choice to "none"'
            )
        return self._calls_or_answer(tools.allowed, tools.parallel, answer)

    @abstractmethod
    def write_calls(self, calls: Iterable[Mapping[str, Any]]) -> str:
        """Calls, each with a "name" and "arguments", as the model would have written them."""

    @abstractmethod
    def _calls(self, tools: Sequence[Tool], parallel: bool) -> ReplyGrammar:
        """At least one call, and nothing else."""

    @abstractmethod
    def _calls_or_text(self, tools: Sequence[Tool], parallel: bool) -> ReplyGrammar:
        """Free text, until the model opens a call."""

    @abstractmethod
    def _calls_or_answer(
        self, tools: Sequence[Tool], parallel: bool, answer: JsonSchema | Choice
    ) -> ReplyGrammar:
        """Either calls or a valid answer, told apart by how the output begins."""

    def _starts_like_a_call(self, answer: JsonSchema | Choice) -> bool:
        options = answer.options if isinstance(answer, Choice) else ()
        return any(option.startswith(self.call_markers) for option in options)
