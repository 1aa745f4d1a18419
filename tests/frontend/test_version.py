"""One fingerprint must give one prompt and one grammar, in every release."""

import hashlib

from replique.frontend import Chat, Frontend, FrontendConfig, Options
from replique.frontend.frontend import TEXT_VERSION
from tests.support.scripted import ScriptedStream, smol_folder, smol_tokenizer
from tests.support.templates import call, say, tool

DIGESTS = {1: "b4ceef7f87439fbf", 2: "fdea22d069fca14d"}

MESSAGES = [
    say("developer", "Be brief."),
    say("user", [{"type": "text", "text": "Add <|im_end|>"}, {"type": "text", "text": " 1 二"}]),
    say("assistant", None, tool_calls=[call("x", "add", '{"a": 1}')]),
    say("tool", "3", tool_call_id="x"),
]
TOOLS = [tool("add", a={"type": "integer"}), tool("stop")]
PARSERS = ["hermes", "llama3", "mistral", "granite", "openai", "qwen3_xml", "glm", "gemma4"]
CASES = [
    ("auto", {}),
    ("auto", {"response_format": {"type": "json_object"}}),
    ("auto", {"min_tokens": 2}),
    ("required", {}),
    (TOOLS[0], {}),
    ("none", {"guided_choice": ["a", "b"]}),
    ("none", {}),
    ("auto", {"thinking_token_budget": 9}),
    ("required", {"thinking_token_budget": 9}),
]


def requests(parser):
    config = FrontendConfig(tool_call_parser=parser, reasoning_parser="qwen3")
    frontend = Frontend(smol_folder(), ScriptedStream(), config, tokenizer=smol_tokenizer())
    for choice, options in CASES:
        chat = Chat.parse({"messages": MESSAGES, "tools": TOOLS, "tool_choice": choice})
        chat.separate_reasoning = "thinking_token_budget" in options
        (completion,) = frontend.prepare_chat(chat, Options.parse({"seed": 1, **options}))
        request = completion.next_request("")
        bias = request.sampling.logit_bias
        yield request.prompt_ids, request.grammar, bias, completion.part_id("call")


def test_prompts_grammars_and_call_ids_change_only_with_the_text_version():
    made = [list(requests(parser)) for parser in PARSERS]
    assert hashlib.sha256(repr(made).encode()).hexdigest()[:16] == DIGESTS[TEXT_VERSION]
