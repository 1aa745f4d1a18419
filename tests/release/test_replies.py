"""Every route, with the fields of its replies and streams."""

import json

import pytest

from tests.support.offline import CHAT, COMPLETIONS, RESPONSES, TOOL, user
from tests.support.shapes import assert_matches

Y, Z = 59, 60
ZZ = {"logit_bias": {Z: 100}, "max_tokens": 2, "seed": 5}
CALLING = {"max_tokens": 80, "finish_within_limit": True, "seed": 5, "parallel_tool_calls": False}

ENVELOPE = {"id": str, "created": int, "model": str, "system_fingerprint": str, "seed": 5}
USAGE = {"prompt_tokens": int, "completion_tokens": 2, "total_tokens": int}
ENDING = {"index": 0, "finish_reason": "length", "stop_reason": None, "token_ids": [Z, Z]}
ALTERNATIVE = {"token": str, "logprob": float, "bytes": list}
LOGPROB = {"token": "Z", "logprob": float, "bytes": [ord("Z")], "top_logprobs": [ALTERNATIVE] * 2}
CALL = {"id": str, "type": "function", "function": {"name": "forecast", "arguments": str}}
NAMED = {"type": "function", "function": {"name": "forecast"}}
FORCED_CALLS = [
    "required",
    NAMED,
    {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}},
]
RESPONSE = {
    **dict.fromkeys(("id", "model", "system_fingerprint"), str),
    "object": "response",
    "created_at": int,
    "seed": 5,
    "error": None,
    "truncation": "disabled",
    "usage": dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), int),
}
RESPONSE_EVENTS = [
    "response.created",
    "response.in_progress",
    "response.output_item.added",
    "response.output_item.done",
    "response.completed",
]
TEXT_EVENTS = [
    "response.content_part.added",
    "response.output_text.delta",
    "response.output_text.done",
    "response.content_part.done",
]
CALL_EVENTS = ["response.function_call_arguments.delta", "response.function_call_arguments.done"]


@pytest.fixture(scope="module")
def stream(client):
    def stream(route, **body):
        response = client.post(route, json=body | {"stream": True}).raise_for_status()
        assert response.headers["content-type"].startswith("text/event-stream")
        events = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
        assert route == RESPONSES or events.pop() == "[DONE]"
        return list(map(json.loads, events))

    return stream


def test_routes_that_describe_the_server(client, tiny_mesh):
    for route in ("/health", "/health_generate", "/ping", "/metrics"):
        assert client.get(route).status_code == 200, route
    assert_matches(client.get("/version").json(), {"version": str})
    card = {"id": tiny_mesh.model, "object": "model", "created": int, "owned_by": str}
    card |= {"max_model_len": 2048, "system_fingerprint": str}
    assert_matches(client.get("/v1/models").json(), {"object": "list", "data": [card]})
    assert_matches(client.get(f"/v1/models/{tiny_mesh.model}").json(), card)
    assert client.get("/ping", headers={"X-Request-Id": "mine"}).headers["X-Request-Id"] == "mine"


def test_chat(post):
    options = {"logprobs": True, "top_logprobs": 2, "return_token_ids": True, "prompt_logprobs": 1}
    reply = post(CHAT, messages=user("X"), **ZZ, **options)
    message = {"role": "assistant", "content": "ZZ"}
    choice = ENDING | {"message": message, "logprobs": {"content": [LOGPROB] * 2}}
    expected = {"object": "chat.completion", "choices": [choice], "prompt_token_ids": [int, ...]}
    assert_matches(reply, ENVELOPE | expected | {"usage": USAGE})
    assert_prompt_logprobs(reply["prompt_logprobs"], reply["prompt_token_ids"])


def assert_prompt_logprobs(positions, prompt):
    entry = {"logprob": float, "decoded_token": str}
    assert_matches(positions, [None, *({str(token): entry} for token in prompt[1:])])
    assert 1 in [each.get("rank") for each in positions[-1].values()]


