"""What a reply format is given for one request, and what it gives back."""

from dataclasses import dataclass
from typing import Literal

from replique.core.constraints import Choice, Constraint, Ebnf, JsonSchema, Regex
from replique.text.replies.parser import Parse

Answer = JsonSchema | Regex | Choice | Ebnf
"""A caller's constraint on the text of a reply."""

ReasoningMode = Literal["separate", "hidden", "inline"]
"""Whether reasoning is a part of its own, is left out, or stays in the text."""


@dataclass(frozen=True, slots=True)
class PromptState:
    """What a reply continues, and what the request says of its reasoning."""

    prompt: str
    """As the chat template rendered it."""
    begun: str = ""
    """The text of a last message that the reply continues."""
    reasoning: ReasoningMode = "inline"
    wants_reasoning: bool = True
    closes_reasoning: bool = False
    """Whether a budget or the token limit may force the end marker."""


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
    keeps_leading_space: bool = False
    """Whether whitespace at the start may be meant, and so cannot be dropped after reasoning."""
    reasoning: ReasoningMode = "inline"

    @classmethod
    def plain(cls, answer: Answer | None) -> "ReplyGrammar":
        """For an output that is nothing but text."""
        keeps_space = may_start_with_space(answer)
        return cls(answer, allows_free_text=answer is None, keeps_leading_space=keeps_space)


def may_start_with_space(answer: Answer | None) -> bool:
    if isinstance(answer, Choice):
        return any(option[:1].isspace() for option in answer.options)
    return answer is not None and not isinstance(answer, JsonSchema)
