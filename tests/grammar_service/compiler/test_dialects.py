"""Schemas as their authors mean them: OpenAPI keywords, and loose forms of the usual ones."""

import copy
import json
import random
from typing import Annotated, Literal, Union

import pydantic
import pytest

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
    subschemas,
    verdicts,
)

TO_FLAG = {"$ref": "#/$defs/b"}
FLAG = {"$defs": {"b": {"$ref": "#/$defs/c", "type": "integer"}, "c": {"required": True}}}
STRING = {"type": "string"}
SERVED = {"listed_keys_only": True, "plain_integers": True}
OTHER_NAMES = {
    "object": ["dict", "OBJECT", "Dict"],
    "array": ["list", "ARRAY", "List[Any]", "tuple"],
    "string": ["str", "STRING", "String"],
    "number": ["float", "NUMBER"],
    "integer": ["int", "Integer"],
    "boolean": ["bool", "BOOLEAN"],
    "null": ["None", "NoneType", "NULL"],
}
UNSET = "type enum required properties patternProperties items additionalProperties pattern $ref"
UNSET += " format minimum maxLength anyOf then else minContains maxContains uniqueItems nullable"


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING | {"nullable": True, "minLength": 1}, ["null", '"a"'], ['""', "1"]),
        (STRING | {"nullable": False}, ['""'], ["null"]),
        ({"enum": ["a"], "nullable": True}, ["null", '"a"'], ['"b"']),
        ({"$ref": "#/$defs/a", "nullable": True, "$defs": {"a": STRING}}, ["null", '""'], ["1"]),
        ({"allOf": [STRING | {"nullable": True}, STRING]}, ['""'], ["null"]),
        ({"not": STRING | {"nullable": True}}, ["1"], ["null", '""']),
        ({"const": None, "type": None}, ["null"], ["1"]),
        ({"properties": {"a": None}, "required": None}, ['{"a":1}', "{}"], []),
        ({"properties": {"a": {"required": True}, "b": {"required": False}}}, ['{"a":1}'], ["{}"]),
        ({"properties": {"a": TO_FLAG}, **FLAG}, ['{"a":1}'], ["{}"]),
        ({"properties": {"a": {"allOf": [TO_FLAG]}}, **FLAG}, ['{"a":1}'], ["{}"]),
        ({"properties": {"a": TO_FLAG | {"required": False}}, **FLAG}, ["{}"], []),
        ({"not": {"properties": {"a": TO_FLAG}}, **FLAG}, ["{}"], ['{"a":1}']),
        ({"properties": {"a": {"$ref": "#"}}}, ["{}", '{"a":{}}'], []),
        ({"type": ["str", None]}, ['""', "null"], ["1"]),
        ({"type": "Optional[List[int]]"}, ["null", "[1]"], ['["a"]', "1"]),
        ({"type": "dict[str, float | None]"}, ['{"a":1.5,"b":null}'], ['{"a":""}']),
        ({"type": "Tuple[int, str]"}, ['[1,""]'], ["[1]", "[1,1]"]),
        ({"type": "tuple[bool, ...]"}, ["[]", "[true,true]"], ["[1]"]),
        ({"type": "typing.Optional[typing.FrozenSet[numpy.int64]]"}, ["null", "[1]"], ["[1.5]"]),
        ({"type": "Iterable[str], optional"}, ['[""]'], ["null", "[1]"]),
        ({"type": "<class 'datetime.date'>"}, ['"2024-01-01"'], ["1"]),
        ({"type": "any"}, ["1", "[]"], []),
    ],
)
def test_loose_schema_is_read_as_meant(schema, good, bad):
    assert verdicts(schema, good + bad) == expected(good, bad)


@pytest.mark.parametrize(
    "schema",
    [None, {"anyOf": [STRING, None]}, {"type": "List[Lamp]"}, {"type": "a b"}, {"type": 1}],
)
def test_what_has_no_plain_meaning_is_still_refused(schema):
    with pytest.raises(GrammarError, match=r"must be an object|is not a type"):
        compiler().json_schema(schema)


def loosen(schema, rng):
    """Rewrite a schema in place, keeping its meaning."""
    for _, each in list(subschemas(schema)):
        if "type" in each:
            names = [each["type"]] if isinstance(each["type"], str) else each["type"]
            names = [rng.choice(OTHER_NAMES[name]) for name in names]
            each["type"] = rng.choice([names, " | ".join(names)])
        required = each["required"] if isinstance(each.get("required"), list) else ()
        for name, inner in each.get("properties", {}).items():
            if isinstance(inner, dict) and "required" not in inner:
                inner["required"] = name in required
                if inner["required"]:
                    each["required"] = [other for other in each["required"] if other != name]
    for _, each in list(subschemas(schema)):
        each |= {name: None for name in rng.sample(UNSET.split(), 4) if name not in each}


def make_nullable(plain, loose, rng):
    pairs = zip(list(subschemas(plain)), list(subschemas(loose)), strict=True)
    for (_, each), (_, twin) in pairs:
        if rng.random() < 0.4:
            twin["nullable"] = True
            inner = dict(each)
            each.clear()
            each["anyOf"] = [inner, {"type": "null"}]


