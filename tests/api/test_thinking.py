"""Each way to switch reasoning asks the template for the same."""

import pytest

from replique.api.chat import ChatRequest
from replique.api.responses_request import ResponsesRequest

USER = {"role": "user", "content": "Hi"}


def over_chat(**fields):
    request = ChatRequest.parse({"messages": [USER], **fields})
    return request.reasoning_effort, request.thinking_token_budget, request.include_reasoning


def over_responses(**fields):
    request = ResponsesRequest.parse({"input": "Hi", **fields})
    chat, _ = request.as_chat()
    return chat.reasoning_effort, request.thinking_token_budget, chat.include_reasoning


@pytest.mark.parametrize("read", [over_chat, over_responses])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"thinking": {}}, (None, None, None)),
        ({"thinking": False}, ("none", None, None)),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "low"}, ("none", None, None)),
        ({"thinking": {"type": "enabled"}, "reasoning_effort": "low"}, ("low", None, None)),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, ("high", 9, None)),
        ({"thinking": {"type": "adaptive", "display": "omitted"}}, ("high", None, False)),
    ],
)
def test_anthropics_field_is_read_on_openais_routes(read, fields, expected):
    assert read(**fields) == expected


@pytest.mark.parametrize(("given", "effort"), [(True, "medium"), (False, "none"), ("low", "low")])
def test_a_chats_reasoning_may_be_a_flag_or_an_effort(given, effort):
    assert over_chat(reasoning=given) == (effort, None, None)


@pytest.mark.parametrize("content", ["Hm", [{"text": "Hm"}]])
def test_a_reasoning_items_content_may_be_a_string(content):
    items = [USER, {"type": "reasoning", "content": content}, USER | {"role": "assistant"}]
    chat, _ = ResponsesRequest.parse({"input": items}).as_chat()
    assert chat.messages[1].reasoning_content == "Hm"
