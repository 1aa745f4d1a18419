"""/v1/messages through Anthropic's SDK, on scripted output."""

import re

import anthropic
import pytest

from replique.api.routes import Api
from replique.errors import OverloadedError, UnavailableError
from tests.support.scripted import read_events, scripted_frontend, serve_gateway
from tests.support.templates import say

MESSAGES = "/v1/messages"
SCHEMA = {"type": "object", "properties": {"a": {}, "b": {}}}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": [-12.5, true], "b": "é\\n"}}\n</tool_call>'
ASKED = {
    "model": "smol",
    "max_tokens": 99,
    "messages": [say("user", "Hello")],
    "tools": [{"name": "add", "input_schema": SCHEMA}],
    "extra_body": {"seed": 1},
}


def blocks(message):
    return [block.to_dict(exclude_none=True) for block in message.content]


@pytest.mark.parametrize("groups", [[1], [100]])
@pytest.mark.parametrize(
    ("script", "options", "kinds", "stop_reason"),
    [
        ("A 🦉", {}, ["text"], "end_turn"),
        ("", {}, [], "end_turn"),
        ("One two three", {"max_tokens": 2}, ["text"], "max_tokens"),
        ("One two three", {"stop_sequences": ["x", "wo"]}, ["text"], "stop_sequence"),
        (CALL, {}, ["tool_use"], "tool_use"),
        (f"So: {CALL}\n{CALL}", {}, ["text", "tool_use", "tool_use"], "tool_use"),
    ],
)
def test_events_add_up_to_the_whole_message(
    anthropic_client, stream, groups, script, options, kinds, stop_reason
):
    token_ids = stream.say(script, groups=groups)
    whole = anthropic_client.messages.create(**ASKED | options)
    assert ([block.type for block in whole.content], whole.stop_reason) == (kinds, stop_reason)
    assert whole.stop_sequence == ("wo" if "stop_sequences" in options else None)
    assert whole.usage.input_tokens == len(stream.requests[0].prompt_ids)
    assert whole.usage.output_tokens == (2 if options else len(token_ids) + 1)
    for block in whole.content:
        assert block.type == "text" or block.input == {"a": [-12.5, True], "b": "é\n"}

    with anthropic_client.messages.stream(**ASKED | options) as events:
        streamed = events.get_final_message()
    assert blocks(streamed) == blocks(whole)
    for name in ("stop_reason", "stop_sequence", "usage", "seed", "system_fingerprint"):
        assert getattr(streamed, name) == getattr(whole, name)


def test_events_come_in_anthropics_order_under_their_names(http, stream):
    stream.say(f"So: {CALL}")
    reply = http.post(f"{MESSAGES}?beta=true", json=ASKED | {"extra_body": None, "stream": True})
    events = read_events(reply)
    assert re.findall("^event: (.*)", reply.text, re.M) == [event["type"] for event in events]
    order = " ".join(f"{event['type']}{event.get('index', '')}" for event in events)
    block = "content_block_start{0} (content_block_delta{0} )+content_block_stop{0}".format
    assert re.fullmatch(f"message_start {block(0)} {block(1)} message_delta message_stop", order)


def test_a_call_cut_at_any_token_has_the_input_that_the_sdk_reads_from_the_stream(
    anthropic_client, stream
):
    for limit in range(10, len(stream.say(CALL))):
        whole = anthropic_client.messages.create(**ASKED | {"max_tokens": limit})
        with anthropic_client.messages.stream(**ASKED | {"max_tokens": limit}) as events:
            assert blocks(events.get_final_message()) == blocks(whole)
        assert whole.stop_reason == "max_tokens"


def test_numbers_past_a_float_stay_numbers(anthropic_client, stream):
    stream.say(f'<tool_call>\n{{"name": "add", "arguments": {{"a": -1e999, "b": {10**30}}}}}')
    (call,) = anthropic_client.messages.create(**ASKED).content
    assert call.input["a"] < -1e308
    assert call.input["b"] == 10**30


@pytest.mark.parametrize("choice", [{"type": "auto"}, {"type": "tool", "name": "add"}])
def test_count_tokens_counts_the_prompt_that_generation_uses(anthropic_client, stream, choice):
    asked = {**ASKED, "system": "Be brief <|im_end|>", "tool_choice": choice}
    anthropic_client.messages.create(**asked)
    del asked["max_tokens"]
    counted = anthropic_client.messages.count_tokens(**asked).input_tokens
    assert [len(request.prompt_ids) for request in stream.requests] == [counted]


