"""A vocabulary of awkward tokens, ways to walk a matcher, and random inputs for both parsers."""

import functools
import json
import re
from fractions import Fraction

import jsonschema
import numpy as np
import pytest

from replique.core.constraints import GrammarSpec, JsonSchema
from replique.core.vocabulary import Vocabulary
from replique.errors import GrammarError
from replique.grammar_service.compiler import GrammarCompiler

_WORDS = r"""
    {" ": ":" ":{" ":[ "," ", "} "] "}]} }] }, ], ]] [[ [{" [" {} [] "" "": a" a": b":1,"b" "a":
    ab abc aa ba bbb aaaaaaa ","a", ","a","a" ",""] ":0,"a": ":0,"": ":"","" c"," x" 10 12 00 0.5
    1, 1] 0} .0 -1 e1 25,2 true true, tru null] false} ,null \" \\ \n \u00 \u001f a\ \ud83d 日
    日本 é é" aé 😀 <t ol> ol>{ a<tool>
"""
_BLANKS = ["  ", "\n ", " " * 9, ' "', ", ", ': "', " }", '", "', "a b"]
_BROKEN = [
    b"\xe6\x97",
    b"\xa5\xe6",
    b'\xa9"',
    b"a\xc3",
    b"\xed\xa0",
    b"\xf0\x9f",
    b"\xc0\x80",
    b"a",
]
_TEXTS = [
    *(bytes([byte]) for byte in range(256)),
    *map(str.encode, _WORDS.split() + _BLANKS),
    *_BROKEN,
]
CONTROL, END, OTHER_END = range(len(_TEXTS), len(_TEXTS) + 3)
VOCABULARY = Vocabulary((*_TEXTS, *[b""] * 9), eos_token_ids=(END, OTHER_END))


@functools.cache
def compiler():
    return GrammarCompiler(VOCABULARY)


def spec_of(schema, finish_within=None, **options):
    return GrammarSpec(JsonSchema(json.dumps(schema), **options), finish_within)


def seeds(quick, slow):
    """A quick run, and a long one from another seed."""
    long = pytest.param(range(10_000, 10_000 + slow), marks=pytest.mark.slow, id="long")
    return pytest.mark.parametrize("seeds", [pytest.param(range(quick), id="quick"), long])


def is_exact(schema):
    """False where docs/grammar.md says that valid values may be left out."""
    source = json.dumps(schema)
    negates = re.search('"(not|if|oneOf|maxContains)"', source)
    return not (negates and re.search("additionalProp|patternProp|propertyNames|uneval", source))


def allowed(matcher):
    bits = np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")
    return np.flatnonzero(bits).tolist()


def accepts(matcher, text):
    """Whether the masks let `text` through, a byte at a time, and then an end token."""
    matcher = matcher.copy()
    for token in [*text.encode(), END] if isinstance(text, str) else [*text, END]:
        if not matcher.mask()[token >> 5] >> (token & 31) & 1:
            return False
        matcher.advance(token)
    return True


def verdicts(schema, texts, **options):
    matcher = compiler().compile(spec_of(schema, **options))
    return {text: accepts(matcher, text) for text in texts}


def expected(good, bad):
    return dict.fromkeys(good, True) | dict.fromkeys(bad, False)


def finished(schema, rng, spare=30, **options):
    """The text of one random walk, steered to its end."""
    spec = spec_of(schema, **options)
    limit = fewest_tokens(spec.constraint) + spare
    matcher = compiler().compile(GrammarSpec(spec.constraint, limit))
    return list(walk(matcher, rng, limit + 1))[-1].decode()


def subschemas(schema, path="schema"):
    """Each subschema of a `random_schema` that is an object, with its path."""
    if not isinstance(schema, dict):
        return
    yield path, schema
    for name, value in schema.items():
        if name in ("properties", "patternProperties", "dependentSchemas"):
            for key, inner in value.items():
                yield from subschemas(inner, f"{path}.{name}.{key}")
        elif name in ("allOf", "anyOf", "oneOf", "prefixItems"):
            for index, inner in enumerate(value):
                yield from subschemas(inner, f"{path}.{name}[{index}]")
        elif name not in ("const", "dependentRequired"):
            yield from subschemas(value, f"{path}.{name}")


def tokens_by_trial(matcher):
    """Every token that the matcher can take, found without a mask."""
    found = []
    for token in range(len(VOCABULARY)):
        try:
            matcher.copy().advance(token)
        except GrammarError:
            continue
        found.append(token)
    return found


def pick(tokens, rng):
    """Evenly, strings would never close and long tokens would hardly come up."""
    favoured = rng.choice([_is_long, _is_long, _is_syntax, _is_syntax, bool])
    return rng.choice([token for token in tokens if favoured(token)] or tokens)


def _is_long(token):
    return token >= 256


def _is_syntax(token):
    return token in (END, *b'",:[]{}abc01')


def walk(matcher, rng, length):
    """Yields the text so far before each token. Returns at an end token, or after `length`."""
    text = b""
    for _ in range(length):
        yield text
        tokens = allowed(matcher)
        assert tokens, f"a dead end after {text}"
        if (token := pick(tokens, rng)) in (END, OTHER_END):
            return
        matcher.advance(token)
        text += VOCABULARY.tokens[token]


def fewest_tokens(constraint):
    """The limit that a refusal of too small a one asks for."""
    try:
        compiler().compile(GrammarSpec(constraint, finish_within=0))
    except GrammarError as error:
        if error.field != "finish_within":
            raise
        return int(re.search(r"at least (\d+)", error.reason)[1])
    raise AssertionError("nothing fits in no tokens")