@seeds(100, 4000)
def test_a_loose_schema_accepts_what_its_plain_form_does(seeds):
    # A loose form may take more work, but not twice as much.
    frugal, compared = GrammarCompiler(VOCABULARY, Limits(compile_work=60_000)), 0
    for seed in seeds:
        rng = random.Random(seed)
        loose = copy.deepcopy(plain := random_schema(rng))
        make_nullable(plain, loose, rng)
        loosen(loose, rng)
        try:
            reference = frugal.json_schema(plain, any_key_order=True)
        except GrammarError:
            continue
        matcher = compiler().json_schema(loose, any_key_order=True)
        for value in (None, *(random_value(rng) for _ in range(8))):
            text = json.dumps(value, ensure_ascii=False)
            assert accepts(matcher, text) == accepts(reference, text), (seed, text)
        assert Validator(plain).is_valid(json.loads(finished(loose, rng))), seed
        compared += 1
    assert compared > len(seeds) * 0.6


def a_pydantic_union(rng):
    """Tags have defaults, so the schema does not require them. The arms' other keys overlap."""
    tags = rng.choice([list("abcdefghijkl"), list(range(12)), [True, False]])[: rng.randint(2, 12)]
    arms = []
    for number, tag in enumerate(tags):
        fields = [
            (name, (rng.choice([int, bool, list[int]]), rng.choice([..., None])))
            for name in rng.sample(["x", "y", "z", f"own{number}"], rng.randrange(4))
        ]
        fields.insert(rng.randint(0, len(fields)), ("kind", (Literal[tag], tag)))
        arms.append(pydantic.create_model(f"Arm{number}", **dict(fields)))
    union = Annotated[Union[*arms], pydantic.Field(discriminator="kind")]
    return pydantic.TypeAdapter(rng.choice([union, union | None]))


@seeds(25, 600)
def test_a_pydantic_union_gets_its_tag_and_only_that_arms_keys(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        union = a_pydantic_union(rng)
        schema = union.json_schema()
        for any_key_order in (False, True) * 2:
            text = finished(schema, rng, 60, any_key_order=any_key_order, **SERVED)
            Validator(schema).validate(value := json.loads(text))
            if model := union.validate_json(text):
                assert "kind" in value
                assert value.keys() == model.model_fields_set


def pets(keyword="oneOf", **discriminator):
    base = {"type": "object", "properties": {"pet": STRING}}
    arms = {
        name: {"allOf": [base, {"properties": {key: {"const": 1}}, "required": [key]}]}
        for name, key in (("Cat", "lives"), ("Dog", "tricks"))
    }
    return {
        keyword: [{"$ref": f"#/$defs/{name}"} for name in arms],
        "discriminator": {"propertyName": "pet", **discriminator},
        "$defs": arms,
    }


def subtypes(keyword, root):
    """OpenAPI's inheritance: each arm refers back to the union, for the keys that all share."""
    schema = pets(keyword)
    arms = schema.pop("$defs")
    for arm in arms.values():
        base, arm["allOf"][0] = arm["allOf"][0], {"$ref": "#/$defs/Pet"}
    return {"$ref": f"#/$defs/{root}", "$defs": {"Pet": schema | base, **arms}}


def with_default(tag, key):
    return {"type": "object", "properties": {"pet": STRING | {"default": tag}, key: {"const": 1}}}


CAT, DOG = '{"pet":"%s","lives":1}', '{"pet":"%s","tricks":1}'
TAG_BY_DEFAULT = {"properties": {"pet": {"const": "cat"}}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (pets(), [CAT % "Cat", DOG % "Dog"], [CAT % "Dog", CAT % "cat", '{"lives":1}']),
        (pets("anyOf"), [CAT % "Cat"], [DOG % "Cat", '{"pet":"Cat","lives":1,"tricks":1}']),
        (
            pets(mapping={"cat": "#/components/schemas/Cat", "lion": "Cat"}),
            [CAT % "cat", CAT % "lion", DOG % "Dog"],
            [CAT % "Cat", DOG % "cat"],
        ),
        (subtypes("oneOf", "Pet"), [CAT % "Cat", DOG % "Dog"], [CAT % "Dog", '{"lives":1}', "1"]),
        (subtypes("anyOf", "Pet"), [DOG % "Dog"], [DOG % "Cat"]),
        (subtypes("oneOf", "Cat"), [CAT % "Cat"], [DOG % "Dog", '{"lives":1}', "1"]),
        (
            {
                "oneOf": [with_default("cat", "lives"), with_default("dog", "tricks")],
                "discriminator": {"propertyName": "pet"},
            },
            [CAT % "cat", DOG % "dog"],
            [CAT % "cow", '{"lives":1}', '{"pet":"cat","lives":2}'],
        ),
        (TAG_BY_DEFAULT | {"discriminator": "pet"}, ['{"pet":"cat"}'], ["{}"]),
        (TAG_BY_DEFAULT | {"discriminator": {"mapping": 1}}, ["{}"], []),
        (
            {
                "oneOf": [{"type": "object", "additionalProperties": False}, {"type": "null"}],
                "discriminator": {"propertyName": "pet"},
            },
            ["{}", "null"],
            ['{"pet":"cat"}'],
        ),
    ],
)
def test_an_openapi_tag_names_its_arm(schema, good, bad):
    assert verdicts(schema, good + bad) == expected(good, bad)


def test_a_union_of_hundreds_is_not_too_much_work():
    arms = [{"properties": {"kind": {"const": n}, f"x{n}": STRING}} for n in range(300)]
    schema = {"type": "object", "oneOf": arms, "discriminator": {"propertyName": "kind"}}
    matcher = compiler().compile(spec_of(schema, **SERVED))
    assert accepts(matcher, '{"kind":299,"x299":""}')
    assert not accepts(matcher, '{"kind":299,"x0":""}')
