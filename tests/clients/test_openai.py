"""OpenAI's SDK, and instructor on top of it, against a running mesh."""

import json

import lark
import pytest

from benchmarks.ebnf_cases import PATCH
from tests.support.lamps import QUESTION, READING, Lamp

USER = {"role": "user", "content": QUESTION}


@pytest.fixture
def client(address):
    from openai import OpenAI

    with OpenAI(**address, max_retries=0) as sdk:
        yield sdk


def test_chat_parses_structured_output_whole_and_streamed(client, mesh):
    asked = {"model": mesh.model, "messages": [USER], "response_format": Lamp, "max_tokens": 80}
    whole = client.chat.completions.parse(**asked)
    with client.chat.completions.stream(**asked, seed=whole.seed) as stream:
        streamed = stream.get_final_completion()
    assert isinstance(whole.choices[0].message.parsed, Lamp)
    assert streamed.choices[0].message.content == whole.choices[0].message.content


def test_chat_runs_a_tool_loop(client, mesh):
    from openai import pydantic_function_tool

    asked = {"model": mesh.model, "tools": [pydantic_function_tool(Lamp)], "temperature": 0}
    with client.chat.completions.stream(
        **asked, messages=[USER], tool_choice="required", parallel_tool_calls=False
    ) as stream:
        first = stream.get_final_completion().choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", Lamp)

    def second_turn(result):
        history = [
            USER,
            first.message,
            {"role": "tool", "tool_call_id": call.id, "content": result},
        ]
        reply = client.chat.completions.create(
            **asked, messages=history, max_tokens=4, logprobs=True
        )
        return reply.choices[0].logprobs

    assert second_turn(READING) != second_turn("The lamp is off.")


def test_responses_parse_structured_output_whole_and_streamed(client, mesh):
    asked = {"model": mesh.model, "input": QUESTION, "text_format": Lamp, "temperature": 0}
    whole = client.responses.parse(**asked)
    with client.responses.stream(**asked) as stream:
        assert stream.get_final_response().output_parsed == whole.output_parsed
    assert isinstance(whole.output_parsed, Lamp)


def test_responses_run_a_tool_loop(client, mesh):
    tool = {"type": "function", "name": "lamp", "parameters": Lamp.model_json_schema()}
    asked = {"model": mesh.model, "tools": [tool], "temperature": 0}
    named = {"type": "function", "name": "lamp"}
    first = client.responses.create(**asked, input=[USER], tool_choice=named)
    (call,) = first.output
    assert Lamp(**json.loads(call.arguments))

    result = {"type": "function_call_output", "call_id": call.call_id, "output": READING}
    second = client.responses.create(
        **asked, input=[USER, call, result], tool_choice="none", max_output_tokens=6
    )
    assert second.output_text


def test_custom_tool_gets_a_patch_that_its_grammar_derives(client, mesh):
    form = {"type": "grammar", "syntax": "lark", "definition": PATCH}
    asked = {
        "model": mesh.model,
        "input": "Delete a.txt.",
        "tools": [{"type": "custom", "name": "apply_patch", "format": form}],
        "tool_choice": {"type": "custom", "name": "apply_patch"},
        "max_output_tokens": 100,
        "extra_body": {"seed": 1, "finish_within_limit": True},
    }
    (call,) = client.responses.create(**asked).output
    assert call.type == "custom_tool_call"
    lark.Lark(PATCH.replace("/(.*)/", "/.+/?")).parse(call.input)


@pytest.mark.parametrize("mode", ["TOOLS", "JSON_SCHEMA", "RESPONSES_TOOLS"])
def test_instructor_returns_a_model(client, mesh, mode):
    import instructor

    patched = instructor.from_openai(client, mode=instructor.Mode[mode])
    lamp = patched.create(model=mesh.model, messages=[USER], response_model=Lamp, temperature=0)
    assert isinstance(lamp, Lamp)


def test_instructor_asks_again_with_the_failed_call_and_its_error(client, mesh):
    import instructor
    from pydantic import model_validator

    attempts = []

    class Checked(Lamp):
        @model_validator(mode="after")
        def refuse_the_first(self):
            attempts.append(self)
            if len(attempts) == 1:
                raise ValueError("Look again.")
            return self

    lamp, reply = instructor.from_openai(client).create_with_completion(
        model=mesh.model, messages=[USER], response_model=Checked, temperature=0, max_retries=2
    )
    assert (len(attempts), lamp.room) == (2, attempts[1].room)
    assert reply.choices[0].finish_reason == "tool_calls"
