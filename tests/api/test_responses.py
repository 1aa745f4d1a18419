import openai
import pytest

from replique.api.responses_request import ResponsesRequest
from replique.errors import UnavailableError
from tests.support.templates import call, say, tool

NESTED = tool("add", a={"type": "integer"})
TOOLS = [{"type": "function", **NESTED["function"], "strict": False}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 12}}\n</tool_call>'
ASKED = {"model": "smol", "input": "Hello", "tools": TOOLS, "temperature": 0}


@pytest.mark.parametrize("groups", [[1], [100]])
@pytest.mark.parametrize(
    ("script", "limit", "kinds"),
    [
        ("A 🦉", 99, ["message"]),
        ("", 99, ["message"]),
        ("One two three", 2, ["message"]),
        (CALL, 99, ["function_call"]),
        (CALL, 19, ["function_call"]),
        (f"So: {CALL}\n{CALL}", 99, ["message", "function_call", "function_call"]),
    ],
)
def test_events_add_up_to_the_whole_response(client, stream, groups, script, limit, kinds):
    stream.say(script, groups=groups)
    asked = {**ASKED, "max_output_tokens": limit, "top_logprobs": 1}
    whole = client.responses.create(**asked)
    assert [item.type for item in whole.output] == kinds
    assert whole.status == ("completed" if limit == 99 else "incomplete")

    events = list(client.responses.create(**asked, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    assert (events[-1].response.output, events[-1].response.usage) == (whole.output, whole.usage)
    assert [event.item for event in events if event.type.endswith("item.done")] == whole.output
    for index, item in enumerate(whole.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert own[0].type == "response.output_item.added"
        written = "".join(event.delta for event in own if event.type.endswith(".delta"))
        assert written == (item.content[0].text if item.type == "message" else item.arguments)


def test_input_items_are_the_same_prompt_as_the_chat(client, stream):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Add"}]},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "On it"}],
        },
        {"type": "function_call", "call_id": "p", "name": "add", "arguments": '{"a": 1}'},
        {"type": "function_call", "call_id": "q", "name": "add", "arguments": '{"a": 2}'},
        {"type": "function_call_output", "call_id": "p", "output": "1"},
        {
            "type": "function_call_output",
            "call_id": "q",
            "output": [{"type": "input_text", "text": "2"}],
        },
    ]
    flat = {"type": "function", **NESTED["function"]}
    named = {"type": "function", "name": "add"}
    stream.say(' {"a": 3}}')
    client.responses.create(
        model="smol", instructions="Be exact", input=items, tools=[flat], tool_choice=named
    )

    calls = [call("x", "add", '{"a": 1}'), call("y", "add", '{"a": 2}')]
    messages = [
        say("system", "Be exact"),
        say("user", "Add"),
        say("assistant", "On it", tool_calls=calls),
        say("tool", "1", tool_call_id="x"),
        say("tool", "2", tool_call_id="y"),
    ]
    client.chat.completions.create(
        model="smol", messages=messages, tools=[NESTED], tool_choice=NESTED
    )
    assert stream.requests[0].prompt_ids == stream.requests[1].prompt_ids


def test_text_format_constrains_the_output(client, stream):
    shape = {"type": "json_schema", "name": "out", "schema": {"type": "null"}}
    client.responses.create(model="smol", input="Hello", text={"format": shape})
    constraint = stream.requests[0].grammar.constraint
    assert (constraint.source, constraint.field) == ('{"type":"null"}', "text.format.schema")


def test_a_failed_stream_raises(client, stream):
    stream.say("one", then=UnavailableError("No worker is left."))
    with pytest.raises(openai.APIError, match="No worker is left"):
        list(client.responses.create(**ASKED, stream=True))


def test_stored_responses_are_refused(client):
    with pytest.raises(openai.BadRequestError, match="stored responses"):
        client.responses.retrieve("resp_1")


@pytest.mark.parametrize("asked", [{"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}])
def test_reasoning_effort_reaches_the_template_under_either_name(asked):
    chat, _ = ResponsesRequest.parse({"input": "Hi", **asked}).as_chat()
    assert chat.reasoning_effort == "low"
