"""A model that was trained on tools decides for itself."""

import json

import pytest

from tests.support.mesh import serve
from tests.support.templates import GRANITE_MODEL, say, tool

pytestmark = pytest.mark.slow

TOOLS = [tool("get_weather", city={"type": "string"}), tool("get_price", ticker={"type": "string"})]


def test_granite_calls_a_tool_and_uses_its_result():
    from openai import OpenAI

    with (
        serve(
            GRANITE_MODEL, "--device", "cpu", "--max-model-len", "2048", "--kv-cache-tokens", "4096"
        ) as mesh,
        OpenAI(base_url=f"{mesh.url}/v1", api_key="unused") as client,
    ):
        asked = {"model": mesh.model, "tools": TOOLS, "temperature": 0, "max_tokens": 60}
        messages = [say("user", "What is the weather in Boston right now?")]
        first = client.chat.completions.create(**asked, messages=messages, tool_choice="auto")
        assert first.choices[0].finish_reason == "tool_calls"
        (call,) = first.choices[0].message.tool_calls
        assert call.function.name == "get_weather"
        assert json.loads(call.function.arguments) == {"city": "Boston"}

        result = say("tool", '{"celsius": 17, "sky": "clear"}', tool_call_id=call.id)
        messages += [first.choices[0].message, result]
        second = client.chat.completions.create(**asked, messages=messages)
        assert "17" in second.choices[0].message.content
