"""The frontend's settings. Each can change a reply, so each is part of the fingerprint."""

from dataclasses import dataclass
from datetime import date
from typing import Any


@dataclass(frozen=True, slots=True)
class FrontendConfig:
    chat_template: str | None = None
    """A file or Jinja text, in place of the model's template."""
    tool_call_parser: str | None = None
    """The tool call format. None chooses it from the template."""
    reasoning_parser: str | None = None
    """How the model marks its reasoning. With None, only some requests have it told apart."""
    template_date: date | None = None
    """The date that templates print as today's. None is a fixed default."""
    sampling_defaults: bool = True
    """Whether options that a request leaves out come from generation_config.json."""
    override_generation_config: dict[str, Any] | None = None
    """Sampling defaults that replace those."""
    default_chat_template_kwargs: dict[str, Any] | None = None
    """Template variables for the requests that do not set them."""
    logprobs_mode: str = "raw_logprobs"
    """With `processed_logprobs`, an output's are taken after penalties, temperature and filters."""
