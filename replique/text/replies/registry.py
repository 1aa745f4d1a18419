"""Chooses a model's reply format, by what its chat template writes for a probe."""

import json
import logging
import re
from collections.abc import Sequence
from typing import Any, TypeVar

from replique.errors import Setting, StartupError
from replique.text.probes import probe_call, probe_message, try_render
from replique.text.replies.base import ReplyFormat
from replique.text.replies.gemma4 import Gemma4
from replique.text.replies.glm import Glm45, Glm47
from replique.text.replies.granite import Granite
from replique.text.replies.harmony import ANALYSIS, Harmony
from replique.text.replies.hermes import Hermes
from replique.text.replies.llama3 import Llama3
from replique.text.replies.mistral import Mistral
from replique.text.replies.mistral_args import MistralArgs
from replique.text.replies.qwen_xml import QwenXml
from replique.text.replies.reasoning import ReasoningMarkers
from replique.text.template import ChatTemplate
from replique.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_Entry = TypeVar("_Entry")

_FORMATS: dict[type[ReplyFormat], str] = {
    QwenXml: "qwen3_coder qwen3_xml mimo nanbeige step3p5 step5",
    Glm47: "glm47 glm45 glm",
    Glm45: "glm47 glm45 glm",
    Gemma4: "gemma4",
    Harmony: "openai gpt-oss harmony",
    Mistral: "mistral",
    MistralArgs: "mistral",
    Hermes: "hermes qwen qwen25 qwen3_json granite4",
    Granite: "granite",
    Llama3: "llama3 llama3_json llama4_json",
}
"""With the names that vLLM and SGLang give them. A probe decides among those of one name."""

_BY_TEMPLATE_TEXT: dict[str, type[ReplyFormat]] = {
    "[TOOL_CALLS]": Mistral,
    "<tool_call>": Hermes,
    "<|tool_call|>": Granite,
    "<|start_header_id|>": Llama3,
}
"""For a template that prints no calls."""

_REASONING = {
    ANALYSIS: "openai_gptoss gpt-oss",
    ReasoningMarkers("<|channel>thought\n", "<channel|>"): "gemma4",
    ReasoningMarkers("[THINK]", "[/THINK]"): "mistral",
    ReasoningMarkers("<seed:think>", "</seed:think>"): "seed_oss",
    ReasoningMarkers("<mm:think>", "</mm:think>"): "minimax_m3",
    ReasoningMarkers("◁think▷", "◁/think▷"): "kimi",
    ReasoningMarkers("Here is my thought process:", "Here is my response:", " "): "granite",
    ReasoningMarkers("<think>", "</think>", "\n\n"): (
        "qwen3 qwen3-thinking qwen4 deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 glm45 glm47 "
        "dots gigachat35 granite_thinking_parser holo2 interns1 kimi_k2 ling3 mimo minimax "
        "minimax_m2 nanbeige nano_v3 nemotron_3 nemotron_v3 olmo3 poolside_v1 smollm3 step3 "
        "step3p5 step5"
    ),
}


def choose_format(
    template: ChatTemplate,
    tokenizer: Tokenizer,
    tool_call_parser: str | None = None,
    reasoning_parser: str | None = None,
) -> ReplyFormat:
    """The parsers are names from the command line. None and "auto" ask the template."""
    reasoning = _reasoning_markers(template, reasoning_parser)
    named = _named(_FORMATS, tool_call_parser, "--tool-call-parser")
    chosen = Harmony if reasoning == ANALYSIS and not named else _call_format(template, named)
    return chosen(tokenizer, None if reasoning == ANALYSIS else reasoning)


def _call_format(template: ChatTemplate, named: Sequence[type[ReplyFormat]]) -> type[ReplyFormat]:
    call = {"name": "probe_call", "arguments": {"probe_key": "probe_value"}}
    as_text = {**call, "arguments": json.dumps(call["arguments"])}
    prompt = _render_call(template, call) or _render_call(template, as_text)
    for candidate in named or _FORMATS:
        if candidate.wrote(prompt, call):
            return candidate
    source = "".join(template.sources.values())
    mentioned = (each for text, each in _BY_TEMPLATE_TEXT.items() if text in source)
    chosen = named[0] if named else next(mentioned, Hermes)
    # DeepSeek-R1's template prints calls only where there is no content at all.
    if "probe_call" in prompt or "probe_call" in _render_call(template, as_text, content=None):
        logger.warning(
            "The chat template writes tool calls in %s. Calls will be valid, but held to the "
            "%s format, which the model may not have been trained on.",
            "another format than the one named" if named else "a format that is not known",
            chosen.name,
        )
    return chosen


def _render_call(template: ChatTemplate, call: dict[str, Any], content: str | None = "") -> str:
    message = probe_call(call) | {"content": content}
    return try_render(template, [probe_message("user"), message, probe_message("tool")])


def _reasoning_markers(template: ChatTemplate, name: str | None) -> ReasoningMarkers | None:
    source = "".join(template.sources.values())
    mentioned = [each for each in _REASONING if each.start.strip() in source or each.end in source]
    found = _named(_REASONING, name, "--reasoning-parser") or mentioned
    if not found:
        if name == "auto":
            logger.warning("The chat template shows no reasoning; name the model's parser.")
        return None
    reply = {"role": "assistant", "content": "probe_answer", "reasoning_content": "probe_thought"}
    prompt = try_render(template, [probe_message("user"), reply], add_generation_prompt=False)
    written = re.search(rf"{re.escape(found[0].end)}(\s*)probe_answer", prompt)
    return found[0]._replace(separator=written[1]) if written else found[0]


def _named(table: dict[_Entry, str], name: str | None, flag: str) -> list[_Entry]:
    """The entries with that name. vLLM writes names with underscores, and SGLang with dashes."""
    if name is None or name == "auto":
        return []
    wanted = name.lower().replace("-", "_")
    found = [entry for entry, names in table.items() if wanted in names.replace("-", "_").split()]
    if not found:
        known = ", ".join(sorted({"auto", *" ".join(table.values()).split()}))
        raise StartupError("There is no ", Setting(flag, name), f"; use one of {known}.")
    return found
