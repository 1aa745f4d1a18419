"""Constraints and vocabularies to and from their protobuf messages."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from itertools import accumulate, pairwise
from typing import TypeVar

from replique.core.constraints import (
    Choice,
    Concat,
    Constraint,
    ControlToken,
    Ebnf,
    Either,
    FreeText,
    GrammarSpec,
    JsonSchema,
    Regex,
    Repeat,
    Thinking,
)
from replique.core.vocabulary import Vocabulary
from replique.errors import GrammarError, RequestError
from replique.proto import grammar_pb2 as messages
from replique.proto.notation_conversions import count_entries, read_notation, write_notation

# Protobuf parsers stop at 100 nested messages, and a constraint takes up to two a level.
MAX_CONSTRAINT_DEPTH = 32
MAX_CONSTRAINT_PARTS = 2**16
MAX_CHOICES = 2**18
MAX_VOCABULARY_SIZE = 2**20
MAX_VOCABULARY_BYTES = 6 * 2**20
MAX_TOKEN_BYTES = 4096

_LIMITS = [each.name for each in fields(GrammarSpec) if each.name != "constraint"]

_SCHEMA_FLAGS = ("listed_keys_only", "plain_integers", "any_key_order", "relax")

_Part = TypeVar("_Part")


def spec_to_message(spec: GrammarSpec) -> messages.GrammarSpec:
    """Raise a `GrammarError` for what no message can hold."""
    _check_size(spec.constraint, _contents)
    message = messages.GrammarSpec()
    write_limits(spec, message)
    _write(spec.constraint, message.constraint, depth=1)
    return message


def spec_from_message(message: messages.GrammarSpec) -> GrammarSpec:
    """Raise a `GrammarError` if a constraint is missing, too large or nested too deeply."""
    _check_size(message.constraint, _message_contents)
    return with_limits(_read(message.constraint, depth=1), message)


def count_parts_and_options(message: messages.Constraint) -> tuple[int, int]:
    """The limits themselves, for one that is past either."""
    try:
        return _check_size(message, _message_contents)
    except GrammarError:
        return MAX_CONSTRAINT_PARTS, MAX_CHOICES


def write_limits(spec: GrammarSpec, message: messages.GrammarSpec) -> None:
    """All of a spec but its constraint, which requests may share."""
    for name in _LIMITS:
        if (value := getattr(spec, name)) is not None:
            setattr(message, name, _unsigned(name, value))


def with_limits(constraint: Constraint, message: messages.GrammarSpec) -> GrammarSpec:
    limits = {name: getattr(message, name) for name in _LIMITS if message.HasField(name)}
    return GrammarSpec(constraint, **limits)


def vocabulary_to_message(vocabulary: Vocabulary) -> messages.Vocabulary:
    return messages.Vocabulary(
        spellings=b"".join(vocabulary.tokens),
        lengths=map(len, vocabulary.tokens),
        eos_token_ids=vocabulary.eos_token_ids,
    )


def vocabulary_from_message(message: messages.Vocabulary) -> Vocabulary:
    """Raise a `RequestError` if the message contradicts itself or is past a limit."""
    joined, lengths, ends = message.spellings, message.lengths, message.eos_token_ids
    if not 0 < len(lengths) <= MAX_VOCABULARY_SIZE:
        raise RequestError("vocabulary.lengths", f"must list 1 to {MAX_VOCABULARY_SIZE} tokens")
    if max(lengths) > MAX_TOKEN_BYTES:
        raise RequestError(
            "vocabulary.lengths", f"a token may have {MAX_TOKEN_BYTES} bytes at most"
        )
    if sum(lengths) != len(joined):
        raise RequestError("vocabulary.spellings", "must be as long as the lengths add up to")
    if len(joined) > MAX_VOCABULARY_BYTES:
        raise RequestError("vocabulary.spellings", f"may have {MAX_VOCABULARY_BYTES} bytes at most")
    if len(ends) > len(lengths) or max(ends, default=0) >= len(lengths):
        raise RequestError("vocabulary.eos_token_ids", "must be inside the vocabulary")
    bounds = pairwise(accumulate(lengths, initial=0))
    return Vocabulary(tuple(joined[start:end] for start, end in bounds), tuple(ends))


def _write(constraint: Constraint, message: messages.Constraint, depth: int) -> None:
    _check_depth(depth)
    match constraint:
        case JsonSchema(source, field):
            message.json_schema.source = _text(field, source)
            message.json_schema.field = field
            for flag in _SCHEMA_FLAGS:
                setattr(message.json_schema, flag, getattr(constraint, flag))
            write_notation(constraint.notation, message.json_schema)
        case Regex(pattern, field):
            message.regex.pattern = _text(field, pattern)
            message.regex.field = field
        case Choice(options, field):
            message.choice.options.extend([_text(field, option) for option in options])
            message.choice.field = field
        case Ebnf(source, field, as_json_string, closing_tag):
            message.ebnf.source = _text(field, source)
            message.ebnf.field = field
            message.ebnf.as_json_string = as_json_string
            message.ebnf.closing_tag = closing_tag
        case ControlToken(token_id):
            message.control_token = _unsigned("control_token", token_id)
        case Concat(parts) | Either(parts):
            group = message.concat if isinstance(constraint, Concat) else message.either
            group.SetInParent()
            for part in parts:
                _write(part, group.parts.add(), depth + 1)
        case Repeat(part):
            _write(part, message.repeat, depth + 1)
        case FreeText(trigger, then):
            if isinstance(trigger, ControlToken):
                message.free_text.control_token = _unsigned("trigger", trigger.token_id)
            else:
                message.free_text.text = _text("trigger", trigger)
            _write(then, message.free_text.then, depth + 1)
        case Thinking():
            _write_thinking(constraint, message.thinking, depth)


def _write_thinking(thinking: Thinking, message: messages.Thinking, depth: int) -> None:
    message.start_ids.extend([_unsigned("start_ids", token) for token in thinking.start_ids])
    message.end_ids.extend([_unsigned("end_ids", token) for token in thinking.end_ids])
    message.leads.extend([_text("leads", lead) for lead in thinking.leads])
    message.may_end = thinking.may_end
    _write(thinking.separator, message.separator, depth + 1)
    if thinking.then is not None:
        _write(thinking.then, message.then, depth + 1)


def _read(message: messages.Constraint, depth: int) -> Constraint:
    _check_depth(depth)
    match message.WhichOneof("kind"):
        case "json_schema":
            schema = message.json_schema
            field = _field(schema, "schema")
            flags = {flag: getattr(schema, flag) for flag in _SCHEMA_FLAGS}
            return JsonSchema(schema.source, field, notation=read_notation(schema), **flags)
        case "regex":
            return Regex(message.regex.pattern, _field(message.regex, "regex"))
        case "choice":
            return Choice(tuple(message.choice.options), _field(message.choice, "choice"))
        case "ebnf":
            ebnf = message.ebnf
            return Ebnf(ebnf.source, _field(ebnf, "grammar"), ebnf.as_json_string, ebnf.closing_tag)
        case "control_token":
            return ControlToken(message.control_token)
        case "concat":
            return Concat(tuple(_read(part, depth + 1) for part in message.concat.parts))
        case "either":
            return Either(tuple(_read(part, depth + 1) for part in message.either.parts))
        case "repeat":
            return Repeat(_read(message.repeat, depth + 1))
        case "free_text":
            return FreeText(_trigger(message.free_text), _read(message.free_text.then, depth + 1))
        case "thinking":
            return _read_thinking(message.thinking, depth)
    raise GrammarError("grammar", "a constraint is missing, or of a kind that this version lacks")


def _read_thinking(message: messages.Thinking, depth: int) -> Thinking:
    return Thinking(
        tuple(message.start_ids),
        tuple(message.end_ids),
        tuple(message.leads),
        _read(message.separator, depth + 1),
        _read(message.then, depth + 1) if message.HasField("then") else None,
        message.may_end,
    )


def _trigger(message: messages.FreeText) -> str | ControlToken:
    match message.WhichOneof("trigger"):
        case "text":
            return message.text
        case "control_token":
            return ControlToken(message.control_token)
    raise GrammarError("grammar", "free text needs a trigger")


def _field(
    message: messages.JsonSchema | messages.Regex | messages.Choice | messages.Ebnf, default: str
) -> str:
    return message.field if message.HasField("field") else default


def _check_size(
    root: _Part, contents: Callable[[_Part], tuple[Sequence[_Part], int]]
) -> tuple[int, int]:
    """Count before converting, which would take seconds for the millions that a message holds."""
    parts, choices = [root], 0
    for part in parts:
        inner, options = contents(part)
        if len(parts) + len(inner) > MAX_CONSTRAINT_PARTS:
            raise GrammarError("grammar", f"may have {MAX_CONSTRAINT_PARTS} parts at most")
        if (choices := choices + options) > MAX_CHOICES:
            field = part.field if isinstance(part, Choice) else "choice"
            raise GrammarError(field, f"may have {MAX_CHOICES} options at most")
        parts += inner
    return len(parts), choices


def _contents(constraint: Constraint) -> tuple[Sequence[Constraint], int]:
    """The constraints inside it, and its count of options."""
    match constraint:
        case Concat(parts) | Either(parts):
            return parts, 0
        case Repeat(part) | FreeText(_, part):
            return [part], 0
        case Thinking(separator=separator, then=then):
            return [separator, *filter(None, [then])], 0
    return (), len(constraint.options) if isinstance(constraint, Choice) else 0


def _message_contents(message: messages.Constraint) -> tuple[Sequence[messages.Constraint], int]:
    match message.WhichOneof("kind"):
        case "concat" | "either" as kind:
            return getattr(message, kind).parts, 0
        case "repeat":
            return [message.repeat], 0
        case "free_text":
            return [message.free_text.then], 0
        case "thinking":
            thinking = message.thinking
            entries = len(thinking.start_ids) + len(thinking.end_ids) + len(thinking.leads)
            return [thinking.separator, thinking.then], entries
        case "json_schema":
            return (), count_entries(message.json_schema)
    return (), len(message.choice.options)


def _check_depth(depth: int) -> None:
    if depth > MAX_CONSTRAINT_DEPTH:
        raise GrammarError("grammar", f"constraints may nest {MAX_CONSTRAINT_DEPTH} deep at most")


def _text(field: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise GrammarError(field, "holds a lone surrogate, which is not valid Unicode") from None
    return text


def _unsigned(field: str, value: int) -> int:
    if not 0 <= value < 2**32:
        raise GrammarError(field, f"must be between 0 and {2**32 - 1}, got {value}")
    return value
