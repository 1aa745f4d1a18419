"""Added tokens that are not special, and end tokens that are ordinary text."""

import json
from itertools import accumulate, pairwise

import pytest
import tokenizers

from replique.api.routes import Api
from replique.core.vocabulary import Vocabulary
from replique.frontend import Chat, Frontend, FrontendConfig
from replique.runtime.hub import resolve_model
from tests.support.checkpoints import write_tokenizer
from tests.support.scripted import ScriptedStream
from tests.support.templates import call, say, tool, write_family

MARKERS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>"]
OTHERS = ["<table>", "user", "\n"]


def add_tokens(folder, tokens):
    path = str(folder / "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.add_tokens(tokens)
    tokenizer.save(path)
    return folder


@pytest.fixture(scope="module", params=["qwen", pytest.param("smollm3", marks=pytest.mark.slow)])
def frontend(request, tmp_path_factory):
    if request.param == "smollm3":
        return Frontend(resolve_model("HuggingFaceTB/SmolLM3-3B", weights=False), ScriptedStream())
    folder = write_family(tmp_path_factory.mktemp("qwen"), "qwen")
    return Frontend(add_tokens(folder, MARKERS + OTHERS), ScriptedStream())


def conversation(role, text):
    texts = dict.fromkeys(("system", "user", "assistant", "tool"), "a") | {role: f"a{text}a"}
    return [
        say("system", texts["system"]),
        say("user", texts["user"]),
        say("assistant", texts["assistant"], tool_calls=[call("x", "clock", "{}")]),
        say("tool", texts["tool"], tool_call_id="x"),
    ]


def becomes_its_token(frontend, role, text):
    def prompt(text):
        chat = Chat.parse({"messages": conversation(role, text), "tools": [tool("clock")]})
        return frontend.tokenizer.encode_escaped(frontend.render_chat(chat).prompt)

    (token,) = frontend.tokenizer.encode(text, add_special_tokens=False)
    assert f"a{text}a" in frontend.tokenizer.decode(prompt(text))
    return prompt(text).count(token) > prompt("").count(token)


@pytest.mark.parametrize("marker", MARKERS)
def test_a_marker_stays_text_in_user_and_tool_messages_only(frontend, marker):
    assert not becomes_its_token(frontend, "user", marker)
    assert not becomes_its_token(frontend, "tool", marker)
    assert becomes_its_token(frontend, "system", marker)
    assert becomes_its_token(frontend, "assistant", marker)


@pytest.mark.parametrize("frontend", ["qwen"], indirect=True)
@pytest.mark.parametrize("text", OTHERS)
def test_other_added_tokens_are_tokenised_as_usual(frontend, text):
    assert becomes_its_token(frontend, "user", text)


def test_a_marker_that_the_template_puts_together_stays_text(tmp_path):
    write_tokenizer(tmp_path)
    template = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}"
    add_tokens(tmp_path, ["<|assistant|>"])
    frontend = Frontend(tmp_path, ScriptedStream(), FrontendConfig(template))
    assert not becomes_its_token(frontend, "user", "<|assistant|>")


@pytest.mark.anyio
async def test_an_ordinary_end_token_keeps_its_text_but_in_masks(tmp_path):
    write_tokenizer(tmp_path)
    a, newline, b = (
        tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("a\nb").ids
    )
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, newline]}))
    frontend = Frontend(tmp_path, ScriptedStream())
    frontend.stream.say([b, newline, a])  # As with ignore_eos.
    body = {"prompt": [a, newline, b], "echo": True, "logprobs": 0}
    (choice,) = (await Api(frontend).call("/v1/completions", body))["choices"]
    assert choice["text"] == "a\nbb\na"
    assert choice["logprobs"]["tokens"][:6] == list(choice["text"])
    assert choice["logprobs"]["text_offset"][:6] == list(range(6))
    assert Vocabulary.from_folder(tmp_path).tokens[newline] == b""


@pytest.mark.anyio
async def test_offsets_count_in_the_echo_which_has_no_bos_token(tmp_path):
    frontend = Frontend(write_family(tmp_path, "mistral"), ScriptedStream())
    prompt_ids = frontend.tokenizer.encode("ab cd")
    assert frontend.tokenizer.added_counts == (1, 0)
    body = {"prompt": "ab cd", "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = (await Api(frontend).call("/v1/completions", body))["choices"]
    offsets = choice["logprobs"]["text_offset"]
    pieces = [choice["text"][start:end] for start, end in pairwise([*offsets, None])]
    texts = [frontend.tokenizer.decode(prompt_ids[1 : n + 1]) for n in range(len(prompt_ids))]
    assert list(accumulate(pieces)) == texts
