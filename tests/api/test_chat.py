import openai
import pytest

from replique.errors import UnavailableError
from tests.support.scripted import END, read_events
from tests.support.templates import say, tool

ROUTE = "/v1/chat/completions"
HELLO = {"model": "smol", "messages": [say("user", "Hello")], "seed": 3}
TOOLS = [tool("add", a={"type": "integer"})]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 12}}\n</tool_call>'


@pytest.mark.parametrize("groups", [[1], [3, 1, 7], [100]])
def test_the_sdk_rebuilds_the_whole_reply_from_the_stream(client, stream, groups):
    stream.say(f"🦉 first.{CALL}\n{CALL}", groups=groups)
    asked = {**HELLO, "tools": TOOLS, "n": 2, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**asked)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    usage = {"include_usage": True}
    for chunk in client.chat.completions.create(**asked, stream=True, stream_options=usage):
        state.handle_chunk(chunk)
    rebuilt = state.get_final_completion()

    def essence(reply):
        for choice in reply.choices:
            yield choice.message.content, choice.finish_reason, choice.logprobs.content
            for call in choice.message.tool_calls:
                yield call.id, call.function.name, call.function.arguments

    assert list(essence(rebuilt)) == list(essence(whole))
    assert (rebuilt.usage, rebuilt.system_fingerprint) == (whole.usage, whole.system_fingerprint)
    message = whole.choices[1].message
    assert message.content == "🦉 first."
    assert [call.function.arguments for call in message.tool_calls] == ['{"a": 12}'] * 2


def test_role_id_and_name_are_streamed_once(http, stream):
    stream.say(CALL)
    *chunks, done = read_events(http.post(ROUTE, json={**HELLO, "tools": TOOLS, "stream": True}))
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    first, *rest = [call for delta in deltas for call in delta.get("tool_calls", [])]
    assert [delta["role"] for delta in deltas if "role" in delta] == ["assistant"]
    assert (first["id"][:5], first["function"]["name"]) == ("call_", "add")
    assert len(rest) > 2
    assert all(
        set(call) == {"index", "function"} and "name" not in call["function"] for call in rest
    )
    assert (chunks[-1]["choices"][0]["finish_reason"], done) == ("tool_calls", "[DONE]")


def test_a_forced_call_begins_in_the_prompt(client, stream):
    stream.say(' {"a": 1}}')
    named = {"type": "function", "function": {"name": "add"}}
    reply = client.chat.completions.create(**HELLO, tools=TOOLS, tool_choice=named)
    (call,) = reply.choices[0].message.tool_calls
    assert (reply.choices[0].message.content, call.function.arguments) == (None, '{"a": 1}')

    cut = client.chat.completions.create(**HELLO, tools=TOOLS, tool_choice=named, max_tokens=1)
    assert cut.choices[0].finish_reason == "length"
    assert cut.choices[0].message.tool_calls[0].function.name == "add"


def test_tool_choice_none_keeps_the_prompt_and_reads_no_call(client, stream):
    stream.say(CALL)
    reply = client.chat.completions.create(**HELLO, tools=TOOLS, tool_choice="none")
    client.chat.completions.create(**HELLO, tools=TOOLS)
    none, auto = stream.requests
    assert none.prompt_ids == auto.prompt_ids
    assert reply.choices[0].message.content == CALL


def test_logprob_bytes_decode_to_the_text(client, stream):
    stream.say("🦉<filename>é")
    choice = client.chat.completions.create(**HELLO, logprobs=True).choices[0]
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    assert entries[0].token.startswith("bytes:\\xf0")
    assert entries[-1].token == "<|im_end|>"


def test_token_ids_are_returned_whole_and_streamed(http, stream):
    script = stream.say("one two three", groups=[2])
    asked = {**HELLO, "return_token_ids": True}
    whole = http.post(ROUTE, json=asked).json()
    usage = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last, _ = read_events(
        http.post(ROUTE, json={**asked, "stream": True, "stream_options": usage})
    )
    streamed = [token for chunk in chunks for token in chunk["choices"][0].get("token_ids", [])]
    assert streamed == whole["choices"][0]["token_ids"] == [*script, END]
    assert (
        chunks[0]["prompt_token_ids"] == whole["prompt_token_ids"] == stream.requests[0].prompt_ids
    )
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [0, 2, 4]
    assert (last["choices"], last["usage"]) == ([], whole["usage"])


def test_nulls_and_other_clients_fields_are_accepted(http, stream):
    nulls = "temperature max_tokens stop tools tool_choice response_format n logprobs stream model"
    extras = {"user": "u", "metadata": {"a": 1}, "store": True, "service_tier": "auto", "tools": []}
    history = [
        {
            "role": "assistant",
            "content": "Hi",
            "tool_calls": None,
            "audio": None,
            "annotations": [],
        },
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, "Yes"]},
        {"role": "user", "content": [{"type": "text", "text": "A", "cache_control": {}}]},
    ]
    body = {**dict.fromkeys(nulls.split()), **extras, "messages": history}
    assert http.post(ROUTE, json=body).json()["model"] == "smol"
    http.post(ROUTE, json={**HELLO, "max_tokens": 5, "max_completion_tokens": 7.0})
    assert [request.sampling.max_tokens for request in stream.requests] == [None, 7]


def test_a_lost_worker_is_an_error_and_never_a_stop(client, stream):
    stream.say("one two", then=UnavailableError("No worker is left."))
    chunks = []
    with pytest.raises(openai.APIError, match="No worker is left"):
        chunks.extend(client.chat.completions.create(**HELLO, stream=True))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "one two"
    assert not any(chunk.choices[0].finish_reason for chunk in chunks)
    with pytest.raises(openai.InternalServerError) as raised:
        client.chat.completions.create(**HELLO)
    assert raised.value.status_code == 503
