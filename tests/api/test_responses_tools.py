"""The kinds of tools that Codex sends to /v1/responses."""

import json

import pytest

from replique.api.routes import Api
from replique.errors import RequestError
from tests.support.scripted import scripted_frontend, smol_tokenizer
from tests.support.templates import say, tool

RESPONSES = "/v1/responses"
ADD = {"type": "function", **tool("add", a={"type": "integer"})["function"], "strict": False}
NOTE = {"type": "custom", "name": "note", "description": "Takes a note."}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": ADD["parameters"]}
WEB = {"type": "web_search", "external_web_access": False}
TEXT = 'Line "1"\n\t<é> \\ 🦉'


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All of {name}.", "tools": [*tools]}


def written(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def prepared(**body):
    exchange = Api(scripted_frontend()).prepare(RESPONSES, {"input": "Hi", "seed": 1, **body})
    return exchange.completions[0]


def prompt(**body):
    return smol_tokenizer().decode(prepared(**body).prompt_ids)


TOOLS = [ADD, NOTE, SEARCH, WEB, namespace("mcp__sums__", ADD, NOTE)]
CALLS = [
    (written("add", a=1), {"type": "function_call", "name": "add", "arguments": '{"a": 1}'}),
    (
        written("mcp__sums__add", a=1),
        {"type": "function_call", "namespace": "mcp__sums__", "name": "add"},
    ),
    (written("note", input=TEXT), {"type": "custom_tool_call", "name": "note", "input": TEXT}),
    (
        written("mcp__sums__note", input=""),
        {"type": "custom_tool_call", "namespace": "mcp__sums__", "name": "note", "input": ""},
    ),
    (
        written("tool_search", a=1),
        {"type": "tool_search_call", "execution": "client", "arguments": {"a": 1}},
    ),
]


@pytest.mark.parametrize(("script", "expected"), CALLS)
def test_a_call_comes_back_as_its_tool_was_offered(client, stream, script, expected):
    stream.say(script)
    asked = {"model": "smol", "input": "Hi", "tools": TOOLS, "temperature": 0}
    (item,) = client.responses.create(**asked).output
    assert item.to_dict().items() >= expected.items()
    assert item.to_dict().get("namespace") == expected.get("namespace")

    events = list(client.responses.create(**asked, stream=True))
    assert [event.item for event in events if event.type.endswith("item.done")] == [item]
    deltas = [event for event in events if event.type.endswith(".delta")]
    assert {event.item_id for event in deltas} <= {item.id}
    if item.type == "custom_tool_call":
        assert "".join(event.delta for event in deltas) == item.input


@pytest.mark.parametrize(("script", "_"), CALLS)
def test_a_call_in_the_history_reads_as_the_model_wrote_it(http, stream, script, _):
    script = script.replace("\\u00e9", "é").replace("\\ud83e\\udd89", "🦉")
    stream.say(script)
    (item,) = http.post(RESPONSES, json={"input": "Hi", "tools": TOOLS}).json()["output"]
    kind = "tool_search" if item["type"] == "tool_search_call" else item["type"]
    result = {"type": f"{kind}_output", "call_id": item["call_id"], "output": "No", "tools": []}
    history = prompt(input=[say("user", "Hi"), item, result], tools=TOOLS)
    assert f"assistant\n{script}<|im_end|>\n<|im_start|>user\n<tool_response>\nNo" in history


def test_a_namespace_is_described_once_and_the_default_one_adds_no_prefix():
    shown = prompt(tools=[namespace("sums", ADD, NOTE), namespace("functions", NOTE)])
    assert shown.count("All of sums.") == 1
    for name in ("sums__add", "sums__note", "note"):
        assert f'{{"name": "{name}"' in shown


@pytest.mark.parametrize("kind", ["additional_tools", "tool_search_output"])
def test_items_bring_more_tools(http, stream, kind):
    more = {"type": kind, "tools": [namespace("sums", ADD)]}
    stream.say(written("sums__add", a=1))
    reply = http.post(RESPONSES, json={"input": [say("user", "Hi"), more, more]}).json()
    assert reply["output"][0]["namespace"] == "sums"
    assert smol_tokenizer().decode(stream.requests[0].prompt_ids).count("Does add.") == 1


def test_the_prompt_shows_a_grammar_however_it_was_saved():
    def showing(source):
        form = {"type": "grammar", "syntax": "lark", "definition": source}
        return prompt(tools=[NOTE | {"format": form}])

    assert "start: N\\nN: /1/" in showing("start: N\nN: /1/")
    assert showing("\ufeffstart: N\r\nN: /1/") == showing("start: N\nN: /1/")


def test_a_message_between_agents_is_a_users():
    note = {"type": "agent_message", "author": "/root", "content": [{"text": "Go"}]}
    assert prompt(input=[note]) == prompt(input="From /root:\nGo")


def allowed(*tools):
    return {"type": "allowed_tools", "mode": "required", "tools": list(tools)}


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ({"type": "function", "name": "add"}, "sums__add"),
        ({"type": "custom", "name": "note"}, "note"),
        ({"type": "custom", "name": "note", "namespace": "diary"}, "diary__note"),
        ({"type": "tool_search"}, "tool_search"),
        (allowed(WEB, {"type": "namespace", "name": "sums"}), "sums__add"),
    ],
)
def test_tool_choice_names_a_tool_as_it_was_offered(choice, name):
    tools = [NOTE, SEARCH, WEB, namespace("sums", ADD), namespace("diary", NOTE)]
    assert prompt(tools=tools, tool_choice=choice).endswith(f'{{"name": "{name}", "arguments":')