def test_completions(post):
    reply = post(COMPLETIONS, prompt="YZ", **ZZ, logprobs=2, return_token_ids=True)
    logprobs = {"tokens": ["Z", "Z"], "token_logprobs": [float] * 2, "top_logprobs": [dict] * 2}
    choice = ENDING | {"text": "ZZ", "logprobs": logprobs | {"text_offset": [int] * 2}}
    choice["prompt_token_ids"] = [Y, Z]
    expected = {"object": "text_completion", "choices": [choice], "usage": USAGE}
    assert_matches(reply, ENVELOPE | expected)

    def first_choice(**options):
        return post(COMPLETIONS, prompt="YZ", **ZZ | options)["choices"][0]

    assert_prompt_logprobs(first_choice(prompt_logprobs=1)["prompt_logprobs"], [Y, Z])
    scored = {"text": "YZ", "logprobs": {"token_logprobs": [None, float]}}
    assert_matches(first_choice(echo=True, logprobs=0, max_tokens=0), scored)
    named = first_choice(logprobs=0, return_tokens_as_token_ids=True)["logprobs"]["tokens"]
    assert named == [f"token_id:{Z}"] * 2
    assert_matches(first_choice(stop="Z"), {"finish_reason": "stop", "stop_reason": "Z"})
    assert_matches(first_choice(stop_token_ids=[Z]), {"finish_reason": "stop", "stop_reason": Z})
    assert first_choice(regex="Z*", finish_within_limit=True)["steered"] is True


@pytest.mark.parametrize(
    ("route", "prompt", "kind"),
    [
        (CHAT, {"messages": user("X")}, "chat.completion.chunk"),
        (COMPLETIONS, {"prompt": "X"}, "text_completion"),
    ],
)
def test_streamed_choices(stream, route, prompt, kind):
    *chunks, last = stream(route, **prompt, **ZZ, stream_options={"include_usage": True})
    assert_matches(chunks, [ENVELOPE | {"object": kind, "choices": [{"index": 0}]}, ...])
    assert_matches(last, {"choices": [], "usage": USAGE})
    choices = [chunk["choices"][0] for chunk in chunks]
    pieces = [each["delta"].get("content") if route == CHAT else each["text"] for each in choices]
    assert ("".join(filter(None, pieces)), choices[-1]["finish_reason"]) == ("ZZ", "length")
    options = {"include_usage": True, "continuous_usage_stats": True}
    assert_matches(stream(route, **prompt, **ZZ, stream_options=options), [{"usage": dict}, ...])
    assert not any(chunk.get("usage") for chunk in stream(route, **prompt, **ZZ))


def test_tool_calls(post, stream):
    request = {"messages": user("X"), "tools": [TOOL]}
    for choice in FORCED_CALLS:
        reply = post(CHAT, **request, **CALLING, tool_choice=choice)
        expected = {"finish_reason": "tool_calls", "message": {"tool_calls": [CALL]}}
        assert_matches(reply["choices"], [expected])
    chunks = stream(CHAT, **request, **CALLING, tool_choice="required")
    calls = [call for each in chunks for call in each["choices"][0]["delta"].get("tool_calls", [])]
    assert_matches(calls[0], CALL | {"index": 0})
    arguments = reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]
    streamed = "".join(call["function"]["arguments"] for call in calls)
    assert json.loads(streamed).keys() == json.loads(arguments).keys() == {"city", "days"}

    def prompt(**options):
        return post(CHAT, **ZZ, return_token_ids=True, **options)["prompt_token_ids"]

    assert prompt(**request) == prompt(**request, tool_choice="auto")
    # The release took the tools out of the prompt, which was a fault. Only calling is off.
    assert prompt(**request) == prompt(**request, tool_choice="none") != prompt(messages=user("X"))


def test_every_kind_of_message_reaches_the_prompt(post):
    def prompt(route, **fields):
        ids = post(route, **ZZ, return_token_ids=True, **fields)["prompt_token_ids"]
        return post("/detokenize", tokens=ids)["text"]

    function = {"name": "NAME", "arguments": '{"ARGUMENT": 1}'}
    parts = [{"type": "text", "text": "ONE"}, {"type": "text", "text": "TWO"}]
    messages = [
        {"role": "system", "content": "SYSTEM"},
        {"role": "developer", "content": "DEVELOPER"},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": function}]},
        {"role": "tool", "tool_call_id": "c", "content": "RESULT"},
    ]
    items = [
        *messages[1:3],
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "c", **function},
        {"type": "function_call_output", "call_id": "c", "output": "RESULT"},
    ]
    words = ("SYSTEM", "DEVELOPER", "ONE\nTWO", "NAME", "ARGUMENT", "RESULT")
    chat = prompt(CHAT, messages=messages)
    for text in (chat, prompt(RESPONSES, input=items, instructions="SYSTEM")):
        assert [word for word in words if word not in text] == []
    assert chat.endswith("assistant\n")
    assert prompt(CHAT, messages=user("X"), add_generation_prompt=False).endswith("X<|im_end|>\n")
    begun = [*user("X"), {"role": "assistant", "content": "Y"}]
    assert prompt(CHAT, messages=begun, continue_final_message=True).endswith("assistant\nY")


