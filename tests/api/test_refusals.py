"""Bad input gets a 4xx that names the field, whole or streamed, and reaches no worker."""

import copy
import json
import random

import pytest

from tests.support.templates import call, say, tool

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MESSAGES = "/v1/messages"
TOOL = tool("add", a={"type": "integer"})
MINIMAL = {
    CHAT: {"messages": [say("user", "Hi")]},
    COMPLETIONS: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": [say("user", "Hi")]},
    "/tokenize": {},
    "/detokenize": {},
    "/generate": {"text": "Hi"},
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}

REFUSALS = [
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": ["Hi"]}, "messages[0]"),
    (CHAT, {"messages": [{**say("user", "Hi"), "images": ["AAAA"]}]}, "messages[0].images"),
    (CHAT, {"messages": [say("user", [{"image_url": "a"}])]}, "messages[0].content[0].image_url"),
    (CHAT, {"messages": [{"role": "user", "contents": "Hi"}]}, "messages[0].content"),
    (CHAT, {"messages": [say("user", None, parts=[{"text": "Hi"}])]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "tool", "output": "42"}]}, "messages[0].content"),
    (CHAT, {"messages": [say("robot", "Hi")]}, "messages[0].role"),
    (CHAT, {"messages": [say("user", 5)]}, "messages[0].content"),
    (CHAT, {"messages": [say("user", "a\ud83d")]}, "messages[0].content"),
    (CHAT, {"messages": [say("user", ["a", IMAGE])]}, "messages[0].content[1].type"),
    (
        CHAT,
        {"messages": [say("assistant", "", tool_calls=[{}])]},
        "messages[0].tool_calls[0].function",
    ),
    (CHAT, {"messages": [say("user", "word " * 9000)]}, "messages"),
    (CHAT, {"messages": [say("user", "word " * 400_000)]}, "messages"),
    (CHAT, {"temperature": "hot"}, "temperature"),
    (CHAT, {"temperature": True}, "temperature"),
    (CHAT, {"temperature": -1}, "temperature"),
    (CHAT, {"temperature": float("nan")}, "temperature"),
    (CHAT, {"temperature": 10**400}, "temperature"),
    (CHAT, {"temprature": 0}, "temprature"),
    (CHAT, {"top_p": 1.5}, "top_p"),
    (CHAT, {"top_k": -2}, "top_k"),
    (CHAT, {"seed": 2**63}, "seed"),
    (CHAT, {"seed": 1.5}, "seed"),
    (CHAT, {"n": 0}, "n"),
    (CHAT, {"n": 1025}, "n"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"max_completion_tokens": 8190}, "max_completion_tokens"),
    (CHAT, {"max_completion_tokens": "5"}, "max_completion_tokens"),
    (CHAT, {"min_tokens": 9, "max_tokens": 3, "tools": [TOOL]}, "min_tokens"),
    (CHAT, {"min_tokens": 9, "guided_regex": "a"}, "min_tokens"),
    (CHAT, {"logit_bias": {"a": 1}}, "logit_bias.a"),
    (CHAT, {"logit_bias": {"5": 101}}, "logit_bias.5"),
    (CHAT, {"logit_bias": {"-1": 1}}, "logit_bias"),
    (CHAT, {"stop": ["a", ""]}, "stop[1]"),
    (CHAT, {"stop": ["a"] * 129}, "stop"),
    (CHAT, {"stop_token_ids": [49152]}, "stop_token_ids"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 129}, "top_logprobs"),
    (CHAT, {"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
    (CHAT, {"draft_token_ids": [[1], [2]]}, "draft_token_ids"),
    (CHAT, {"draft_token_ids": [10**6]}, "draft_token_ids"),
    (CHAT, {"finish_within_limit": True}, "finish_within_limit"),
    (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
    (CHAT, {"guided_json": "{"}, "guided_json"),
    (CHAT, {"guided_json": {"maximum": float("inf")}}, "guided_json"),
    (CHAT, {"guided_json": {}, "regex": "a"}, "regex"),
    (CHAT, {"guided_choice": []}, "guided_choice"),
    (CHAT, {"guided_grammar": ["root"]}, "guided_grammar"),
    (CHAT, {"structured_outputs": {"grammar": 1}}, "structured_outputs.grammar"),
    (CHAT, {"structured_outputs": {"schema": {}}}, "structured_outputs.schema"),
    (CHAT, {"tools": [TOOL, TOOL]}, "tools[1].function.name"),
    (CHAT, {"tools": [TOOL] * 513}, "tools"),
    (
        CHAT,
        {"tools": [{"function": {"name": "a", "parameters": []}}]},
        "tools[0].function.parameters",
    ),
    (CHAT, {"tools": [TOOL], "tool_choice": tool("other")}, "tool_choice.function.name"),
    (CHAT, {"tools": [TOOL], "tool_choice": "add"}, "tool_choice"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"functions": [TOOL["function"]]}, "functions"),
    (CHAT, {"use_beam_search": True}, "use_beam_search"),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities[1]"),
    (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
    (CHAT, {"model": 5}, "model"),
    (CHAT, {"messages": [say("user", "")] * 32_769}, "messages"),
    (CHAT, {"extra_body": {"guided_regex": "a"}}, "extra_body"),
    (CHAT, {"sampling_params": {"temperature": 0}}, "sampling_params"),
    (CHAT, {"guided_json": {}, "guided_whitespace_pattern": ""}, "guided_whitespace_pattern"),
    (CHAT, {"tools": [{"name": "a", "input_schema": {"type": "object"}}]}, "tools[0].input_schema"),
    (CHAT, {"tools": [{"name": "a", "paramters": {}}]}, "tools[0].paramters"),
    (CHAT, {"tools": [TOOL], "guided_choice": ["a", "<tool_call>{}"]}, "guided_choice"),
    (CHAT, {"web_search_options": {}}, "web_search_options"),
    (CHAT, {"thinking_token_budget": -2}, "thinking_token_budget"),
    (CHAT, {"stop_sequences": ["a"]}, "stop_sequences"),
    (COMPLETIONS, {"prompt": ""}, "prompt"),
    (COMPLETIONS, {"prompt": []}, "prompt"),
    (COMPLETIONS, {"prompt": ["a", 1]}, "prompt"),
    (COMPLETIONS, {"prompt": [True]}, "prompt"),
    (COMPLETIONS, {"prompt": [[1], [-1]]}, "prompt[1]"),
    (COMPLETIONS, {"prompt": ["a"] * 33, "n": 32}, "prompt"),
    (COMPLETIONS, {"logprobs": -1}, "logprobs"),
    (COMPLETIONS, {"best_of": 3}, "best_of"),
    (COMPLETIONS, {"suffix": "end"}, "suffix"),
    (COMPLETIONS, {"lora_path": "adapter"}, "lora_path"),
    (RESPONSES, {"input": []}, "input"),
    (RESPONSES, {"input": [say("user", [{"type": "input_image"}])]}, "input[0].content[0].type"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPONSES, {"tools": [{"type": "functoin"}]}, "tools[0].type"),
    (RESPONSES, {"max_output_tokens": 10**6}, "max_output_tokens"),
    (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    (RESPONSES, {"input": [{"type": "function_call", "name": "a"}] * 1025}, "input[1024]"),
    ("/generate", {"text": []}, "text"),
    ("/generate", {"sampling_params": [{"n": 0}] * 2}, "sampling_params"),
    ("/generate", {"return_logprob": True, "logprob_start_len": 2**31}, "logprob_start_len[0]"),
    ("/tokenize", {"prompt": [""] * 32_769}, "prompt"),
    ("/detokenize", {"tokens": [[]] * 32_769}, "tokens"),
    ("/generate", {"sampling_param": {}}, "sampling_param"),
    ("/tokenize", {}, "prompt"),
    ("/tokenize", {"prompt": ["a" * 2**21] * 3}, "prompt"),
    ("/tokenize", {"messages": [say("user", "a" * 2**22)]}, "messages"),
    (COMPLETIONS, {"prompt": "é" * (2**21 + 1), "truncate_prompt_tokens": 5}, "prompt"),
    ("/detokenize", {"tokens": [2**40]}, "tokens"),
]


@pytest.mark.parametrize(("route", "fields", "field"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_a_refusal_names_the_field(http, stream, route, fields, field):
    reply = http.post(route, content=json.dumps({**MINIMAL[route], **fields, "stream": True}))
    error = reply.json()["error"]
    assert (reply.status_code, error["type"], error["param"]) == (
        400,
        "invalid_request_error",
        field,
    )
    assert error["message"].startswith(f"{field}: ")
    assert not stream.requests


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"a":' * 5000, b"1" * 10**5], ids=len
)
def test_a_body_that_is_no_json_object_is_refused(http, body):
    reply = http.post(CHAT, content=body)
    assert reply.status_code == 400
    assert reply.json()["error"]["message"].startswith("The body ")


@pytest.mark.parametrize(
    ("fields", "missing"),
    [
        ({"grammar": "root ::= a"}, "structured_outputs.grammar"),
        ({"response_format": {"type": "structural_tag"}}, "structural tags"),
        ({"messages": [say("user", [IMAGE])]}, "images"),
        ({"use_beam_search": True}, "beam search"),
        ({"lora_path": "adapter"}, "--enable-lora"),
    ],
)
def test_what_is_missing_is_named(http, fields, missing):
    assert missing in http.post(CHAT, json={**MINIMAL[CHAT], **fields}).json()["error"]["message"]


def test_a_message_with_no_text_at_all_is_accepted(http):
    body = {"messages": [{"role": "user", "id": "m1"}], "max_tokens": 1}
    assert http.post(CHAT, json=body).status_code == 200


def test_no_field_of_openais_sdk_is_taken_for_a_misspelling(http):
    from openai.types import chat, completion_create_params, responses

    for route, fields in [
        (CHAT, chat.completion_create_params.CompletionCreateParamsBase),
        (COMPLETIONS, completion_create_params.CompletionCreateParamsBase),
        (RESPONSES, responses.response_create_params.ResponseCreateParamsBase),
    ]:
        assert len(fields.__annotations__) > 10
        for name in fields.__annotations__:
            assert "did you mean" not in http.post(route, json={name: "x"}).text


def test_unknown_models_and_routes_are_not_found(http):
    reply = http.post(CHAT, json={**MINIMAL[CHAT], "model": "other"})
    assert (reply.status_code, reply.json()["error"]["code"]) == (404, "model_not_found")
    assert http.get("/v1/models/other").status_code == 404
    assert "must end in /v1" in http.post("/chat/completions").json()["error"]["message"]
    assert http.get(CHAT).status_code == 405


def test_more_prompt_logprobs_than_a_gateway_can_hold_are_refused(http, stream):
    body = {"prompt": [5] * 8000, "n": 16, "echo": True, "logprobs": 128}
    assert "logprobs of its prompts" in http.post(COMPLETIONS, json=body).json()["error"]["message"]
    assert not stream.requests


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (COMPLETIONS, {"prompt": [5] * 9000}),
        (COMPLETIONS, {"prompt": "word " * 400_000}),
        (COMPLETIONS, {"max_tokens": 8192}),
        (CHAT, {"max_completion_tokens": 8190}),
        (RESPONSES, {"max_output_tokens": 10**6}),
        (MESSAGES, {"max_tokens": 10**6}),
        ("/generate", {"sampling_params": {"max_new_tokens": 9000}}),
        (CHAT, {"max_tokens": 2**53 - 1}),
        (CHAT, {"min_tokens": 8190}),
        (COMPLETIONS, {"min_tokens": 2**31}),
        (RESPONSES, {"input": "word " * 10**6, "truncation": "auto"}),
    ],
)
def test_an_overflow_has_the_code_and_the_phrase_that_agents_look_for(http, route, fields):
    error = http.post(route, json={**MINIMAL[route], **fields}).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "this model's maximum context length is 8192 tokens" in error["message"]


def test_quoting_that_phrase_does_not_make_an_overflow(http):
    body = {**MINIMAL[CHAT], "tools": [TOOL], "tool_choice": tool("maximum context length")}
    assert http.post(CHAT, json=body).json()["error"]["code"] == "invalid_request"


@pytest.mark.parametrize("depth", [201, 500, 5000])
def test_deep_nesting_is_named(http, depth):
    reply = http.post(CHAT, content='{"a":' * depth + "1" + "}" * depth)
    assert reply.json()["error"]["message"] == "The body is nested more than 200 deep."


HISTORY = [
    say("system", [{"type": "text", "text": "a"}]),
    say("assistant", None, tool_calls=[call("a", "add", "{}")], name="n"),
    say("tool", "b", tool_call_id="a"),
]
SAMPLING = {"stop": ["a"], "logit_bias": {"5": 1}, "seed": 1, "n": 1, "max_tokens": 4, "top_k": 2}
SHAPE = {"type": "json_schema", "json_schema": {"schema": {"properties": {"a": {}}}}}
SUM = {"name": "add", "input_schema": TOOL["function"]["parameters"]}
CUSTOM = {"type": "custom", "name": "c", "format": {"type": "text"}}
TURNS = [
    say("user", [{"type": "document", "title": "t", "source": {"type": "text", "data": "a"}}]),
    say("assistant", [{"type": "thinking", "thinking": ""}, {"type": "tool_use", "name": "add"}]),
    say(
        "user", [{"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "a"}]}]
    ),
    say("system", [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "add"}}]),
]
RICH = {
    MESSAGES: {
        "system": [{"type": "text", "text": "a"}],
        "messages": TURNS,
        "tools": [{**SUM, "input_examples": [{}]}, {"type": "bash_20250124", "name": "bash"}],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {}}},
        "context_management": {"edits": [{"keep": "all"}]},
        "stream": True,
    },
    CHAT: {
        **SAMPLING,
        "messages": HISTORY,
        "tools": [TOOL],
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto", "tools": [TOOL]},
        },
        "response_format": SHAPE,
        "chat_template_kwargs": {"template_date": "2020-01-01"},
        "continue_final_message": True,
    },
    COMPLETIONS: {**SAMPLING, "prompt": [[5]], "echo": True, "logprobs": 1, "draft_token_ids": [5]},
    RESPONSES: {
        "input": [
            say("user", "a"),
            {"type": "function_call", "name": "add", "arguments": "{}"},
            {"type": "custom_tool_call", "namespace": "n", "name": "c", "input": "a"},
            {"type": "tool_search_output", "tools": [CUSTOM]},
        ],
        "tools": [
            {"type": "function", **TOOL["function"]},
            {"type": "namespace", "name": "n", "description": "d", "tools": [CUSTOM]},
            {"type": "tool_search", "execution": "client", "description": "d"},
        ],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "add"}, {"type": "namespace", "name": "n"}],
        },
        "metadata": {"a": 1},
        "stream": True,
    },
    "/generate": {
        "input_ids": [[5]],
        "sampling_params": [SAMPLING],
        "return_logprob": True,
        "logprob_start_len": 0,
    },
    "/tokenize": {"messages": HISTORY, "tools": [TOOL]},
    "/detokenize": {"tokens": [5]},
}
ODD = [
    None,
    True,
    0,
    -1,
    0.5,
    2**31,
    10**30,
    float("nan"),
    "",
    "a",
    "\\ud83d",
    [],
    [[]],
    [None],
    {},
    {"": []},
]


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("route", RICH)
@pytest.mark.parametrize("tries", [3, pytest.param(len(ODD), marks=pytest.mark.slow)])
def test_no_odd_value_in_any_place_is_a_server_error(http, route, tries):
    generator, body = random.Random(0), json.loads(json.dumps(RICH[route]))
    assert http.post(route, json=body).status_code == 200
    for holder, key in list(places(body)):
        original = holder[key]
        for odd in generator.sample(ODD, tries):
            holder[key] = copy.deepcopy(odd)
            reply = http.post(route, content=json.dumps(body))
            assert reply.status_code in (200, 400), body
            assert "internal_error" not in reply.text, body
        holder[key] = original
