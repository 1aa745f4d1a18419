"""With `relax`, a keyword that cannot be enforced is left out alone, and a warning names it."""

import copy
import gc
import json
import random

import pytest

from replique.core.constraints import Either, GrammarSpec
from replique.errors import GrammarError
from replique.grammar_service.compiler import GrammarCompiler, Limits
from tests.support.grammars import (
    VOCABULARY,
    Validator,
    accepts,
    compiler,
    expected,
    finished,
    random_schema,
    random_value,
    seeds,
    spec_of,
    spoil,
    subschemas,
    walk,
)

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
BACKREFERENCE = {"pattern": r"(a)\1"}
DEPENDENCIES = {"dependentRequired": {f"a{n}": [f"b{n}"] for n in range(40)}}
EXPLOSIVE = STRING | {"pattern": "^(?!.*b.{30}$)(a|b)*a(a|b){30}$", "maxLength": 3}


def tool(a, **more):
    return {"type": "object", "properties": {"a": a, "n": INTEGER}, "required": ["a"], **more}


def paths(matcher):
    return [warning.partition(": is not enforced (")[0] for warning in matcher.grammar.warnings]


@pytest.mark.parametrize(
    ("a", "path", "good", "bad"),
    [
        (STRING | BACKREFERENCE | {"maxLength": 2}, ".pattern", ['"x"'], ['"xyz"']),
        (BACKREFERENCE | {"format": "ipv4"}, ".pattern", ['"1.2.3.4"'], ['"aa"']),
        (STRING | {"not": BACKREFERENCE}, ".not.pattern", ['"x"'], ["1"]),
        ({"oneOf": [STRING | BACKREFERENCE, {"const": "x"}]}, ".oneOf[0].pattern", ['"x"'], ["1"]),
        (STRING | {"format": "date-time", "pattern": r"^\d{4}$"}, ".format", ['"2024"'], ['"x"']),
        (STRING | {"format": "uuid", "maxLength": 2}, ".format", ['"x"'], ['"xyz"']),
        ({"format": "uri", "enum": ["x", "y"]}, ".format", ['"x"'], ['"z"']),
        ({"items": {"type": "object"}, "uniqueItems": True}, ".uniqueItems", ["[{},{}]"], ["[1]"]),
        ({"not": {"uniqueItems": True}}, ".not.uniqueItems", ["[1,1]"], ["1"]),
        ({"$ref": "https://example.com/a.json"}, ".$ref", ["1"], []),
        (INTEGER | {"$ref": "#/$defs/none"}, ".$ref", ["1"], ['""']),
        (INTEGER | {"$ref": "#/properties/a"}, ".$ref", ["1"], ['""']),
        ({"type": "text", "maxLength": 1}, ".type", ['"x"', "1"], ['"xy"']),
        (INTEGER | {"minimum": "low", "maximum": 3}, ".minimum", ["-9"], ["4"]),
        ("string", "", ["1"], []),
        ({"patternProperties": {"[": INTEGER}}, ".patternProperties.[", ['{"x":1}'], []),
        (STRING | {"enum": []}, ".enum", ['"x"'], ["1"]),
        (INTEGER | {"multipleOf": 2, "minimum": 3, "maximum": 1}, ".minimum", ["0"], ["1", "2"]),
        ({"type": "array", "minItems": 1, "items": {"$ref": "#"}}, ".minItems", ["[]"], ["[1]"]),
        ({"contains": {"const": 1}, "maxItems": 10**9}, ".contains", ["[2]"], []),
        ({"type": "object", **DEPENDENCIES}, ".dependentRequired", ['{"a1":1}'], ["1"]),
        (EXPLOSIVE, ".pattern", ['"x"'], ['"xyzw"']),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_keyword_is_relaxed_and_the_rest_still_hold(a, path, good, bad):
    with pytest.raises(GrammarError, match=r"^schema\.properties\.a"):
        compiler().compile(spec_of(tool(a)))
    matcher = compiler().compile(spec_of(tool(a), relax=True))
    assert paths(matcher) == [f"schema.properties.a{path}"]
    assert {text: accepts(matcher, f'{{"a":{text}}}') for text in good + bad} == expected(good, bad)
    assert not accepts(matcher, f'{{"a":{good[0]},"n":""}}')
    assert not accepts(matcher, '{"n":1}')


def test_a_contradicted_format_is_relaxed_only_where_it_is_contradicted():
    day = {"$ref": "#/$defs/day"}
    properties = {"a": day | {"pattern": "^x$"}, "b": day, "c": day | {"pattern": "^2"}}
    schema = {"properties": properties, "$defs": {"day": STRING | {"format": "date"}}}
    matcher = compiler().compile(spec_of(schema, relax=True))
    assert paths(matcher) == ["schema.$defs.day.format"]
    assert accepts(matcher, '{"a":"x","b":"2024-01-01","c":"2024-01-01"}')
    assert not accepts(matcher, '{"b":"x"}')
    assert not accepts(matcher, '{"c":"2"}')


MINUTES = STRING | {"format": "time", "pattern": r"^\d\d:\d\d$"}


@pytest.mark.parametrize(
    ("a", "path", "good", "bad"),
    [
        ({"anyOf": [MINUTES, {"const": "now"}]}, "anyOf[0]", '"09:30"', '"9"'),
        ({"oneOf": [STRING | {"format": "ipv4"}, MINUTES]}, "oneOf[1]", '"09:30"', '"1.2"'),
        ({"items": MINUTES, "uniqueItems": True}, "items", '["09:30"]', '["09:30","09:30"]'),
    ],
)
def test_a_format_gives_way_to_its_pattern_inside_a_union_or_a_set(a, path, good, bad):
    matcher = compiler().compile(spec_of(tool(a), relax=True))
    assert paths(matcher) == [f"schema.properties.a.{path}.format"]
    assert accepts(matcher, f'{{"a":{good}}}')
    assert not accepts(matcher, f'{{"a":{bad}}}')


def test_a_one_of_with_too_many_cases_keeps_its_arms():
    arms = [{"properties": {f"{name}{n}": STRING for n in range(4)}} for name in "abcdefgh"]
    schema = tool({"anyOf": [{"type": "object", "oneOf": arms}, {"type": "null"}]})
    matcher = compiler().compile(spec_of(schema, relax=True, listed_keys_only=True))
    assert paths(matcher) == ["schema.properties.a.anyOf[0].oneOf"]
    assert accepts(matcher, '{"a":{"h0":""}}')
    assert not accepts(matcher, '{"a":{"a0":"","h0":""}}')


def test_a_schema_that_is_too_large_as_a_whole_keeps_its_type():
    schema = tool({"enum": list(range(60_000))})
    matcher = compiler().compile(spec_of(schema, relax=True))
    assert paths(matcher) == ["schema"]
    assert (accepts(matcher, '{"a":1}'), accepts(matcher, "[]")) == (True, False)


def test_costly_tools_leave_work_for_the_others():
    schemas = [tool(EXPLOSIVE)] * 20 + [tool(STRING | {"format": "uri"}, required=["a", "n"])] * 30
    options = [
        spec_of(schema, field=f"tools[{index}]", relax=True).constraint
        for index, schema in enumerate(schemas)
    ]
    matcher = compiler().compile(GrammarSpec(Either(tuple(options))))
    assert paths(matcher) == [f"tools[{index}].properties.a.pattern" for index in range(20)]


def test_a_pods_limits_may_refuse_but_never_decide_what_is_relaxed():
    generous = GrammarCompiler(VOCABULARY, Limits(alternatives=10**6, compile_work=10**7))
    spec = spec_of(tool(DEPENDENCIES), relax=True)
    assert (
        generous.compile(spec).grammar.warnings == compiler().compile(spec).grammar.warnings != ()
    )
    for name in ("alternatives", "compile_work"):
        with pytest.raises(GrammarError, match=f"grammar limit {name} "):
            GrammarCompiler(VOCABULARY, Limits(**{name: 100})).compile(spec)


def test_warnings_are_bounded():
    properties = {f"{number}{'k' * 600}": {"minimum": "low"} for number in range(1100)}
    warnings = compiler().compile(spec_of({"properties": properties}, relax=True)).grammar.warnings
    assert len(warnings) == 1001
    assert max(map(len, warnings)) < 600
    assert "more are not enforced" in warnings[-1]


@pytest.mark.parametrize("a", [INTEGER, BACKREFERENCE, {"enum": []}, DEPENDENCIES])
def test_compiling_leaves_nothing_for_the_garbage_collector(a):
    """A pod freezes whatever survives one collection, so a cycle would leak."""
    warm = compiler()
    gc.collect()
    gc.disable()
    try:
        warm.compile(spec_of(tool(a, title="new"), relax=True))
        assert gc.collect() == 0
    finally:
        gc.enable()


ODD = [
    BACKREFERENCE,
    {"$ref": "https://example.com/a.json"},
    {"minLength": -1},
    {"maximum": "9"},
    {"type": "text"},
    {"required": 1},
    {"uniqueItems": "yes"},
    {"anyOf": {}},
]


@seeds(120, 5000)
def test_an_odd_keyword_anywhere_is_the_only_warning_and_costs_no_valid_value(seeds):
    warned = 0
    for seed in seeds:
        rng = random.Random(seed)
        odd = copy.deepcopy(clean := random_schema(rng))
        try:
            reference = compiler().compile(spec_of(clean))
        except GrammarError:
            continue
        assert not compiler().compile(spec_of(clean, relax=True)).grammar.warnings, seed
        path, subschema = rng.choice(list(subschemas(odd)))
        extra = rng.choice([each for each in ODD if not each.keys() & subschema.keys()])
        subschema |= extra
        matcher = compiler().compile(spec_of(odd, relax=True))
        is_negated = any(
            word in json.dumps(clean) for word in ('"not"', '"if"', "oneOf", "ontains")
        )
        if not is_negated:  # There the keyword's failure is one more way to pass.
            assert set(paths(matcher)) <= {f"{path}.{name}" for name in extra}, seed
            assert Validator(clean).is_valid(json.loads(finished(odd, rng, relax=True))), seed
        warned += bool(matcher.grammar.warnings)
        for text in (json.dumps(random_value(rng), ensure_ascii=False) for _ in range(8)):
            assert accepts(matcher, text) or not accepts(reference, text), (seed, text)
    assert warned > len(seeds) / 3


@seeds(200, 5000)
def test_no_spoiled_tool_is_refused(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        schema = tool(spoil(spoil(random_schema(rng, 2), rng), rng))
        matcher = compiler().compile(spec_of(schema, relax=True, any_key_order=True))
        assert all(path.startswith("schema") for path in paths(matcher)), seed
        assert list(walk(matcher, rng, 8))[-1].startswith(b"{"), seed
