"""Random schemas in the formats that do not write JSON: masks, parser and jsonschema agree."""

import json
import random

import pytest

from replique.errors import GrammarError, RequestError
from tests.support.families import parts_of
from tests.support.grammars import Validator, allowed, random_schema
from tests.support.templates import tool

MODELS = [
    ("qwen3_coder", "split"),
    ("glm4_7", "usual"),
    ("glm4_7", "special"),
    ("gemma4", "usual"),
    ("gemma4", "split"),
]
SYNTAX = '{}[],:"<>/\n-.01abeNT'


def random_parameters(rng):
    first, second = random_schema(rng), random_schema(rng, 2, nested=True)
    first = first if isinstance(first, dict) else {}
    if rng.random() < 0.3:
        return {**first, "type": "object"}
    others = rng.choice([{}, {"additionalProperties": second, "minProperties": rng.randrange(4)}])
    properties = {"a": first, rng.choice(["ab", "a:", "é"]): second}
    return {"properties": properties, "required": ["a"], **others}


def by_trial(matcher, size):
    def can_take(token):
        try:
            matcher.copy().advance(token)
        except GrammarError:
            return False
        return True

    return list(filter(can_take, range(size)))


@pytest.mark.parametrize("seeds", [12, pytest.param(600, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "markers"), MODELS)
def test_every_walk_ends_in_valid_arguments(family, name, markers, seeds):
    model, walked = family(name, markers, reasoning_parser=None), 0
    syntax = set(model.byte_by_byte(model.encode(SYNTAX)))
    for rng in map(random.Random, range(seeds)):
        schema = random_parameters(rng)
        tool = {"name": "f", "description": "", "parameters": schema, "strict": True}
        asked = {"tools": [tool], "tool_choice": tool, "finish_within_limit": True}
        try:
            model.start(max_tokens=1, **asked)
        except RequestError as error:
            if (
                error.field != "finish_within"
            ):  # The schema is refused, or the template cannot show it.
                continue
            limit = int(error.reason.split()[-1]) + rng.choice([0, 5, 60])
        completion, matcher = model.start(max_tokens=limit, **asked)
        while not completion.finish_reason:
            tokens = allowed(matcher)
            assert tokens and len(completion.token_ids) < limit, schema
            if rng.random() < 0.03:
                assert tokens == by_trial(matcher, len(model.tokenizer)), schema
            favoured = [each for each in tokens if each in syntax or each >= 512]
            token = rng.choice(favoured if favoured and rng.random() < 0.8 else tokens)
            matcher.advance(token)
            model.feed(completion, token)
        (call,) = completion.calls
        assert Validator({**schema, "type": "object"}).is_valid(json.loads(call.text)), schema
        walked += 1
    assert walked > seeds / 3


@pytest.mark.parametrize(
    ("other", "text", "value"),
    [
        ({"type": "integer", "minimum": 5}, "7", 7),
        ({"type": "integer", "minimum": 5}, "3", None),
        ({"type": "integer"}, "3.5", "3.5"),
        ({"const": True}, "False", None),
        ({"const": True}, "Falsely", "Falsely"),
        ({"type": "array"}, "[x]", None),
        ({"type": "array"}, "{x}", "{x}"),
    ],
)
def test_no_string_is_written_that_would_be_read_as_another_type(family, other, text, value):
    tools = [tool("f", a={"anyOf": [{"type": "string"}, other]})]
    call = f"</think><tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>"
    got = parts_of(family("glm4_7").write(call, tools=tools))
    assert got == (value and [("f", {"a": value})])
