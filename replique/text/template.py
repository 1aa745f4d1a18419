"""A model's chat template, rendered as transformers renders it, but never by the clock."""

import json
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from replique.errors import Setting, StartupError
from replique.runtime.hub import read_json

DEFAULT_DATE = date(2025, 1, 1)

Message = dict[str, Any]


class _Environment(ImmutableSandboxedEnvironment):
    def handle_exception(self, source: str | None = None) -> NoReturn:
        """Jinja rewrites a render's traceback into a cycle, which keeps callers' locals alive."""
        if source is None:
            raise
        super().handle_exception(source)


class TemplateRefusal(Exception):
    """The template raised an error on these messages."""


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        """`sources` has a "default" template, and may have another named "tool_use"."""
        self.sources = dict(sources)
        self.special_tokens = dict(special_tokens)
        environment = _Environment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        try:
            self._compiled = {name: environment.from_string(text) for name, text in sources.items()}
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template has an error on line {error.lineno} ({error.message}); "
                "fix it or pass another with ",
                Setting("--chat-template"),
                ".",
            ) from error
        self._roles_with_parts: set[str] = set()
        """The roles whose content the template prints only if it is a list of parts."""
        self._find_roles_with_parts()

    @classmethod
    def from_folder(
        cls, folder: Path, special_tokens: Mapping[str, str], override: str | None = None
    ) -> "ChatTemplate | None":
        """The model's template, or `override` (a file or Jinja text). None if it has none."""
        config = read_json(folder / "tokenizer_config.json")
        sources = {"default": _read_override(override)} if override else _find(folder, config)
        if "default" not in sources:
            return None
        return cls(sources, special_tokens)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        *,
        add_generation_prompt: bool = True,
        today: date | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        context = {
            **self.special_tokens,
            "documents": None,
            # Llama 3.1 takes its date from this variable, and has a fixed one of its own.
            **({"date_string": today.strftime("%d %b %Y")} if today else {}),
            **(variables or {}),
            "strftime_now": (today or DEFAULT_DATE).strftime,
            "messages": list(map(self._shaped, messages)) if self._roles_with_parts else messages,
            "tools": tools or None,
            "add_generation_prompt": add_generation_prompt,
        }
        name = "tool_use" if tools and "tool_use" in self._compiled else "default"
        try:
            return self._compiled[name].render(context)
        except Exception as error:  # A template is a program: odd input can make it raise anything.
            raise TemplateRefusal(str(error)) from error

    def _shaped(self, message: Message) -> Message:
        if message["role"] not in self._roles_with_parts:
            return message
        return {**message, "content": [{"type": "text", "text": message["content"]}]}

    def _find_roles_with_parts(self) -> None:
        function = {"name": "probe_call", "arguments": {}}
        calls = [{"id": "call00001", "type": "function", "function": function}]
        user = {"role": "user", "content": "Go"}
        around: dict[str, tuple[list[Message], list[Message]]] = {
            "user": ([], []),
            "system": ([], [user]),
            "assistant": ([user], [user]),
            "tool": ([user, {"role": "assistant", "content": "", "tool_calls": calls}], []),
        }
        for role, (before, after) in around.items():
            probe = {"role": role, "content": "probe_text", "tool_call_id": "call00001"}
            if not self._prints([*before, probe, *after]):
                self._roles_with_parts.add(role)
                if not self._prints([*before, probe, *after]):
                    self._roles_with_parts.remove(role)

    def _prints(self, messages: Sequence[Message]) -> bool:
        try:
            return "probe_text" in self.render(messages)
        except TemplateRefusal:
            return False


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only prints its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _find(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    if files["default"].is_file():
        return {name: _read(path) for name, path in files.items() if path.is_file()}
    stored = config.get("chat_template")
    stored = stored or read_json(folder / "chat_template.json").get("chat_template", [])
    if isinstance(stored, list) and all(isinstance(each, dict) for each in stored):
        stored = {each.get("name"): each.get("template") for each in stored}
    named = stored if isinstance(stored, dict) else {"default": stored}
    if not all(isinstance(each, str) for pair in named.items() for each in pair):
        raise StartupError(
            f"The chat_template in {folder} must be a string, or a list of objects with a name "
            "and a template; correct it."
        )
    return {name: source for name, source in named.items() if name in files}


def _read_override(override: str) -> str:
    return override if "{{" in override or "{%" in override else _read(Path(override).expanduser())


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"The chat template {path} cannot be read ({error}); name a Jinja file in UTF-8."
        ) from error
