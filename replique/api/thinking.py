"""Anthropic's `thinking` field, which DeepSeek's, GLM's and Kimi's clients send on every route."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from replique.errors import RequestError
from replique.frontend import Options
from replique.frontend.fields import Fields, Integer

_DEFAULT_EFFORT = "high"


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Annotated[Integer, Field(ge=0, lt=2**31)] | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


def _from_switch(value: Any) -> Any:
    if isinstance(value, bool):
        return {"type": "enabled" if value else "disabled"}
    return value or None


class ThinkingOptions(Options):
    thinking: Annotated[Thinking | None, BeforeValidator(_from_switch)] = None

    @model_validator(mode="after")
    def _take_thinking_budget(self) -> Self:
        if self.thinking and self.thinking.budget_tokens is not None:
            if self.thinking_token_budget is not None:
                raise RequestError("thinking_token_budget", "cannot be combined with budget_tokens")
            self.thinking_token_budget = self.thinking.budget_tokens
        return self

    @property
    def omits_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.display == "omitted"

    def effort(self, asked: str | None) -> str | None:
        """None leaves it to the template whether the model thinks."""
        if self.thinking is None:
            return asked
        if self.thinking.type in ("disabled", "between_tools"):
            return "none"
        return asked or _DEFAULT_EFFORT
