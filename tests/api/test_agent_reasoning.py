"""Reasoning as Messages' thinking blocks and Responses' reasoning items, out and back in."""

from types import SimpleNamespace

import anthropic
import openai
import pytest

from replique.api.responses_request import ResponsesRequest
from replique.api.routes import Api
from replique.errors import RequestError
from replique.frontend import Frontend
from tests.support.families import write_family
from tests.support.scripted import END, ScriptedStream, serve_gateway
from tests.support.templates import call, say, tool

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
THOUGHT = "Use 🦉 <tool_call>?"
CALL = '<tool_call>\n{"name": "add", "arguments": {}}\n</tool_call>'
HI = say("user", "Hi")
ADD = tool("add")
FOR_MESSAGES = {
    "model": "smol",
    "max_tokens": 200,
    "messages": [HI],
    "tools": [{"name": "add", "description": "Does add.", "input_schema": {"type": "object"}}],
    "extra_body": {"seed": 1},
}
FOR_RESPONSES = {
    "model": "smol",
    "input": [HI],
    "tools": [{"type": "function", **ADD["function"], "strict": False}, {"type": "web_search"}],
    "temperature": 0,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Qwen3's template, served without --reasoning-parser."""
    folder = write_family(tmp_path_factory.mktemp("qwen3"), "qwen3")
    frontend = Frontend(folder, ScriptedStream())
    checked = {"api_key": "-", "max_retries": 0, "_strict_response_validation": True}
    with (
        serve_gateway(frontend) as http,
        anthropic.Anthropic(base_url=str(http.base_url), **checked) as anthropics,
        openai.OpenAI(base_url=str(http.base_url.join("/v1")), **checked) as openais,
    ):
        yield SimpleNamespace(
            frontend=frontend, messages=anthropics.messages, responses=openais.responses
        )


@pytest.fixture
def thought_tokens(server):
    """The model thinks, says a word and calls."""
    pieces = ["<think>", THOUGHT, f"</think>\n\nSo.{CALL}"]
    start, thoughts, rest = (
        server.frontend.tokenizer.encode(each, add_special_tokens=False) for each in pieces
    )
    assert END not in start + thoughts + rest
    server.frontend.stream.say(start + thoughts + rest, groups=[1, 4, 9])
    return len(thoughts)


def last_prompt(server):
    return server.frontend.tokenizer.decode(server.frontend.stream.requests[-1].prompt_ids)


def prepared(server, route, **body):
    body |= {"seed": 1, "input" if route == RESPONSES else "messages": body.pop("turns", [HI])}
    return Api(server.frontend).prepare(route, body).completions[0].next_request("")


@pytest.mark.parametrize(("display", "shown"), [("summarized", THOUGHT), ("omitted", "")])
def test_thinking_comes_as_a_block_and_goes_back_to_the_template(
    server, thought_tokens, display, shown
):
    asked = FOR_MESSAGES | {"thinking": {"type": "adaptive", "display": display}}
    whole = server.messages.create(**asked)
    thinking, text, use = whole.content
    assert (thinking.thinking, text.text, use.name) == (shown, "So.", "add")
    assert thinking.signature
    assert whole.usage.output_tokens_details.thinking_tokens == thought_tokens

    with server.messages.stream(**asked) as events:
        streamed = events.get_final_message()
    assert (streamed.content[0], streamed.usage) == (thinking, whole.usage)

    result = {"type": "tool_result", "tool_use_id": use.id, "content": "3"}
    turns = [HI, say("assistant", streamed.content), say("user", [result])]
    server.messages.create(**asked | {"messages": turns})
    assert f"<think>\n{THOUGHT}\n</think>\n\nSo.\n{CALL}<|im_end|>" in last_prompt(server)
    del asked["max_tokens"]
    counted = server.messages.count_tokens(**asked | {"messages": turns})
    assert counted.input_tokens == len(server.frontend.stream.requests[-1].prompt_ids)


@pytest.mark.parametrize(("limit", "kinds"), [(200, ["message", "function_call"]), (9, [])])
def test_reasoning_comes_as_an_item(server, thought_tokens, limit, kinds):
    asked = FOR_RESPONSES | {"max_output_tokens": limit}
    whole = server.responses.create(**asked)
    assert [item.type for item in whole.output] == ["reasoning", *kinds]
    text = whole.output[0].content[0].text
    assert text == THOUGHT if kinds else THOUGHT.startswith(text)
    assert whole.usage.output_tokens_details.reasoning_tokens == min(thought_tokens, limit - 1)

    with server.responses.stream(**asked) as stream:
        events = list(stream)
    assert [event.item for event in events if event.type.endswith("item.done")] == whole.output
    deltas = [event for event in events if event.type == "response.reasoning_text.delta"]
    assert "".join(event.delta for event in deltas) == text


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_a_responses_items_go_back_as_one_turn_in_any_order(server, thought_tokens, order):
    output = server.responses.create(**FOR_RESPONSES).output
    result = {"type": "function_call_output", "call_id": output[2].call_id, "output": "3"}
    items = [HI, *(output[index].model_dump() for index in order), result]
    server.responses.create(**FOR_RESPONSES | {"input": items})
    assert f"<think>\n{THOUGHT}\n</think>\n\nSo.\n{CALL}<|im_end|>" in last_prompt(server)


def test_a_call_and_then_text_are_one_turn(server):
    items = [
        HI,
        {"type": "function_call", "call_id": "a", "name": "add", "arguments": "{}"},
        say("assistant", "So."),
        {"type": "function_call_output", "call_id": "a", "output": "3"},
    ]
    turn = say("assistant", "So.", tool_calls=[call("a", "add", "{}")])
    chat = prepared(server, CHAT, turns=[HI, turn, say("tool", "3", tool_call_id="a")])
    assert prepared(server, RESPONSES, turns=items) == chat


def test_reasoning_that_led_to_no_reply_is_no_turn(server):
    cut = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]}
    assert prepared(server, RESPONSES, turns=[HI, cut]) == prepared(server, RESPONSES)


