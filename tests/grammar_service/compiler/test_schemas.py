"""What each keyword lets through, and how a schema is refused."""

import json
from pathlib import Path

import pytest

from replique.errors import GrammarError
from tests.support.grammars import compiler, expected, verdicts

SHARED = Path(__file__).parents[4] / "shared" / "grammar"
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
EMPTY = {"type": "object", "properties": {}}
PAIR = {"type": "object", "properties": {"a": INTEGER, "b": STRING}, "required": ["b"]}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (PAIR, ['{"b":""}', '{"a":1,"b":"","c":[]}'], ['{"b":"","a":1}', '{"b":"","b":1}', "{}"]),
        ({}, ["[" + " " * 16 + "]", '{ "a"\t:\n1 ,"b":2\r}'], ["[" + " " * 17 + "]", " 1", "1 "]),
        ({"type": "number"}, ["-0.5", "1e-07", "9" * 32], ["01", "1.", "9" * 33, "1e999", "+1"]),
        (INTEGER, ["1", "1.0", "-20.00"], ["1.5", "1.", "-"]),
        (DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True} | INTEGER, ["2"], ["1", "2.0"]),
        ({"exclusiveMaximum": 0.3}, ["0.2999"], ["0.3", "0.29999999999999999999"]),
        ({"multipleOf": 0.01}, ["19.99", "-3"], ["1.005"]),
        ({"maximum": 2**63 - 1, "minimum": 2**63 - 2}, [str(2**63 - 1)], [str(2**63)]),
        (STRING, [r'"\ud83d\ude00\/"', '"\x7f"'], [r'"\ud83d"', r'"\x"', '"\n"']),
        ({"minLength": 2, "maxLength": 2}, ['"😀é"', r'"\ud83d\ude00\n"'], ['"😀"', '"abc"']),
        ({"pattern": "b+c", "maxLength": 3}, ['"abc"', '"bc\\""'], ['"abbc"', '"ac"']),
        ({"pattern": r"^\d$"}, ['"7"'], ['"٣"', '"7\\n"']),
        ({"not": {"pattern": r"^\d$"}}, ['"x"'], ['"7"', '"٣"', '"7\\n"']),
        ({"minProperties": 2}, ['{"a":1,"b":1}'], ['{"a":1,"a":1}', r'{"a":1,"\u0061":1}']),
        (
            {"minProperties": 10**9, "minItems": 10**9, "minLength": 10**9},
            ["1"],
            ["{}", "[]", '""'],
        ),
        ({"items": STRING, "uniqueItems": True}, ['["a","ab",""]'], ['["a","b","a"]']),
        ({"items": {"enum": [1, [1]]}, "uniqueItems": True}, ["[[1],1]"], ["[1,1.0]", "[[1],[1]]"]),
        ({"items": [INTEGER], "additionalItems": False} | DRAFT_4, ["[1]"], ["[1,2]", '[""]']),
        ({"dependencies": {"a": ["b"], "c": {"maxProperties": 1}}}, ['{"c":1}'], ['{"a":1}']),
        ({"$ref": "#x", "$defs": {"y": {"$anchor": "x", "const": 1}}}, ["1"], ["2"]),
        (DRAFT_4 | {"$ref": "#x", "definitions": {"y": {"id": "#x"} | STRING}}, ['""'], ["2"]),
        ({"format": "colour", "x-note": 1, "title": 7}, ['"a"'], []),
    ],
)
def test_keyword_is_enforced(schema, good, bad):
    assert verdicts(schema, good + bad) == expected(good, bad)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (PAIR, ['{"a":1,"b":""}'], ['{"b":"","c":1}', '{"a":1.0,"b":""}']),
        (PAIR | {"required": ["c"]}, ['{"a":1,"c":[]}'], ['{"c":1,"d":1}']),
        (PAIR | {"additionalProperties": True}, ['{"b":"","c":1}'], []),
        (PAIR | {"patternProperties": {"^x": {}}}, ['{"b":"","x":1}'], ['{"b":"","y":1}']),
        (PAIR | {"minProperties": 3}, ['{"a":1,"b":"","c":1}'], ['{"a":1,"b":""}']),
        ({"type": "object"}, ['{"c":1.0}'], []),
        (EMPTY, ["{}"], ['{"c":1}']),
        ({"$ref": "#/$defs/a", "$defs": {"a": EMPTY}}, ["{}"], ['{"c":1}']),
        ({"properties": {"a": EMPTY}}, ['{"a":{}}', '{"a":{"c":{"d":1}}}'], ['{"a":1}']),
        ({"items": {"anyOf": [EMPTY | {"required": ["c"]}]}}, ['[{"c":1,"d":1}]'], ['[{"d":1}]']),
        ({"items": EMPTY | {"additionalProperties": False}}, ["[{}]"], ['[{"c":1}]']),
    ],
)
def test_the_server_writes_listed_keys_and_plain_integers(schema, good, bad):
    found = verdicts(schema, good + bad, listed_keys_only=True, plain_integers=True)
    assert found == expected(good, bad)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (PAIR, ['{"b":"","a":1}', '{"c":1,"b":""}'], ['{"a":1}', '{"a":1,"b":"","a":1}']),
        ({"items": PAIR}, ['[{"b":"","a":1},{"a":1,"b":""}]'], ['[{"b":"","b":""}]']),
        ({}, ['{"a":{"a":0},"ab":0}'], ['{"a":0,"a":0}', '{"a":0,"b":0,"a":0}']),
        (PAIR | {"maxProperties": 1}, ['{"b":""}'], ['{"a":1,"b":""}', '{"b":"","a":1}']),
        ({"const": {"a": 1, "b": 2}}, ['{"b":2,"a":1}'], ['{"b":2}']),
    ],
)
def test_any_key_order_takes_each_key_once(schema, good, bad):
    assert verdicts(schema, good + bad, any_key_order=True) == expected(good, bad)


