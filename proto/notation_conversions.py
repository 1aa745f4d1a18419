"""A schema's notation to and from its protobuf message."""

from replique.core.notation import JSON_TYPES, BareKeys, Marker, Notation, TaggedArguments
from replique.proto import grammar_pb2 as messages

_TAGS = ("before_key", "after_key", "value_end", "after_value")


def write_notation(notation: Notation | None, schema: messages.JsonSchema) -> None:
    if isinstance(notation, BareKeys):
        _write_marker(notation.quote, schema.bare_keys.quote)
    elif notation is not None:
        message = schema.tagged_arguments
        for name in _TAGS:
            _write_marker(getattr(notation, name), getattr(message, name))
        for key, types in notation.types:
            message.types.add(key=key, types=types)
        message.other_types.extend(notation.other_types)


def read_notation(schema: messages.JsonSchema) -> Notation | None:
    match schema.WhichOneof("notation"):
        case "bare_keys":
            return BareKeys(_read_marker(schema.bare_keys.quote))
        case "tagged_arguments":
            message = schema.tagged_arguments
            return TaggedArguments(
                **{name: _read_marker(getattr(message, name)) for name in _TAGS},
                types=tuple(
                    (each.key, tuple(each.types[: len(JSON_TYPES)])) for each in message.types
                ),
                other_types=tuple(message.other_types),
            )
    return None


def count_entries(schema: messages.JsonSchema) -> int:
    """How much `read_notation` would have to convert."""
    tags, quote = schema.tagged_arguments, schema.bare_keys.quote
    pieces = len(quote.pieces) + sum(len(getattr(tags, name).pieces) for name in _TAGS)
    return pieces + len(tags.types) + len(tags.other_types)


def _write_marker(marker: Marker, message: messages.Marker) -> None:
    message.SetInParent()
    for piece in marker:
        if isinstance(piece, str):
            message.pieces.add(text=piece)
        else:
            message.pieces.add(control_token=piece)


def _read_marker(message: messages.Marker) -> Marker:
    return tuple(x.control_token if x.HasField("control_token") else x.text for x in message.pieces)