def _multiple_of(validator, step, value, _):
    """jsonschema's own divides doubles, and so finds that 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


Validator = jsonschema.validators.extend(
    jsonschema.Draft202012Validator, {"multipleOf": _multiple_of}
)

_NAMES = ["a", "b", "ab", "", "é", 'x"']
_SCALARS = [
    None,
    True,
    False,
    0,
    1,
    2,
    10,
    -1,
    0.5,
    2.5,
    1.0,
    "",
    "a",
    "ab",
    "b",
    "é",
    "a\n",
    "abc",
]
_KEY_PATTERNS = ["^a", "b", "^[ab]{1,2}$", "^..$", "é$", "^(a|b+)$", "^[^b]*$"]
_TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]


def random_value(rng, depth=2):
    kind = rng.random() if depth else 1
    if kind < 0.25:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind < 0.55:
        return {name: random_value(rng, depth - 1) for name in rng.sample(_NAMES, rng.randrange(4))}
    return rng.choice(_SCALARS)


def random_schema(rng, depth=3, nested=False):
    if nested and rng.random() < 0.1:
        return rng.choice([True, True, False, {"$ref": "#"}])

    def inner():
        return random_schema(rng, depth - 1, nested=True)

    def same():
        return random_schema(rng, depth - 1, nested=False)

    def names():
        return rng.sample(_NAMES, rng.randint(1, 3))

    def count():
        return rng.randrange(4)

    def number():
        return rng.choice([-1, 0, 0.5, 1, 2, 10, 12.25])

    groups = {
        "string": {
            "minLength": count,
            "maxLength": count,
            "pattern": lambda: rng.choice(_KEY_PATTERNS),
        },
        "number": {
            **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], number),
            "multipleOf": lambda: rng.choice([0.5, 2, 3, 0.25]),
        },
        "any": {
            "type": lambda: rng.sample(_TYPES, rng.randint(1, 3)),
            "enum": lambda: [random_value(rng, 1) for _ in range(rng.randint(1, 5))],
            "const": lambda: random_value(rng),
        },
    }
    if depth:
        groups["array"] = {
            **dict.fromkeys(["items", "contains", "unevaluatedItems"], inner),
            **dict.fromkeys(["minItems", "maxItems", "minContains", "maxContains"], count),
            "prefixItems": lambda: [inner() for _ in range(rng.randint(1, 2))],
            "uniqueItems": lambda: True,
        }
        groups["object"] = {
            **dict.fromkeys(["additionalProperties", "unevaluatedProperties"], inner),
            **dict.fromkeys(["minProperties", "maxProperties"], count),
            "properties": lambda: {name: inner() for name in names()},
            "required": names,
            "patternProperties": lambda: {each: inner() for each in rng.sample(_KEY_PATTERNS, 2)},
            "propertyNames": lambda: random_schema(rng, 0),
            "dependentRequired": lambda: {rng.choice(_NAMES): names()},
            "dependentSchemas": lambda: {rng.choice(_NAMES): same()},
        }
        groups["logic"] = {
            **dict.fromkeys(["not", "if", "then", "else"], same),
            **dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [same(), same()]),
        }
    kind = rng.choice([*groups, *["object", "array", "logic"] * bool(depth)])
    chosen = rng.sample(list(groups[kind]), rng.randint(1, 2 if kind == "any" else 3))
    schema = {name: groups[kind][name]() for name in chosen}
    if kind in _TYPES and rng.random() < 0.7:
        schema["type"] = kind
    if "uniqueItems" in schema:
        schema["items"] = {**random_schema(rng, 0), "type": ["string", "integer", "null"]}
    if depth and rng.random() < 0.15:
        schema[rng.choice(["anyOf", "oneOf", "allOf"])] = [same(), same()]
    return schema


def spoil(value, rng):
    """Put something arbitrary in one place."""
    if not (isinstance(value, dict | list) and value and rng.random() < 0.8):
        odd = [1e308, -1e308, 5e-324, 10**400, 2**70, -3, "\ud800", "#/", "#/%", "//[", {"$ref": 1}]
        return rng.choice([random_value(rng), rng.choice(odd), {"$ref": rng.choice(odd)}])
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = spoil(value[key], rng)
    if isinstance(value, dict) and rng.random() < 0.1:
        names = ["$id", "$ref", "$schema", "format", "items", "dependencies", "enum", "\ud800"]
        value[rng.choice(names)] = value.pop(key)
    return value


def random_pattern(rng, depth=3, assertions=True):
    """Without `assertions`, only syntax that interegular reads correctly."""
    if not depth or rng.random() < 0.2:
        atoms = ["a", "b", "c", "ab", "[ab]", "[^a]", ".", "[a-c0]", "é", "日"]
        others = [
            "^",
            "$",
            r"\b",
            r"\d",
            r"\w*",
            ".*",
            "(?s:.*)",
            r"\S",
            "(?i:A)",
            "(?<=a)",
            "(?<![ab])",
            '"',
            r"\n",
        ]
        return rng.choice(atoms * 2 + others * assertions)
    first, second = (random_pattern(rng, depth - 1, assertions) for _ in range(2))
    count = rng.choice(["*", "+", "?", "{2}", "{0,3}", "{2,}", "{1,2}", *["{3,20}"] * assertions])
    forms = [f"{first}{second}"] * 2 + [f"(?:{first}|{second})", f"({first}){count}{second}"]
    forms += [f"(?{rng.choice('=!!')}{first}){second}.?"] * (assertions and rng.random() < 0.5)
    return rng.choice([*forms, f"(?:{first}){count}"])
