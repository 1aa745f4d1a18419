"""The base class of reply formats."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from replique.core.constraints import Choice, JsonSchema, Regex
from replique.errors import RequestError
from replique.text.replies.grammar import Answer, PromptState, ReplyGrammar, may_start_with_space
from replique.text.replies.markers import Markers
from replique.text.replies.reasoning import Reasoning, ReasoningMarkers
from replique.text.replies.tools import Tool, ToolChoice
from replique.text.tokenizer import Tokenizer


class ReplyFormat(ABC):
    """One model family's way of writing a reply, for one vocabulary."""

    name: ClassVar[str]
    """Part of the fingerprint."""
    call_markers: ClassVar[tuple[str, ...]]
    """What may open the calls. Prompts use the first."""

    def __init__(self, tokenizer: Tokenizer, reasoning: ReasoningMarkers | None = None) -> None:
        self._markers = Markers(tokenizer)
        self._escape = tokenizer.escape
        self.reasoning = reasoning and Reasoning(self._markers, reasoning)

    def grammar(
        self, tools: ToolChoice, answer: Answer | None, prompt_state: PromptState
    ) -> ReplyGrammar:
        reasoning = self.reasoning
        if reasoning is None:
            return self._after_reasoning(tools, answer, may_prefill=True)
        if reasoning.may_follow(prompt_state, is_free=answer is None and not tools.required):
            rest = self._after_reasoning(tools, answer, may_prefill=False)
            return reasoning.before(rest, prompt_state)
        rest = self._after_reasoning(tools, answer, may_prefill=True)
        return reasoning.skipped(rest, prompt_state)

    def _after_reasoning(
        self, tools: ToolChoice, answer: Answer | None, may_prefill: bool
    ) -> ReplyGrammar:
        if tools.is_off and answer is None:
            return self._text_without_calls()
        if not tools.allowed:
            return self._text(answer)
        if tools.required:
            calls = self._prefilled_calls if may_prefill else self._calls
            return calls(tools.allowed, tools.parallel)
        if answer is None:
            return self._calls_or_text(tools.allowed, tools.parallel)
        if not isinstance(answer, JsonSchema | Choice) or self._starts_like_a_call(answer):
            raise RequestError(
                answer.field, 'a match could be taken for a tool call; set tool_choice to "none"'
            )
        grammar = self._calls_or_answer(tools.allowed, tools.parallel, answer)
        return replace(grammar, keeps_leading_space=may_start_with_space(answer))

    def _text(self, answer: Answer | None) -> ReplyGrammar:
        """No calls."""
        return ReplyGrammar.plain(answer)

    def _text_without_calls(self) -> ReplyGrammar:
        """A model that sees tools will try to call them, and that must not end up in its text."""
        # No pattern allows a control token, so those need no more than this.
        markers = "|".join(map(re.escape, self.call_markers))
        return ReplyGrammar(Regex(f"(?s)(?!.*(?:{markers})).*", "tools"), allows_free_text=True)

    @classmethod
    @abstractmethod
    def write_calls(cls, calls: Iterable[Mapping[str, Any]]) -> str:
        """Calls, each with a "name" and "arguments", as the model would have written them."""

    @classmethod
    def wrote(cls, prompt: str, call: Mapping[str, Any]) -> bool:
        """Whether a template that rendered `call` into `prompt` did so in this format."""
        return cls.write_calls([call]) in prompt

    @abstractmethod
    def _calls(self, tools: Sequence[Tool], parallel: bool) -> ReplyGrammar:
        """At least one call, and nothing else."""

    @abstractmethod
    def _prefilled_calls(self, tools: Sequence[Tool], parallel: bool) -> ReplyGrammar:
        """The same, with as much as is certain written into the prompt."""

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
