"""A mixture of experts that was trained on tools, and so decides for itself."""

import json

import pytest

from replique.cli import main
from tests.support.mesh import serve
from tests.support.templates import GRANITE_MODEL, say, tool

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

TOOLS = [tool("get_weather", city={"type": "string"}), tool("get_price", ticker={"type": "string"})]


@pytest.fixture(scope="module")
def mesh():
    small = ("--max-model-len", "2048", "--kv-cache-tokens", "8192")
    with serve(GRANITE_MODEL, "--device", "cpu", *small) as service:
        yield service


def test_granite_calls_a_tool_and_uses_its_result(address, mesh):
    from openai import OpenAI

    with OpenAI(**address, max_retries=0) as client:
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


def test_granite_passes_the_determinism_check(mesh):
    assert main(["check", mesh.url, "--requests", "16", "--max-tokens", "32"]) == 0
