"""What a request's output must look like, as plain data that any grammar pod can compile.

`field` names where the user wrote a constraint, and prefixes the path in a `GrammarError`.
"""

from __future__ import annotations

from dataclasses import dataclass

from replique.core.notation import Notation


@dataclass(frozen=True, slots=True)
class JsonSchema:
    """One JSON value that satisfies a schema, with no whitespace around it."""

    source: str
    """The schema as JSON text, because the order of its properties matters."""
    field: str = "schema"
    listed_keys_only: bool = False
    """Where a schema lists properties and is silent on others, allow listed and required keys.

    It also sets the server's layout: required keys first, and no whitespace before `:` or `,`.
    """
    plain_integers: bool = False
    """Write an integer as `1`, never as `1.0`."""
    any_key_order: bool = False
    """Keys come in any order, each at most once, instead of in the schema's order."""
    relax: bool = False
    """A keyword that cannot be enforced is left out with a warning, instead of being refused."""
    notation: Notation | None = None
    """How the value is written, if not as JSON."""


@dataclass(frozen=True, slots=True)
class Regex:
    """Text that matches the whole pattern."""

    pattern: str
    field: str = "regex"


@dataclass(frozen=True, slots=True)
class Choice:
    """Exactly one of these strings. With one option it is a literal."""

    options: tuple[str, ...]
    field: str = "choice"


@dataclass(frozen=True, slots=True)
class Ebnf:
    """Text that a context-free grammar derives. The source is in Lark's notation or in GBNF."""

    source: str
    field: str = "grammar"
    as_json_string: bool = False
    """Write the text as `json.dumps` would with `ensure_ascii=False`: quoted and escaped."""
    closing_tag: str = ""
    """Where it is not quoted, a tag that ends the text, and so cannot be in it."""


@dataclass(frozen=True, slots=True)
class ControlToken:
    """One token that decodes to no text, such as Mistral's `[TOOL_CALLS]`."""

    token_id: int


@dataclass(frozen=True, slots=True)
class Concat:
    """Each part in turn."""

    parts: tuple[Constraint, ...]


@dataclass(frozen=True, slots=True)
class Either:
    """Any one of the options. They may begin alike."""

    options: tuple[Constraint, ...]


@dataclass(frozen=True, slots=True)
class Repeat:
    """The part, any number of times from none."""

    part: Constraint


@dataclass(frozen=True, slots=True)
class FreeText:
    """Any text, free to end anywhere. Once `trigger` appears, `then` follows and ends it."""

    trigger: str | ControlToken
    then: Constraint


@dataclass(frozen=True, slots=True)
class Thinking:
    """A model's reasoning, which is any tokens between two markers, and then the rest of the reply.

    It can only be the outermost constraint. Markers are given as the model's usual tokens for
    them, and any others with the same bytes match too.
    """

    start_ids: tuple[int, ...]
    end_ids: tuple[int, ...]
    leads: tuple[str, ...]
    """What may come before the start marker. With none, the prompt has opened the reasoning.

    With some, the model may also go straight to `then`.
    """
    separator: Constraint
    """What follows the end marker."""
    then: Constraint | None
    """None allows any tokens."""
    may_end: bool = False
    """Whether the output may end inside the reasoning."""


Constraint = (
    JsonSchema
    | Regex
    | Choice
    | Ebnf
    | ControlToken
    | Concat
    | Either
    | Repeat
    | FreeText
    | Thinking
)


@dataclass(frozen=True, slots=True)
class GrammarSpec:
    """Everything that shapes one request's masks. Nothing else may, least of all a pod's flags."""

    constraint: Constraint
    finish_within: int | None = None
    """Steer so that the output, with its end token, is complete within this many tokens."""
    thinking_budget: int | None = None
    """Force the end marker of a `Thinking` constraint after this many tokens of reasoning."""