def test_what_is_not_done_is_left_out_with_a_warning():
    asked = {
        "tools": [WEB, ADD, {"type": "tool_search"}],
        "store": True,
        "text": {"verbosity": "low"},
        "reasoning": {"summary": "concise", "mode": "pro"},
        "context_management": [{"type": "compaction"}],
        "moderation": {"model": "m"},
    }
    assert prompt(**asked) == prompt(tools=[ADD])
    assert [each.partition(":")[0] for each in prepared(**asked).warnings] == [
        *("tools[0]", "tools[2]", "store", "text.verbosity", "reasoning.summary"),
        *("reasoning.mode", "context_management", "moderation"),
    ]


def test_every_hosted_tool_of_the_sdk_is_known():
    from typing import get_args, get_type_hints

    from openai.types.responses import ToolParam

    kinds = {
        kind for each in get_args(ToolParam) for kind in get_args(get_type_hints(each)["type"])
    }
    hosted = [{"type": kind} for kind in kinds - {"function", "custom", "namespace"}]
    assert len(prepared(tools=hosted).warnings) == len(hosted) > 10


TWICE = [namespace("a", ADD), namespace("b", ADD)]
MANY = [ADD | {"name": f"f{number}"} for number in range(300)]
IMAGE = {"type": "function_call_output", "output": [{"type": "input_image", "image_url": ""}]}
REFUSALS = [
    ({"tools": [WEB], "tool_choice": WEB}, "tool_choice.type"),
    ({"tools": [WEB], "tool_choice": "required"}, "tool_choice"),
    ({"tools": TWICE, "tool_choice": {"type": "function", "name": "add"}}, "tool_choice.name"),
    ({"tools": [ADD], "tool_choice": allowed(WEB, NOTE)}, "tool_choice.tools[1].name"),
    ({"tools": [ADD | {"name": "a__add"}, *TWICE]}, "tools[1].tools[0].name"),
    ({"tools": [namespace("a", namespace("b"))]}, "tools[0].tools[0].type"),
    ({"tools": [namespace("a", *MANY), namespace("b", *MANY)]}, "tools[1].tools[212]"),
    ({"tools": [NOTE | {"format": {"type": "grammar"}}]}, "tools[0].format.syntax"),
    ({"input": [IMAGE]}, "input[0].output[0].type"),
    ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
]


@pytest.mark.parametrize(("body", "field"), REFUSALS, ids=[row[1] for row in REFUSALS])
def test_a_refusal_names_the_field(body, field):
    with pytest.raises(RequestError) as raised:
        prepared(**body)
    assert raised.value.field == field
