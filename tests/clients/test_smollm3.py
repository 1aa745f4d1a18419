"""A real model that thinks, through OpenAI's SDK."""

import json

import jsonschema
import openai
import pytest

from tests.support.mesh import serve
from tests.support.templates import say, tool

MODEL = "HuggingFaceTB/SmolLM3-3B"
TOOLS = [tool("get_temperature", city={"type": "string"})]
REPORT = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "celsius": {"type": "integer"}},
    "required": ["city", "celsius"],
}


@pytest.mark.slow
def test_it_thinks_calls_a_tool_reads_the_result_and_answers_under_a_schema():
    system = say("system", "Use the tools when you need them. Keep your thinking short.")
    messages = [system, say("user", "What is the temperature in Oslo right now?")]
    with (
        serve(MODEL, "--device", "cpu", "--max-model-len", 2048) as mesh,
        openai.OpenAI(base_url=f"{mesh.url}/v1", api_key="-", timeout=1800) as client,
    ):

        def ask(**fields):
            reply = client.chat.completions.create(
                model=MODEL,
                messages=messages,
                tools=TOOLS,
                temperature=0,
                max_tokens=300,
                extra_body={"thinking_token_budget": 80},
                **fields,
            )
            assert 0 < reply.usage.completion_tokens_details.reasoning_tokens <= 80
            return reply.choices[0]

        first = ask()
        assert first.finish_reason == "tool_calls"
        assert "Oslo" in first.message.reasoning
        (call,) = first.message.tool_calls
        assert json.loads(call.function.arguments) == {"city": "Oslo"}

        messages += [first.message, say("tool", "-17 degrees Celsius", tool_call_id=call.id)]
        named = {"name": "report", "schema": REPORT}
        second = ask(
            response_format={"type": "json_schema", "json_schema": named}, tool_choice="none"
        )
    assert second.finish_reason == "stop"
    report = json.loads(second.message.content)
    jsonschema.validate(report, REPORT)
    assert report == {"city": "Oslo", "celsius": -17}
