"""Single requests, modelled on faults that users of other servers reported.

Each JSON file in this folder is a list of cases, whose token ids are SmolLM2's. A request is sent
twice whole and once as a stream. The three replies must agree, and finished output must satisfy its
constraint. A case's `expect` adds to that:

    refused       The status is 400, and the error names this word.
    may_refuse    Such a refusal passes, and so does a valid reply.
    finish        The finish reasons allowed. By default, stop and tool_calls.
    text          The first choice's exact text.
    one_call      Each choice has exactly one tool call.
    distinct      The choices are not all equal.
    same_as, differs_from, prefix_of
                  Changes to the body. The first choice's text stands so to the changed request's.
"""

import json
import operator
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import pytest

from tests.conformance.client import choices_of, strict_json

CASES = {
    case["name"]: case
    for path in sorted(Path(__file__).parent.glob("*.json"))
    for case in json.loads(path.read_text(encoding="utf-8"))
}
RELATIONS = {
    "same_as": operator.eq,
    "differs_from": operator.ne,
    "prefix_of": lambda text, other: other.startswith(text),
}
EXPECTATIONS = {"refused", "may_refuse", "finish", "text", "one_call", "distinct", *RELATIONS}


@pytest.fixture(scope="module")
def checks(client, request):
    """Runs the selected cases side by side, which is quicker and puts each under changing load."""
    names = [
        item.callspec.params["name"] for item in request.session.items if item.path == request.path
    ]
    with ThreadPoolExecutor(len(names)) as threads:
        yield {name: threads.submit(check, client, **CASES[name]) for name in names}


@pytest.mark.parametrize("name", CASES)
def test_case(checks, name):
    checks[name].result()


def check(client, name, route, body, expect):
    assert expect.keys() <= EXPECTATIONS, f"{name} expects something that is never checked"
    if word := expect.get("refused") or expect.get("may_refuse"):
        response = client.ask(route, body)
        if response.status_code != 200 or "refused" in expect:
            check_refusal(client, response, word)
            return

    reply = client.whole(route, body)
    choices = choices_of(reply)
    assert len(choices) == body.get("n", 1)
    for choice in choices:
        assert choice.finish_reason in expect.get("finish", ["stop", "tool_calls"])
        if choice.finish_reason != "length":
            check_constraint(body, choice)
    check_expectations(client, route, body, expect, choices)

    again = client.whole(route, body)
    assert choices_of(again) == choices
    assert logprobs_of(again) == logprobs_of(reply)
    assert all(logprobs_of(reply)) or not body.get("logprobs")
    assert client.streamed(route, body) == choices


def check_refusal(client, response, word):
    assert response.status_code == 400, response.text
    assert word.lower() in json.dumps(strict_json(response.text)["error"]).lower()
    client.whole("/v1/completions", {"prompt": "Hello", "max_tokens": 1})  # It still serves.


def check_constraint(body, choice):
    tools = {tool["function"]["name"]: tool["function"] for tool in body.get("tools", ())}
    for name, arguments in choice.calls:
        jsonschema.validate(strict_json(arguments), tools[name]["parameters"])
    if choice.calls:
        return
    assert body.get("tool_choice", "auto") in ("auto", "none"), "a tool call was required"
    response_format = body.get("response_format", {}).get("json_schema", {})
    if schema := body.get("guided_json") or response_format.get("schema"):
        jsonschema.validate(strict_json(choice.text), schema)
    structured = body.get("structured_outputs", {})
    if "regex" in structured:
        assert re.fullmatch(structured["regex"], choice.text)
    if "choice" in structured:
        assert choice.text in structured["choice"]


def check_expectations(client, route, body, expect, choices):
    text = choices[0].text
    if "text" in expect:
        assert text == expect["text"]
    if expect.get("one_call"):
        assert {len(choice.calls) for choice in choices} == {1}
    if expect.get("distinct"):
        assert len({choice.text for choice in choices}) > 1
    for relation in expect.keys() & RELATIONS:
        other = choices_of(client.whole(route, body | expect[relation]))[0].text
        assert RELATIONS[relation](text, other), relation


def logprobs_of(reply):
    return [choice.get("logprobs") for choice in reply["choices"]]
