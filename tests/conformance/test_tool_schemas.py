"""Tools' schemas on a real server. Biases stand in for a model that wants to write something."""

import json

import pytest

from tests.support.scripted import read_events

STRING = {"type": "string"}
HELLO = [{"role": "user", "content": "Go on."}]
CHAT = "/v1/chat/completions"


def record(properties, required=None):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required}


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def arguments(client, schema, wishes, limit):
    """A forced call's arguments. Each key of `wishes` is the text of one token."""
    bias = {}
    for text, weight in wishes.items():
        (token,) = client.whole("/tokenize", {"prompt": text})["tokens"]
        bias[token] = weight
    body = {"messages": HELLO, "temperature": 0, "max_tokens": limit, "logit_bias": bias}
    body |= {"tools": [tool("act", schema)], "tool_choice": tool("act", None)}
    reply = client.whole(CHAT, body | {"finish_within_limit": True})
    return json.loads(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])


def test_a_union_keeps_its_tag(client):
    arms = [
        record({"kind": {"const": kind, "default": kind}, key: {"const": 1}}, [key])
        for kind, key in (("cat", "lives"), ("dog", "tricks"))
    ]
    schema = record({"pet": {"oneOf": arms, "discriminator": {"propertyName": "kind"}}})
    assert "kind" in arguments(client, schema, {"kind": -100, "k": -100, "l": 60}, 45)["pet"]


def test_nullable_allows_null_but_not_in_place_of_the_arguments(client):
    schema = record({"note": STRING | {"nullable": True}}) | {"nullable": True}
    assert arguments(client, schema, {" null": 100, "null": 100}, 25) == {"note": None}


def test_arguments_come_in_any_order(client):
    schema = record({"offset": {"const": 1}, "limit": {"const": 1}}, [])
    wishes = {"limit": 100, "offset": 80, ",": 60, '{"': 40, ' {"': 40}
    assert list(arguments(client, schema, wishes, 50)) == ["limit", "offset"]


def test_only_a_nested_object_with_no_properties_is_open(client):
    wishes = {' {"': 100, '{"': 100}
    assert arguments(client, record({"payload": record({})}), wishes, 25)["payload"]
    assert arguments(client, record({}), wishes, 25) == {}


ODD = record({"code": STRING | {"pattern": r"(a)\1"}})
LOOSE = {"type": "DICT", "properties": {"n": {"type": "int", "required": True}}, "required": None}
FUNCTIONS = [{"name": "loose", "parameters": LOOSE}, {"name": "odd", "parameters": ODD}]
ROUTES = {
    CHAT: (
        {"messages": HELLO, "max_tokens": 1, "n": 2, "tools": [tool(**x) for x in FUNCTIONS]},
        "tools[1].function.parameters",
        lambda events: events[0],
    ),
    "/v1/responses": (
        {
            "input": HELLO,
            "max_output_tokens": 1,
            "tools": [{"type": "function", **each} for each in FUNCTIONS],
        },
        "tools[1].parameters",
        lambda events: events[-1]["response"],
    ),
    "/v1/messages": (
        {
            "messages": HELLO,
            "max_tokens": 1,
            "tools": [{"name": x["name"], "input_schema": x["parameters"]} for x in FUNCTIONS],
        },
        "tools[1].input_schema",
        lambda events: events[0]["message"],
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_an_odd_tool_gives_one_warning_and_a_strict_one_is_refused(client, route):
    body, path, in_stream = ROUTES[route]
    path += ".properties.code.pattern"
    (warning,) = client.whole(route, body)["warnings"]
    assert warning.startswith(f"{path}: is not enforced (backreferences")
    events = read_events(client.ask(route, body | {"stream": True}))
    assert in_stream(events)["warnings"] == [warning]

    strict = json.loads(json.dumps(body))
    strict["tools"][1].get("function", strict["tools"][1])["strict"] = True
    response = client.ask(route, strict)
    assert response.status_code == 400
    assert f"{path}: backreferences" in response.text


def test_parameters_that_are_no_object_are_refused_only_if_strict(client):
    body = {"messages": HELLO, "max_tokens": 1}
    (warning,) = client.whole(CHAT, body | {"tools": [tool("act", STRING)]})["warnings"]
    assert warning.startswith("tools[0].function.parameters.type: is not enforced")
    assert client.ask(CHAT, body | {"tools": [tool("act", STRING, strict=True)]}).status_code == 400


def test_a_response_format_is_never_relaxed(client):
    answer = {"type": "json_schema", "json_schema": {"name": "out", "schema": ODD}}
    response = client.ask(CHAT, {"messages": HELLO, "response_format": answer})
    assert response.status_code == 400
    assert "schema.properties.code.pattern: backreferences" in response.text
