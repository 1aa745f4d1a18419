"""Output constraints, in the fields that OpenAI, vLLM and SGLang have for them."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, PrivateAttr

from replique.core.constraints import Choice, Ebnf, JsonSchema, Regex
from replique.errors import RequestError
from replique.frontend.fields import Fields, Flag, Text, join_path
from replique.frontend.json_limits import check_json_size
from replique.text.replies.grammar import Answer, ReplyGrammar

_NO_GRAMMAR_TYPE = "cannot be grammar; use structured_outputs.grammar"
NO_TAGS = "structural tags are not supported; use tools"
_NO_WHITESPACE = "is not supported; whitespace in JSON is always bounded, so drop it"

_Strings = Annotated[list[Text], Field(fail_fast=True)]


def json_schema(schema: Any, field: str) -> JsonSchema:
    """The server's reading of a schema, given as a value or as JSON text."""
    if isinstance(schema, str):
        check_json_size(schema.encode(errors="replace"), field)
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        source = json.dumps(parsed, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        source.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(field, f"is not valid JSON ({error})") from None
    if not isinstance(parsed, dict | bool):
        raise RequestError(field, "must be a JSON Schema, which is an object")
    return JsonSchema(source, field, listed_keys_only=True, plain_integers=True)


def _supported(kind: Any) -> Any:
    if kind in ("grammar", "structural_tag"):
        raise ValueError(_NO_GRAMMAR_TYPE if kind == "grammar" else NO_TAGS)
    return kind


class _NamedSchema(Fields):
    body: Any = Field(None, alias="schema")


class ResponseFormat(_NamedSchema):
    """Chat's `response_format`, or the Responses API's flatter `text.format`."""

    type: Annotated[Literal["text", "json_object", "json_schema"], BeforeValidator(_supported)]
    json_schema: _NamedSchema | None = None

    def answers(self, path: str) -> Iterator[Answer]:
        if self.type == "text":
            return
        if self.json_schema is not None and self.json_schema.body is not None:
            yield json_schema(self.json_schema.body, f"{path}.json_schema.schema")
        elif self.body is not None:
            yield json_schema(self.body, f"{path}.schema")
        elif self.type == "json_object":
            yield json_schema({"type": "object"}, path)
        else:
            inner = "schema" if path.endswith(".format") else "json_schema.schema"
            raise RequestError(f"{path}.{inner}", "is required")


class StructuredOutputs(Fields):
    """vLLM's `structured_outputs`."""

    model_config = ConfigDict(extra="forbid")

    body: Any = Field(None, alias="json")
    regex: Text | None = None
    choice: _Strings | None = None
    json_object: Flag = False
    grammar: Text | None = None
    structural_tag: Any = None
    whitespace_pattern: Any = None
    disable_any_whitespace: Flag = False
    # These two ask for what is done anyway.
    disable_additional_properties: Flag = False
    disable_fallback: Flag = False

    def answers(self, path: str) -> Iterator[Answer]:
        for name, reason in (
            ("structural_tag", NO_TAGS),
            ("whitespace_pattern", _NO_WHITESPACE),
            ("disable_any_whitespace", _NO_WHITESPACE),
        ):
            if getattr(self, name) not in (None, False):
                raise RequestError(f"{path}.{name}", reason)
        if self.body is not None:
            yield json_schema(self.body, f"{path}.json")
        if self.regex is not None:
            yield Regex(self.regex, f"{path}.regex")
        if self.choice is not None:
            yield _choice(self.choice, f"{path}.choice")
        if self.grammar is not None:
            yield Ebnf(self.grammar, f"{path}.grammar")
        if self.json_object:
            yield json_schema({"type": "object"}, f"{path}.json_object")


class ConstraintFields(Fields):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Any = None
    guided_regex: Text | None = None
    guided_choice: _Strings | None = None
    guided_grammar: Text | None = None
    guided_whitespace_pattern: Any = None
    json_schema: Any = None
    regex: Text | None = None
    ebnf: Text | None = None

    # A batch shares its options, and should hold one copy of their schema.
    _known_answers: dict[str, list[Answer]] = PrivateAttr(default_factory=dict)
    _known_grammars: dict[str, ReplyGrammar] = PrivateAttr(default_factory=dict)

    def plain_grammar(self, path: str = "") -> ReplyGrammar:
        """For a reply that is only text. Making it reads every choice, so a batch does so once."""
        if path not in self._known_grammars:
            self._known_grammars[path] = ReplyGrammar.plain(self.answer(path))
        return self._known_grammars[path]

    def answer(self, path: str = "") -> Answer | None:
        """The one constraint that these fields ask for, if any."""
        if (answers := self._known_answers.get(path)) is None:
            answers = self._known_answers[path] = list(self._answers(path))
        if len(answers) > 1:
            raise RequestError(
                answers[1].field, f"cannot be combined with {answers[0].field}; give one constraint"
            )
        return answers[0] if answers else None

    def _answers(self, path: str) -> Iterator[Answer]:
        if self.guided_whitespace_pattern is not None:
            raise RequestError(join_path(path, "guided_whitespace_pattern"), _NO_WHITESPACE)
        for name in ("response_format", "structured_outputs"):
            if (nested := getattr(self, name)) is not None:
                yield from nested.answers(join_path(path, name))
        for name in ("guided_json", "json_schema"):
            if (schema := getattr(self, name)) is not None:
                yield json_schema(schema, join_path(path, name))
        for name in ("guided_regex", "regex"):
            if (pattern := getattr(self, name)) is not None:
                yield Regex(pattern, join_path(path, name))
        for name in ("guided_grammar", "ebnf"):
            if source := getattr(self, name):  # Clients send "" for none, which is no grammar.
                yield Ebnf(source, join_path(path, name))
        if self.guided_choice is not None:
            yield _choice(self.guided_choice, join_path(path, "guided_choice"))


def _choice(options: list[str], field: str) -> Choice:
    if not options:
        raise RequestError(field, "must list at least one string")
    return Choice(tuple(options), field)
