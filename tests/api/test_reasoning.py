"""Reasoning in the chat route's message, deltas and usage."""

import openai
import pytest

from replique.api.chat import ChatRequest
from replique.api.exchange import Context
from replique.api.tokens import tokenize
from replique.frontend import Chat, Frontend, FrontendConfig, Options
from tests.support.scripted import ScriptedStream, serve_gateway, smol_folder, smol_tokenizer
from tests.support.templates import say, tool

ASKED = {"model": "smol", "messages": [say("user", "Hello")], "tools": [tool("add")]}
THOUGHT = "Use 🦉 <tool_call>?"
REPLY = 'So.<tool_call>\n{"name": "add", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def thinker():
    """OpenAI's SDK before a gateway with --reasoning-parser, and the tokens that it thinks."""
    config, stream = FrontendConfig(reasoning_parser="qwen3"), ScriptedStream()
    frontend = Frontend(smol_folder(), stream, config, tokenizer=smol_tokenizer())
    start, thoughts, rest = map(
        smol_tokenizer().encode, ["<think>", THOUGHT, f"</think>\n\n{REPLY}"]
    )
    stream.say(start + thoughts + rest, groups=[1, 9, 3])
    with (
        serve_gateway(frontend) as http,
        openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="-") as client,
    ):
        yield client.chat.completions, len(thoughts)


@pytest.mark.parametrize("include", [None, False])
def test_the_stream_adds_up_to_the_message_under_both_names(thinker, include):
    chat, count = thinker
    asked = {**ASKED, "n": 2, "extra_body": {"include_reasoning": include}}
    whole = chat.create(**asked)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat.create(**asked, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    for reply in (whole, state.get_final_completion()):
        message = reply.choices[1].message.model_dump()
        expected = THOUGHT if include is None else None
        assert message.get("reasoning") == message.get("reasoning_content") == expected
        assert (message["content"], len(message["tool_calls"])) == ("So.", 1)
        assert reply.usage.completion_tokens_details.reasoning_tokens == 2 * count


def test_a_reply_without_the_flag_keeps_its_shape(http, stream):
    stream.say("<think>a</think>b")
    reply = http.post("/v1/chat/completions", json=ASKED).json()
    message = {"role": "assistant", "content": "<think>a</think>b", "refusal": None}
    assert reply["choices"][0]["message"] == message
    assert "completion_tokens_details" not in reply["usage"]


def test_openrouters_object_sets_the_same_options():
    def options(**reasoning):
        request = ChatRequest.parse({**ASKED, "reasoning": reasoning})
        return request.reasoning_effort, request.thinking_token_budget, request.include_reasoning

    assert options(effort="low", max_tokens=0, exclude=True) == ("low", 0, False)
    assert options(enabled=True) == ("medium", None, None)
    assert options(enabled=False, effort="low") == ("none", None, None)


def test_tokenize_counts_the_reasoning_that_a_constraint_closes():
    config = FrontendConfig(chat_template="{{ messages[0].content }}<think>")
    frontend = Frontend(smol_folder(), ScriptedStream(), config, tokenizer=smol_tokenizer())
    prompts = set()
    for fields in ({}, {"regex": "a"}, {"regex": "a", "thinking_token_budget": 5}):
        body = {"messages": ASKED["messages"], **fields}
        (completion,) = frontend.prepare_chat(Chat.parse(body), Options.parse(body))
        assert tokenize(Context(frontend, "", "", False), body)["tokens"] == completion.prompt_ids
        prompts.add(tuple(completion.prompt_ids))
    assert len(prompts) == 2
