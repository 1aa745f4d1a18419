"""Families of constraints that are small to write and costly to compile. Each grows with `n`."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from benchmarks.costly_grammars import GRAMMARS
from replique.core.constraints import (
    Choice,
    Concat,
    Constraint,
    Ebnf,
    Either,
    FreeText,
    JsonSchema,
    Regex,
)
from replique.proto.grammar_conversions import MAX_CONSTRAINT_PARTS

_SCRIPTS = ("Arabic", "Armenian", "Bengali", "Cyrillic", "Georgian", "Greek", "Han", "Hangul")


def _letter(index: int) -> str:
    return chr(0x20000 + index % 0x40000)


def _letters(n: int) -> str:
    return "".join(map(_letter, range(n)))


def _names(n: int, prefix: str = "k") -> list[str]:
    return [f"{prefix}{index}" for index in range(n)]


def _parts(n: int) -> int:
    """A pod refuses a message with more, before it compiles anything."""
    return min(n, MAX_CONSTRAINT_PARTS)


def _nest(text: str, template: str, n: int) -> str:
    for _ in range(min(n, 98)):
        text = template.replace("@", text)
    return text


def _wrap(schema: Any, wrap: Callable[[Any], Any], n: int) -> Any:
    for _ in range(min(n, 45)):
        schema = wrap(schema)
    return schema


def _each(keyword: str, values: Iterable[Any]) -> dict[str, Any]:
    return {"allOf": [{keyword: value} for value in values]}


def _many_times(schema: Any, n: int) -> dict[str, Any]:
    """`n` subschemas that each apply `schema` anew."""
    uses = [{"$ref": "#/$defs/a", "maxItems": index} for index in range(n)]
    return {"$defs": {"a": schema}, "prefixItems": uses}


def _under_cases(schema: Any) -> dict[str, Any]:
    """`schema` applied to each of 512 cases."""
    splits = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(9)]
    return {"type": "object", "allOf": [*splits, schema]}


PATTERNS: dict[str, Callable[[int], str]] = {
    "nested counts": lambda n: _nest("a", "(@){1,2}", n),
    "nested counts with a lookahead": lambda n: "(?=.*b)" + _nest("[ab]", "(@b?){1,3}", n),
    "nested optional counts": lambda n: _nest(r"\w", r"(@\s?){0,9}", n) + r"\b",
    "nested counts in alternatives": lambda n: "(?!b)" + _nest("a", "(@|b{2,5}){1,4}c?", n),
    "nested counts before counts": lambda n: _nest("a", "(@" + "b{0,2}" * 6 + "){1,2}", n),
    "nested counts after counts": lambda n: _nest("a", "(" + "a{0,3}b{0,2}" * 3 + "@){0,3}", n),
    "nested counts between counts": lambda n: "(?=.*b)" + _nest("a", "(t{0,9}@t{0,9}){0,200}", n),
    "nested counts of words": lambda n: _nest("a", r"(@|\w{1,200}){1,200}\s{0,2}", n),
    "nested exact counts": lambda n: r"\b" + _nest("a?b", "(@){2}", n),
    "nested huge counts": lambda n: _nest("a", "(@b){9999999999}", n),
    "nested counts on a long body": lambda n: _nest("a?" * n + "b", "(@c?){1,2}", 80) + r"\b",
    "nested alternatives": lambda n: _nest("|".join(_names(n)), "(b|@)", 98),
    "nested lookaheads": lambda n: _nest("a", "(?=.@|b)(?!c)", n) + ".*",
    "nested lookbehinds": lambda n: ".*" + _nest("a", "(?<=@.|bb)", n),
    "adjacent counts": lambda n: "(?!b)" + "a{0,3}" * n,
    "overlapping counts": lambda n: rf"(?!.*b)(\S{{2,9}}\s*){{{n}}}",
    "counts with gaps": lambda n: f"(?!b)(a|aaa|a{{9}}){{{n}}}",
    "optional parts": lambda n: r"\b" + "".join(f"{each}?" for each in _letters(n)),
    "lookaheads": lambda n: "".join(f"(?=.*{each})" for each in _letters(n)) + ".*",
    "optional lookaheads": lambda n: "".join(f"(?:(?!{each}a)|b)" for each in _letters(n)) + ".*",
    "equal lookaheads": lambda n: "".join(f"(?!a{index})" for index in range(n)) + ".*",
    "lookbehinds": lambda n: ".*" + "".join(f"(?<!a{index})" for index in range(n)),
    "a long lookbehind": lambda n: f".*(?<=a.{{{n}}})",
    "word boundaries": lambda n: r"\w\b\W" * n,
    "distinct letters": _letters,
    "distinct letters with a lookahead": lambda n: "(?!a)" + _letters(n),
    "distinct alternatives": lambda n: "(" + "|".join(_letters(n)) + ")*(?!a)",
    "distinct ranges": lambda n: "(?!a)" + "".join(f"[ -{each}]" for each in _letters(n)),
    "distinct negations": lambda n: "".join(f"[^{each}]" for each in _letters(n)),
    "a large class": lambda n: "[" + _letters(2 * n)[::2] + "]",
    "large classes": lambda n: "".join(rf"[\w{each}]" for each in _letters(n)),
    "letters in any case": lambda n: "(?i)" + _letters(n),
    "cased letters in any case": lambda n: "(?i)" + "".join(chr(256 + n % 999) for n in range(n)),
    "ranges in any case": lambda n: "(?i)" + "".join(f"[ -{each}]" for each in _letters(n)),
    "properties": lambda n: "".join(
        rf"\p{{{' ' * (index // 8 % 60)}{_SCRIPTS[index % 8]}}}" for index in range(n)
    ),
    "properties in any case": lambda n: "(?i)" + r"\p{L}\P{Lu}" * n,
    "comments": lambda n: "(?#)" * n + "(",
    "verbose whitespace": lambda n: "(?x)" + " " * n + "#\n" * n + "(",
    "empty groups": lambda n: "()" * n,
}

SCHEMAS: dict[str, Callable[[int], Any]] = {
    "unread arrays": lambda n: {"default": [[]] * n},
    "unread objects": lambda n: {"default": [{}] * n},
    "unread numbers": lambda n: {"default": [0.5] * n},
    "unread long numbers": lambda n: {"default": [10**4000] * (n // 1000)},
    "keys": lambda n: {"properties": dict.fromkeys(_names(n), True)},
    "bounded keys": lambda n: {"properties": {str(key): {"maximum": key} for key in range(n)}},
    "long keys": lambda n: {"properties": {"a" * n + each: True for each in "ab"}},
    "required keys": lambda n: {"required": _names(n), "minProperties": n + 2},
    "keys one at a time": lambda n: _each("required", ([name] for name in _names(n))),
    "keys that must be missing": lambda n: {"not": {"required": _names(n)}},
    "keys that must fail": lambda n: {
        "required": _names(n),
        "not": {"properties": {name: {"type": "null"} for name in _names(n)}},
    },
    "keys under many cases": lambda n: _under_cases({"required": _names(n)}),
    "clauses under many cases": lambda n: _under_cases(
        {"patternProperties": dict.fromkeys(_names(n), False)}
    ),
    "conditions on one key": lambda n: _each(
        "properties", ({"a": {"maximum": n}} for n in range(n))
    ),
    "conditions on items": lambda n: _each("items", ({"maximum": n} for n in range(n))),
    "tagged arms": lambda n: {
        "discriminator": {"propertyName": "tag"},
        "oneOf": [{"$ref": f"#/$defs/{name}"} for name in _names(n)],
        "$defs": {name: {"required": [name]} for name in _names(n)},
    },
    "types in Python": lambda n: _many_times({"type": ["list[" * 30 + "int" + "]" * 30] * 30}, n),
    "dependencies": lambda n: {"dependentRequired": {name: [] for name in _names(n)}},
    "key patterns": lambda n: {"patternProperties": {f"^{each}$": False for each in _names(n)}},
    "overlapping key patterns": lambda n: {"patternProperties": dict.fromkeys(_names(n), True)},
    "key names": lambda n: {"propertyNames": {"enum": _names(n)}},
    "key names and keys": lambda n: {
        "propertyNames": {"anyOf": [{"minLength": 9, "maxLength": 9 + n} for n in range(900)]},
        "properties": dict.fromkeys(_names(n), True),
    },
    "closed objects": lambda n: _each("additionalProperties", ({"maximum": n} for n in range(n))),
    "keys that must exist": lambda n: {
        "properties": dict.fromkeys(_names(n), True),
        **_each("not", ({"additionalProperties": {"maximum": n}} for n in range(300))),
    },
    "unevaluated keys": lambda n: {
        **_each("properties", ({name: True} for name in _names(n))),
        "unevaluatedProperties": False,
    },
    "strings": lambda n: {"enum": _names(n)},
    "numbers": lambda n: {"enum": [index + 0.5 for index in range(n)]},
    "huge numbers": lambda n: {"enum": [1e300 + index * 1e290 for index in range(n)]},
    "constant arrays": lambda n: {"enum": [[index] for index in range(n)]},
    "a deep constant": lambda n: {"const": _wrap([0] * n, lambda inner: [inner], 30)},
    "excluded strings": lambda n: {"not": {"enum": _names(n)}},
    "strings excluded one at a time": lambda n: _each("not", ({"const": x} for x in _names(n))),
    "excluded numbers": lambda n: {"not": {"enum": list(range(n))}},
    "strings narrowed often": lambda n: {"enum": _names(9 * n), **_each("minLength", [1] * n)},
    "numbers narrowed often": lambda n: {
        "enum": [-index - 0.5 for index in range(n)] + [10**9],
        **_each("minimum", range(n)),
    },
    "a long constant used often": lambda n: _many_times({"const": "a" * 10**6}, n),
    "strings used often": lambda n: _many_times({"enum": _names(20_000)}, n),
    "types used often": lambda n: _many_times({"type": ["null"] * 100_000}, n),
    "annotations used often": lambda n: _many_times(dict.fromkeys(_names(50_000), 0), n),
    "a long pattern used often": lambda n: _many_times({"pattern": "(?#" + "a" * 10**6 + ")"}, n),
    "a long reference used often": lambda n: (
        _many_times({"$ref": "#/$defs/a" + "%20" * 10**5}, n)
        | {"$defs": {"a": {"$ref": "#/$defs/b" + "%20" * 10**5}, "b" + " " * 10**5: {"minimum": 0}}}
    ),
    "a long id": lambda n: {
        "$id": "https://example.com/" + "a/" * 10**5,
        "prefixItems": [{"$id": name, "$ref": name + "#/a", "a": {}} for name in _names(n)],
    },
    "a long pattern with many lengths": lambda n: {
        "pattern": "(?#" + "a" * 10**6 + ")",
        "anyOf": [{"minLength": index} for index in range(n)],
    },
    "patterns": lambda n: _each("pattern", _names(n)),
    "a minimum length": lambda n: {"pattern": f"^({_letters(300)}|a{{7}})*$", "minLength": n},
    "formats": lambda n: {"anyOf": [{"format": "uri", "minLength": 9 + n} for n in range(n)]},
    "steps": lambda n: _each("multipleOf", (index + 1e-9 for index in range(n))),
    "avoided steps": lambda n: {
        "type": "integer",
        **_each("not", ({"multipleOf": index + 2} for index in range(n))),
    },
    "tiny ranges": lambda n: {
        "anyOf": [{"minimum": (n + 1) * 1e-300, "maximum": (n + 2) * 1e-300} for n in range(n)]
    },
    "huge ranges": lambda n: {
        "anyOf": [{"minimum": (n + 1) * 1e300, "multipleOf": 7} for n in range(n)]
    },
    "alternatives": lambda n: {"anyOf": [{}] * n},
    "alternatives under many cases": lambda n: _under_cases({"anyOf": [True] * n}),
    "exclusive alternatives": lambda n: {"oneOf": [{"required": [x]} for x in _names(n)]},
    "exclusive constants": lambda n: {"oneOf": [{"const": name} for name in _names(n)]},
    "exclusive alternatives that must fail": lambda n: {"not": {"oneOf": [False] * n}},
    "nested negations": lambda n: _wrap(
        {}, lambda x: {"oneOf": [{"items": x}, {"not": {}}, {}]}, n
    ),
    "doubling references": lambda n: {
        "$defs": {
            str(level): {"allOf": [{"$ref": f"#/$defs/{level + 1}"}] * 2}
            for level in range(min(n, 40))
        }
        | {str(min(n, 40)): {"minimum": 0}},
        "$ref": "#/$defs/0",
    },
    "a prefix": lambda n: {"prefixItems": [True] * n},
    "a prefix narrowed often": lambda n: {"prefixItems": [True] * n, **_each("items", [True] * n)},
    "contains": lambda n: _each("contains", ({"const": index} for index in range(n))),
    "contains with counts": lambda n: {"contains": {"const": 1}, "minContains": n, "maxItems": n},
    "unique integers": lambda n: _many_times(
        {"items": {"type": "integer", "minimum": 0, "maximum": 4000}, "uniqueItems": True}, n
    ),
    "unique strings": lambda n: {
        "items": {"type": "string", "pattern": "^a*$"},
        "uniqueItems": True,
        "minItems": n,
    },
}

COMPOSITIONS: dict[str, Callable[[int], Constraint]] = {
    "choices": lambda n: Choice(tuple(_names(n))),
    "empty choices": lambda n: Choice(("",) * n),
    "long choices": lambda n: Choice(("a" * n, "a" * n + "b")),
    "empty parts": lambda n: Concat((Concat(()),) * _parts(n)),
    "equal patterns": lambda n: Either((Regex("a"),) * _parts(n)),
    "equal schemas": lambda n: Concat((JsonSchema("{}"),) * _parts(n)),
    "distinct schemas": lambda n: Either(tuple(JsonSchema("{}", x) for x in _names(_parts(n)))),
    "costly tools": lambda n: Either(
        tuple(
            _as_schema(SCHEMAS["patterns" if index else "bounded keys"], relax=True)(2000 + index)
            for index in range(min(n, 40))
        )
    ),
    "a long trigger": lambda n: FreeText("a" * n, Choice(("b",))),
    "a varied trigger": lambda n: FreeText(_letters(n), Choice(("b",))),
}


def _as_schema(make: Callable[[int], Any], **options: bool) -> Callable[[int], Constraint]:
    def constraint(n: int) -> Constraint:
        return JsonSchema(json.dumps(make(n), ensure_ascii=False, separators=(",", ":")), **options)

    return constraint


def _as_regex(make: Callable[[int], str]) -> Callable[[int], Constraint]:
    return lambda n: Regex(make(n))


def _as_grammar(make: Callable[[int], str]) -> Callable[[int], Constraint]:
    return lambda n: Ebnf(make(n))


FAMILIES: dict[str, Callable[[int], Constraint]] = {
    **{f"regex: {name}": _as_regex(make) for name, make in PATTERNS.items()},
    **{f"schema: {name}": _as_schema(make) for name, make in SCHEMAS.items()},
    **{
        f"tool: {name}": _as_schema(make, relax=True, any_key_order=True)
        for name, make in SCHEMAS.items()
    },
    **{f"grammar: {name}": _as_grammar(make) for name, make in GRAMMARS.items()},
    **COMPOSITIONS,
}
