"""Chooses a model's reply format."""

from replique.errors import StartupError
from replique.text.replies.base import ReplyFormat
from replique.text.replies.granite import Granite
from replique.text.replies.hermes import Hermes
from replique.text.replies.llama3 import Llama3
from replique.text.replies.mistral import Mistral

# The names that vLLM and SGLang give these formats.
_BY_NAME: dict[str, type[ReplyFormat]] = {
    "hermes": Hermes,
    "qwen": Hermes,
    "qwen25": Hermes,
    "llama3": Llama3,
    "llama3_json": Llama3,
    "mistral": Mistral,
    "granite": Granite,
}
_BY_TEMPLATE_TEXT: dict[str, type[ReplyFormat]] = {
    "[TOOL_CALLS]": Mistral,
    "<tool_call>": Hermes,
    "<|tool_call|>": Granite,
    "<|start_header_id|>": Llama3,
}


def choose_format(name: str | None, template_source: str) -> type[ReplyFormat]:
    """The named format, or else the one that the template mentions, or else Hermes."""
    if name in (None, "auto"):
        mentioned = (each for text, each in _BY_TEMPLATE_TEXT.items() if text in template_source)
        return next(mentioned, Hermes)
    if name not in _BY_NAME:
        raise StartupError(f"There is no tool call parser {name!r}; use {', '.join(_BY_NAME)}.")
    return _BY_NAME[name]