def test_any_order_of_many_keys_builds_nothing_up_front():
    names = [f"k{number}" for number in range(300)]
    schema = {"properties": dict.fromkeys(names, INTEGER), "required": names}
    matcher = compiler().json_schema(schema, any_key_order=True)
    assert takes(matcher.copy(), json.dumps(dict.fromkeys(names[::-1], 1)))
    assert not takes(matcher, json.dumps(dict.fromkeys(names[:0:-1], 1)))


def test_only_the_server_allows_no_whitespace_before_a_colon_or_comma():
    usual, padded = ['{\n "a": [ 1,\n 2 ],\t"b": 3\n}'], ['{"a" :1}', "[1 ,2]", '{"a":1\n,"b":2}']
    assert verdicts({}, usual + padded) == expected(usual + padded, [])
    assert verdicts({}, usual + padded, listed_keys_only=True) == expected(usual, padded)


@pytest.mark.parametrize(
    ("subschema", "path", "words"),
    [
        ({"$ref": "https://example.com/a.json"}, ".$ref", "never fetched"),
        ({"$ref": "#/$defs/none"}, ".$ref", "leads to nothing"),
        ({"$ref": "#/properties/a"}, "", "too deeply"),
        ({"type": "text"}, ".type", "not a type"),
        ({"pattern": "(a"}, ".pattern", "missing )"),
        ({"pattern": r"(a)\1", "format": "uri"}, ".pattern", "backreferences"),
        ({"patternProperties": {"[": {}}}, ".patternProperties.[", "missing ]"),
        ({"uniqueItems": True}, ".uniqueItems", "list the values"),
        ({"not": {"uniqueItems": True}}, ".not.uniqueItems", "must fail"),
        ({"anyOf": [{}, 3]}, ".anyOf[1]", "must be an object"),
        ({"minItems": -1}, ".minItems", "whole number"),
        ({"multipleOf": 0}, ".multipleOf", "above 0"),
        ({"required": "a"}, ".required", "array of names"),
        ({"enum": []}, "", "(enum)"),
        ({"type": "array", "minItems": 3, "maxItems": 1}, "", "minItems, maxItems"),
        ({"type": "array", "minItems": 1, "items": {"$ref": "#"}}, "", "without end"),
    ],
)
def test_refusal_names_the_place_and_the_cause(subschema, path, words):
    with pytest.raises(GrammarError) as refusal:
        compiler().json_schema(
            {"type": "object", "properties": {"a": subschema}, "required": ["a"]}
        )
    assert refusal.value.field == f"schema.properties.a{path}"
    assert words in refusal.value.reason


def test_alternatives_that_nest_do_not_multiply():
    options = [{"properties": {"in": {"$ref": "#"}, name: INTEGER}} for name in "abc"]
    text = '{"in":' * 200 + "0" + ',"b":1}' * 200
    assert verdicts({"anyOf": options}, [text, text + "}"]) == {text: True, text + "}": False}


@pytest.mark.parametrize(
    ("name", "any_key_order", "least"),
    [
        ("maskbench", False, 286),
        ("maskbench", True, 299),
        ("json-schema-suite", False, 303),
        ("hard", False, 15),
    ],
)
def test_published_cases_pass_and_no_invalid_instance_does(name, any_key_order, least):
    if not SHARED.is_dir():
        pytest.skip(f"{SHARED} holds other people's cases, and is not part of the repository")
    passes = 0
    for line in (SHARED / f"{name}.jsonl").read_bytes().splitlines():
        case = json.loads(line)
        try:
            if "regex" in case:
                start = compiler().regex(case["regex"])
            else:
                start = compiler().json_schema(case["schema"], any_key_order=any_key_order)
        except GrammarError:
            continue
        right = True
        for test in case["tests"]:
            text = test["text"] if "text" in test else json.dumps(test["data"], ensure_ascii=False)
            is_accepted = takes(start.copy(), text)
            assert test["valid"] or not is_accepted, case["id"]
            right &= is_accepted == test["valid"]
        passes += right
    assert passes >= least


def takes(matcher, text):
    try:
        for byte in text.encode():
            matcher.advance(byte)
    except GrammarError:
        return False
    return matcher.can_end()