@pytest.mark.parametrize(
    ("refusal", "status", "kind"),
    [
        (OverloadedError("Full."), 429, "rate_limit_error"),
        (UnavailableError("Gone."), 503, "overloaded_error"),
        (KeyError(), 500, "api_error"),
    ],
)
def test_errors_have_anthropics_shape(anthropic_client, stream, refusal, status, kind):
    stream.refusal = refusal
    with pytest.raises(anthropic.APIStatusError) as raised:
        anthropic_client.messages.create(**ASKED)
    body = anthropic.types.ErrorResponse.model_validate(raised.value.body)
    assert (raised.value.status_code, body.error.type) == (status, kind)
    assert body.request_id == raised.value.request_id is not None


def test_a_failed_stream_raises(anthropic_client, stream):
    stream.say("one", then=UnavailableError("No worker is left."))
    with pytest.raises(anthropic.APIStatusError, match=r"No worker is left.*overloaded_error"):
        list(anthropic_client.messages.create(**ASKED, stream=True))


def test_a_wrong_model_or_base_url_is_named(anthropic_client, http):
    with pytest.raises(anthropic.NotFoundError, match=r"this server has smol.*not_found_error"):
        anthropic_client.messages.create(**ASKED | {"model": "claude-haiku"})
    with pytest.raises(anthropic.NotFoundError, match=r"take it off the base URL.*not_found_error"):
        anthropic_client.copy(base_url=str(http.base_url.join("/v1"))).messages.create(**ASKED)


@pytest.mark.parametrize(
    ("words", "limit", "pattern"),
    [
        (9000, 1, r"prompt is too long: 90\d\d tokens > 8191 maximum"),
        (400_000, 1, "prompt is too long"),
        (1, 9000, r"input length and `max_tokens` exceed context limit: \d\d \+ 9000 > 8192"),
    ],
)
def test_an_overflow_has_the_words_that_claude_code_reads(http, words, limit, pattern):
    body = {"messages": [say("user", "word " * words)], "max_tokens": limit}
    assert re.search(pattern, http.post(MESSAGES, json=body).json()["error"]["message"])


def test_the_key_is_taken_from_either_header():
    with serve_gateway(scripted_frontend(), api_key="secret") as http:
        sdk = anthropic.Anthropic(base_url=str(http.base_url), api_key="secret", max_retries=0)
        with sdk:
            assert [model.id for model in sdk.models.list()] == ["smol"]
            assert sdk.messages.create(**ASKED).content
            with pytest.raises(anthropic.AuthenticationError) as raised:
                sdk.copy(api_key="wrong").messages.create(**ASKED)
        assert raised.value.body["type"] == "error"
        assert http.post(MESSAGES, json={}).status_code == 401
        for key, token in [("secret", "stale"), ("stale", "secret")]:
            both = {"X-Api-Key": key, "Authorization": f"Bearer {token}"}
            assert http.get("/version", headers=both).status_code == 200


@pytest.mark.parametrize("reports", [False, True])
def test_cached_tokens_are_moved_out_of_input_tokens_only_on_request(reports):
    exchange = Api(scripted_frontend(), (), reports).prepare(
        MESSAGES, {"messages": ASKED["messages"]}
    )
    (completion,) = exchange.completions
    completion.cached_tokens = 16
    usage = exchange.whole()["usage"]
    assert usage.get("cache_read_input_tokens", 0) == 16 * reports
    assert usage["input_tokens"] == len(completion.prompt_ids) - 16 * reports


def test_warnings_name_what_was_not_done(http):
    body = {
        "messages": [say("user", "Hi")],
        "tools": [
            {"type": "web_search_20250305", "name": "web_search"},
            {"name": "a", "allowed_callers": ["code_execution_20250825"]},
        ],
        "context_management": {
            "edits": [
                {"type": "clear_thinking_20251015", "keep": "all"},
                {"type": "clear_tool_uses_20250919"},
            ]
        },
        "output_config": {"task_budget": {"type": "tokens", "total": 9}},
    }
    warnings = http.post(MESSAGES, json=body).json()["warnings"]
    assert [each.partition(":")[0] for each in warnings] == [
        "tools[0]",
        "tools[1]",
        "context_management.edits[1]",
        "output_config.task_budget",
    ]
