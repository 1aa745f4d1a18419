"""The grammar compiler as a library, and the errors that Python callers catch."""

import json

import numpy as np
import pytest

import replique
from replique import GrammarCompiler, errors
from replique.grammar_service.compiler import Limits
from tests.support.checkpoints import VOCAB_SIZE

LIMITS = {
    "source_bytes": 2 * 2**20,
    "depth": 100,
    "alternatives": 1024,
    "compile_work": 120_000,
    "mask_work": 120_000,
    "state_bytes": 16 * 2**20,
    "cache_bytes": 256 * 2**20,
}
ERRORS = {
    "StartupError": Exception,
    "RequestError": ValueError,
    "GrammarError": errors.RequestError,
    "UnavailableError": Exception,
}
ONE = {"const": 1}
# A schema, a value that it allows and one that it does not.
KEYWORDS = [
    ({"type": "null"}, None, 1),
    ({"enum": [1, 2]}, 2, 3),
    ({"$defs": {"a": ONE}, "$ref": "#/$defs/a"}, 1, 2),
    ({"definitions": {"a": ONE}, "$ref": "#/definitions/a"}, 1, 2),
    ({"$defs": {"a": ONE | {"$id": "urn:a"}}, "$ref": "urn:a"}, 1, 2),
    ({"$defs": {"a": ONE | {"$anchor": "a"}}, "$ref": "#a"}, 1, 2),
    ({"$defs": {"a": ONE | {"$dynamicAnchor": "a"}}, "$dynamicRef": "#a"}, 1, 2),
    ({"type": "array", "$recursiveAnchor": True, "items": {"$recursiveRef": "#"}}, [[]], [1]),
    *(({name: [ONE]}, 1, 2) for name in ("allOf", "anyOf", "oneOf")),
    ({"not": ONE}, 2, 1),
    ({"if": ONE, "then": False}, 2, 1),
    ({"if": ONE, "else": False}, 1, 2),
    ({"properties": {"a": ONE}}, {"a": 1}, {"a": 2}),
    ({"patternProperties": {"a": ONE}}, {"a": 1}, {"a": 2}),
    ({"additionalProperties": ONE}, {"a": 1}, {"a": 2}),
    ({"unevaluatedProperties": ONE}, {"a": 1}, {"a": 2}),
    ({"required": ["a"]}, {"a": 1}, {}),
    ({"propertyNames": {"const": "a"}}, {"a": 1}, {"b": 1}),
    ({"minProperties": 1}, {"a": 1}, {}),
    ({"maxProperties": 0}, {}, {"a": 1}),
    *(({name: {"a": ["b"]}}, {}, {"a": 1}) for name in ("dependencies", "dependentRequired")),
    ({"dependentSchemas": {"a": False}}, {}, {"a": 1}),
    *(({name: ONE}, [1], [2]) for name in ("items", "contains", "unevaluatedItems")),
    ({"prefixItems": [ONE]}, [1, 2], [2]),
    ({"items": [True], "additionalItems": ONE}, [2, 1], [2, 2]),
    ({"minItems": 1}, [1], []),
    ({"maxItems": 0}, [], [1]),
    ({"contains": ONE, "minContains": 2}, [1, 1], [1]),
    ({"contains": ONE, "maxContains": 1}, [1], [1, 1]),
    ({"items": {"enum": [1, 2]}, "uniqueItems": True}, [1, 2], [1, 1]),
    ({"minLength": 1}, "a", ""),
    ({"maxLength": 0}, "", "a"),
    ({"pattern": "a"}, "ba", "b"),
    ({"minimum": 1}, 1, 0),
    ({"maximum": 1}, 1, 2),
    ({"exclusiveMinimum": 1}, 2, 1),
    ({"exclusiveMaximum": 1}, 0, 1),
    ({"multipleOf": 0.01}, 19.99, 19.999),
]
FORMATS = {
    "date-time": "2025-01-31T12:00:00Z",
    "date": "2025-01-31",
    "time": "12:00:00Z",
    "duration": "P1D",
    "email": "a@example.org",
    "hostname": "example.org",
    "ipv4": "127.0.0.1",
    "ipv6": "::1",
    "uri": "https://example.org/a",
    "uri-reference": "../a",
    "uuid": "123e4567-e89b-42d3-a456-426614174000",
}


@pytest.fixture(scope="module")
def compiler(tiny_model):
    return GrammarCompiler.from_tokenizer(str(tiny_model))


def token(character):
    """The tiny model's printable ASCII follows its three control tokens."""
    return 3 + ord(character) - ord("!")


def accepts(matcher, text):
    try:
        for character in text:
            matcher.advance(token(character))
    except errors.GrammarError:
        return False
    return matcher.can_end()


def test_errors_keep_their_names_and_bases():
    for name, base in ERRORS.items():
        assert issubclass(getattr(errors, name), base), name
    assert replique.GrammarError is errors.GrammarError


def test_a_mask_is_read_only_words_with_a_bit_for_each_token(compiler):
    assert len(compiler.vocabulary) == VOCAB_SIZE
    matcher = compiler.regex("[XZ]")
    words = matcher.mask()
    assert (words.dtype, words.flags.writeable) == (np.int32, False)
    allowed = [each for each in range(VOCAB_SIZE) if words[each // 32] >> each % 32 & 1]
    assert allowed == [token("X"), token("Z")]
    assert list(filter(matcher.allows, range(VOCAB_SIZE))) == allowed


def test_a_copy_of_a_matcher_advances_alone(compiler):
    matcher = compiler.choice(["X", "YZ"])
    assert accepts(matcher.copy(), "X")
    assert not matcher.can_end()
    with pytest.raises(errors.GrammarError):
        matcher.advance(token("Z"))
    assert accepts(matcher, "YZ")


def test_arguments_keep_their_names(compiler):
    assert accepts(compiler.json_schema(schema={"type": "boolean"}), "true")
    assert accepts(compiler.regex(pattern="X+"), "XX")
    assert accepts(compiler.choice(strings=["X"]), "X")


def test_keywords_and_formats_are_still_enforced(compiler):
    formats = [({"format": name}, value, "<>") for name, value in FORMATS.items()]
    for schema, *values in KEYWORDS + formats:
        texts = [json.dumps(value, separators=(",", ":")) for value in values]
        allowed = [accepts(compiler.json_schema(schema), text) for text in texts]
        assert allowed == [True, False], schema


def test_schemas_are_read_with_the_librarys_defaults(compiler):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    assert accepts(compiler.json_schema(schema), '{"other":0,"n":1.0}')
    assert not accepts(compiler.json_schema(schema), '{"n":1.5}')


def test_limits_keep_their_fields_and_defaults(tiny_model):
    assert {name: getattr(Limits(), name) for name in LIMITS} == LIMITS
    limits = Limits(**LIMITS | {"source_bytes": 8})
    with pytest.raises(errors.GrammarError):
        GrammarCompiler.from_tokenizer(tokenizer=tiny_model, limits=limits).regex("X" * 9)


@pytest.mark.parametrize("values", [range(36_900), [f"v{n}" for n in range(95_700)]], ids=len)
def test_the_longest_enums_still_compile(compiler, values):
    matcher = compiler.json_schema({"enum": list(values)})
    assert accepts(matcher, json.dumps(values[-1]))