@pytest.mark.parametrize(("context", "earlier"), [("all_turns", "Hm"), ("current_turn", None)])
def test_the_context_says_whose_reasoning_is_kept(context, earlier):
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]}
    body = {"input": [HI, thought, say("assistant", "So.")] * 2, "reasoning": {"context": context}}
    chat, _ = ResponsesRequest.parse(body).as_chat()
    assert [message.reasoning_content for message in chat.messages[1::2]] == [earlier, "Hm"]


def test_a_request_with_plain_functions_keeps_reasoning_in_its_text(server, thought_tokens):
    reply = server.responses.create(**FOR_RESPONSES | {"tools": FOR_RESPONSES["tools"][:1]})
    assert reply.output_text == f"<think>{THOUGHT}</think>\n\nSo."


@pytest.mark.parametrize(
    ("messages", "chat"),
    [
        ({}, {}),
        ({"thinking": {"type": "enabled", "budget_tokens": 7}}, {"thinking_token_budget": 7}),
        (
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}},
            {"chat_template_kwargs": {"enable_thinking": False}},
        ),
    ],
)
def test_thinking_sets_the_switch_and_the_budget(server, messages, chat):
    assert prepared(server, MESSAGES, **messages) == prepared(server, CHAT, **chat)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        (
            {"thinking": {"type": "enabled", "budget_tokens": 7}, "thinking_token_budget": 8},
            "thinking_token_budget",
        ),
        ({"thinking": {"type": "enabled", "budget_tokens": -2}}, "thinking.budget_tokens"),
        (
            {"turns": [say("assistant", [{"type": "thinking", "signature": "replique.1.?"}])]},
            "messages[0].content[0].signature",
        ),
    ],
)
def test_a_refusal_names_the_field(server, body, field):
    with pytest.raises(RequestError) as raised:
        prepared(server, MESSAGES, **body)
    assert raised.value.field == field


def test_a_signature_of_version_1_still_gives_its_thinking(server):
    def prompt(**block):
        turn = say("assistant", [{"type": "thinking", **block}, {"type": "tool_use", "name": "a"}])
        return prepared(server, MESSAGES, turns=[HI, turn, say("user", [{"type": "tool_result"}])])

    assert prompt(signature="replique.1.SG0gw6k=") == prompt(thinking="Hm é") != prompt()