def test_responses(post):
    reply = post(RESPONSES, input="X", **ZZ, top_logprobs=2, return_token_ids=True)
    part = {"type": "output_text", "text": "ZZ", "logprobs": [LOGPROB] * 2}
    expected = {
        "status": "incomplete",
        "incomplete_details": {"reason": "max_output_tokens"},
        "output": [{"type": "message", "id": str, "role": "assistant", "content": [part]}],
        "token_ids": [Z, Z],
        "prompt_token_ids": [int, ...],
    }
    assert_matches(reply, RESPONSE | expected)

    included = post(RESPONSES, input="X", **ZZ, include=["message.output_text.logprobs"])
    assert_matches(included["output"], [{"content": [{"logprobs": [{"token": "Z"}] * 2}]}])
    for form, text in [
        ({"type": "json_schema", "name": "seven", "schema": {"const": 7}, "strict": True}, "7"),
        ({"type": "json_object"}, "{}"),
    ]:
        options = {"max_output_tokens": 3, "finish_within_limit": True, "store": False}
        reply = post(RESPONSES, input="X", text={"format": form}, **options)
        output = [{"content": [{"text": text}]}]
        assert_matches(reply, {"status": "completed", "steered": bool, "output": output})


def test_streamed_responses(stream):
    events = stream(RESPONSES, input="X", regex="Z", seed=5)
    assert {event["type"] for event in events} >= {*RESPONSE_EVENTS, *TEXT_EVENTS}
    assert_matches(events[-1], {"type": "response.completed", "response": RESPONSE})
    assert stream(RESPONSES, input="X", **ZZ)[-1]["type"] == "response.incomplete"

    tools = [{"type": "function", **TOOL["function"]}]
    events = stream(RESPONSES, input="X", tools=tools, tool_choice="required", **CALLING)
    assert {event["type"] for event in events} >= {*RESPONSE_EVENTS, *CALL_EVENTS}
    call = {"type": "function_call", "call_id": str, "name": "forecast", "arguments": str}
    assert_matches(events[-1]["response"]["output"], [call])


def test_generate(post, stream):
    request = {"sampling_params": ZZ, "rid": "mine", "return_logprob": True, "top_logprobs_num": 1}
    request |= {"logprob_start_len": 0, "return_text_in_logprobs": True}
    meta_info = {
        "id": "mine",
        "finish_reason": {"type": "length", "length": 2},
        "seed": 5,
        "system_fingerprint": str,
        "prompt_tokens": 2,
        "completion_tokens": 2,
        "cached_tokens": int,
        "input_token_logprobs": [[None, Y, "Y"], [float, Z, "Z"]],
        "output_token_logprobs": [[float, Z, "Z"]] * 2,
        "input_top_logprobs": [None, [[float, int, str]]],
        "output_top_logprobs": [[[float, int, str]]] * 2,
    }
    result = {"text": "ZZ", "output_ids": [Z, Z], "meta_info": meta_info}
    assert_matches(post("/generate", text="YZ", **request), result)
    assert_matches(post("/generate", input_ids=[[Y, Z]], **request), [result])
    assert_matches(stream("/generate", text=["YZ"], **request)[-1], result | {"index": 0})


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_tokens(post, prefix):
    tokenize, detokenize = f"{prefix}/tokenize", f"{prefix}/detokenize"
    expected = {"tokens": [Y, Z], "count": 2, "max_model_len": 2048, "token_strs": ["Y", "Z"]}
    assert_matches(post(tokenize, prompt="YZ", return_token_strs=True), expected)
    assert_matches(post(tokenize, prompt=["Y", "Z"]), {"tokens": [[Y], [Z]], "count": [1, 1]})
    chat = {"messages": user("X"), "tools": [TOOL]}
    used = post(CHAT, **chat, **ZZ, return_token_ids=True)["prompt_token_ids"]
    assert post(tokenize, **chat)["tokens"] == used
    assert_matches(post(detokenize, tokens=[Y, Z]), {"prompt": "YZ", "text": "YZ"})
    assert post(detokenize, tokens=[[Y], [Z]])["text"] == ["Y", "Z"]
