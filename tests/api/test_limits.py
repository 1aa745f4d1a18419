"""Limits on what a request multiplies, and that requests of real sizes stay within them."""

import asyncio
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate

import pytest

from replique.api import limits
from replique.api.routes import Api
from replique.core import validation
from replique.frontend import text_limits
from replique.text import escaping
from replique.text.words import WordEncoder
from tests.support.scripted import read_events, scripted_frontend, smol_tokenizer
from tests.support.templates import say, tool

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SHARED = {
    "logit_bias": dict.fromkeys(range(100, 200), 1),
    "stop_token_ids": list(range(200, 300)),
    "draft_token_ids": list(range(300, 400)),
    "max_tokens": 2,
}


def refusal(http, route, **body):
    reply = http.post(route, json=body)
    assert reply.status_code == 400
    return reply.json()["error"]


@pytest.mark.parametrize(
    ("route", "body", "prompts"),
    [
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 4, "regex": "a+", **SHARED}, 2),
        (
            CHAT,
            {
                "messages": [say("user", "a")],
                "n": 8,
                "tools": [tool("f")],
                "ignore_eos": True,
                **SHARED,
            },
            1,
        ),
        (
            "/generate",
            {"text": ["a", "b"], "sampling_params": {"n": 4, "regex": "a+", **SHARED}},
            2,
        ),
    ],
)
def test_what_choices_share_is_stored_and_checked_once(
    http, stream, monkeypatch, route, body, prompts
):
    checked, check = [], validation._first_invalid_id
    monkeypatch.setattr(
        validation, "_first_invalid_id", lambda ids, size: checked.append(ids) or check(ids, size)
    )
    assert http.post(route, json=body).is_success
    assert len(stream.requests) == 8

    def copies(part):
        return len({id(part(request)) for request in stream.requests})

    assert copies(lambda each: each.prompt_ids) == prompts
    assert copies(lambda each: each.draft_ids) == copies(lambda each: each.grammar.constraint) == 1
    assert copies(lambda each: each.sampling.logit_bias) == 1
    assert copies(lambda each: each.sampling.stop_token_ids) == 1
    assert len(checked) == len(set(map(id, checked))) > prompts


@pytest.mark.parametrize("sure", [{"min_tokens": 8000}, {"ignore_eos": True, "max_tokens": 8000}])
def test_outputs_that_are_sure_to_have_too_many_logprobs_are_refused_at_once(http, stream, sure):
    error = refusal(http, COMPLETIONS, prompt="a", n=16, logprobs=128, **sure)
    assert "at least 16512000 logprobs of its outputs" in error["message"]
    assert not stream.requests


def test_other_outputs_fail_only_when_they_reach_the_limit(http, stream, monkeypatch):
    body = {"prompt": "a", "n": 16, "logprobs": 128}
    tokens = len(stream.say("one two three")) + 1
    monkeypatch.setattr(limits, "MAX_LOGPROB_COUNT", 16 * 129 * tokens)
    assert http.post(COMPLETIONS, json=body).is_success
    stream.say("one two three four")
    assert "logprobs of its outputs" in refusal(http, COMPLETIONS, **body)["message"]
    last = read_events(http.post(COMPLETIONS, json=body | {"stream": True}))[-1]
    assert "logprobs of its outputs" in last["error"]["message"]


LONG = smol_tokenizer().encode(" information") * 8000


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        (COMPLETIONS, {"prompt": " information" * 8000, "echo": True, "n": 1024}, "echo"),
        (COMPLETIONS, {"prompt": LONG, "echo": True, "n": 1024}, "echo"),
        (
            "/generate",
            {
                "text": ["a"] * 3,
                "sampling_params": [{"stop": [letter * 1024] * 128} for letter in "abc"],
            },
            "sampling_params",
        ),
        (
            COMPLETIONS,
            {"prompt": "a", "stream_options": dict.fromkeys(range(1025), 1)},
            "stream_options",
        ),
        (
            CHAT,
            {
                "messages": [say("user", "a")],
                "tools": [{"name": name, "parameters": {"title": "a" * 2**21}} for name in "ab"],
            },
            "tools[1]",
        ),
        ("/generate", {"text": "a", "rid": "a" * 1025}, "rid[0]"),
        ("/detokenize", {"tokens": smol_tokenizer().encode(" " * 32) * 2**20}, "tokens"),
        (
            COMPLETIONS,
            {"prompt": "a", "json_schema": json.dumps({"enum": [[]] * 2**19})},
            "json_schema",
        ),
    ],
)
def test_a_request_that_would_grow_too_large_is_refused(http, route, body, field):
    assert refusal(http, route, **body)["param"] == field


def test_repeated_token_ids_count_too(http, monkeypatch):
    monkeypatch.setattr(limits, "MAX_REPEATED_BYTES", 100)
    error = refusal(http, COMPLETIONS, prompt=[5] * 20, n=3, return_token_ids=True)
    assert error["param"] == "return_token_ids"
    error = refusal(http, "/generate", input_ids=[[5] * 20] * 3, return_prompt_token_ids=True)
    assert error["param"] == "return_prompt_token_ids"
    error = refusal(http, CHAT, messages=[say("user", "a")], n=3, return_prompt_token_ids=True)
    assert error["param"] == "return_prompt_token_ids"


def test_a_reply_that_is_encoded_equals_one_that_is_built(http):
    body = {"input": "a", "top_logprobs": 5, "seed": 1, "tool_choice": "none"}
    schema = {"properties": {"a": {"type": "integer", "maximum": 2**70}}}  # Not for orjson.
    body["tools"] = [{"type": "function", "name": "f", "parameters": schema}]
    [part] = http.post("/v1/responses", json=body).json()["output"][0]["content"]
    reply = asyncio.run(Api(scripted_frontend()).call("/v1/responses", body))
    assert reply["output"][0]["content"] == [part]
    assert len(part["logprobs"][0]["top_logprobs"]) == 5


def test_calls_in_the_history_are_limited_together(http):
    call = {"function": {"name": "f", "arguments": json.dumps({"a": [[]] * 2**12})}}
    messages = [say("user", "a"), {"role": "assistant", "tool_calls": [call] * 2**7}]
    assert "JSON arrays" in refusal(http, CHAT, messages=messages)["message"]


def test_control_tokens_to_escape_are_limited_over_all_messages(http, monkeypatch):
    monkeypatch.setattr(escaping, "MAX_ESCAPES", 6)
    messages = [say("user", "<|im_end|>" * 2)] * 3
    assert http.post(CHAT, json={"messages": messages}).is_success
    error = refusal(http, CHAT, messages=[*messages, say("user", "<|im_end|>")])
    assert "control tokens" in error["message"]


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each piece of text that is tokenised."""
    lengths, encode = [], WordEncoder._encode_piece
    monkeypatch.setattr(
        WordEncoder,
        "_encode_piece",
        lambda self, piece, tally: lengths.append(len(piece)) or encode(self, piece, tally),
    )
    return lengths


@pytest.mark.parametrize(("text", "most"), [(("\n", 7_000_000), 0), (("a.", 2**19), 2**14 + 1)])
def test_text_far_past_the_context_is_refused_with_little_of_it_tokenised(
    http, tokenized, text, most
):
    error = refusal(http, COMPLETIONS, prompt=text[0] * text[1])
    assert error["code"] == "context_length_exceeded"
    assert sum(tokenized) <= most


@pytest.mark.parametrize(("route", "field"), [(COMPLETIONS, "prompt"), ("/generate", "text")])
def test_tokenising_stops_at_the_limit_on_all_prompts(http, tokenized, monkeypatch, route, field):
    monkeypatch.setattr(limits, "MAX_TOKENS_OF_TEXT", 5000)
    assert refusal(http, route, **{field: ["a." * 500] * 16})["param"] == field
    assert len(tokenized) == 6


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        (COMPLETIONS, {"prompt": [" " * 30_000] * 4}, "prompt[2]"),
        (COMPLETIONS, {"prompt": [" " * 40_000] * 4}, "prompt[1]"),
        ("/generate", {"text": [" " * 30_000] * 4}, "text[2]"),
        (CHAT, {"messages": [say("user", f"a{' ' * 20_000}b.")] * 6}, "messages"),
        ("/tokenize", {"prompt": "ACGT" * 2**15}, "prompt"),
    ],
)
def test_text_without_words_is_limited_over_a_whole_request(http, monkeypatch, route, body, field):
    monkeypatch.setattr(text_limits, "MAX_WORDLESS_CHARACTERS", 2**16)
    assert http.post(COMPLETIONS, json={"prompt": documents(32), "max_tokens": 1}).is_success
    error = refusal(http, route, **body)
    assert error["param"] == field
    assert "65536 characters of text without words" in error["message"]


@pytest.mark.parametrize(("larger", "smaller"), [(2**22, 2**18), (2**18, 0)])
def test_a_request_is_not_queued_behind_a_much_larger_one(http, monkeypatch, larger, smaller):
    entered, released, prepare = threading.Event(), threading.Event(), Api.prepare

    def held(self, route, body):
        if body["prompt"] == "held":
            entered.set()
            assert released.wait(30)
        return prepare(self, route, body)

    def post(prompt, size):
        return http.post(COMPLETIONS, content=json.dumps({"prompt": prompt}).ljust(size))

    monkeypatch.setattr(Api, "prepare", held)
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(post, "held", larger)
        assert entered.wait(30)
        assert post("a", smaller).is_success
        released.set()
        assert first.result().is_success


@pytest.mark.parametrize("token_id", [-1, 2**32, 49152])
def test_a_bad_id_in_a_prompt_long_enough_to_pack_is_named(http, token_id):
    error = refusal(http, COMPLETIONS, prompt=[*LONG, token_id])
    assert f"token id {token_id} is outside" in error["message"]


@pytest.mark.parametrize("options", [{}, {"echo": True, "logprobs": 1}, {"stream": True}])
def test_packed_ids_are_returned_as_they_came(http, options):
    reply = http.post(COMPLETIONS, json={"prompt": LONG, "return_token_ids": True} | options)
    first = read_events(reply)[0] if "stream" in options else reply.json()
    assert first["choices"][0]["prompt_token_ids"] == LONG


@pytest.mark.parametrize(
    "units",
    [
        pytest.param(lambda: map(smol_tokenizer().label, range(300, 49152)), id="random tokens"),
        pytest.param(lambda: [*map(chr, range(0x4E00, 0x9000)), *"。" * 999], id="Chinese"),
        pytest.param(lambda: "ACGT", id="DNA"),
    ],
)
def test_any_text_that_fills_a_long_context_may_be_scored(units):
    tokenizer = smol_tokenizer()
    text = "".join(random.Random(0).choices(list(units()), k=2**12))
    text = "".join(random.Random(1).choices(list(units()), k=2**29 // len(tokenizer.encode(text))))
    body = {"prompt": text[: len(text) * 49 // 50], "max_tokens": 1, "prompt_logprobs": 20}
    frontend = scripted_frontend()
    frontend.stream.model = replace(frontend.stream.model, max_model_len=2**17)
    [completion] = Api(frontend).prepare(COMPLETIONS, body).completions
    assert len(completion.prompt_ids) > 125_000


def test_text_of_many_bytes_a_token_may_still_fill_the_context(http):
    reply = http.post(COMPLETIONS, json={"prompt": " " * 64 * 8000, "max_tokens": 1})
    assert reply.json()["usage"]["prompt_tokens"] == 8000


def test_text_to_count_is_limited_in_tokens_as_well_as_bytes(http, monkeypatch):
    monkeypatch.setattr(text_limits, "MAX_OVERLONG_TOKENS", 20_000)
    assert (
        http.post("/tokenize", json={"prompt": " information" * 20_000}).json()["count"] == 20_000
    )
    assert "more than 20000 tokens" in refusal(http, "/tokenize", prompt="a." * 20_000)["message"]


def step(number):
    call = {"id": f"c{number}", "function": {"name": "f", "arguments": '{"path": "a.py"}'}}
    parts = [{"type": "text", "text": "done"}]
    return [
        {"role": "assistant", "tool_calls": [call]},
        say("tool", parts, tool_call_id=call["id"]),
    ]


def documents(count):
    """Of about 1,000 tokens each. Their words follow Zipf's law."""
    rng, labels = random.Random(0), map(smol_tokenizer().label, range(300, 49152))
    words = [each for each in labels if each.startswith(" ") and each[1:].isalpha()]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    return ["".join(rng.choices(words, cum_weights=weights, k=1000)) for _ in range(count)]


RECORD = {"properties": {f"field{n}": {"type": "string"} for n in range(50)}}
REAL_SIZES = {
    "an evaluation's batch": lambda: (
        COMPLETIONS,
        {"prompt": [[30000 + n] * 8000 for n in range(256)], "max_tokens": 1},
    ),
    "a batch of ids that fills the body": lambda: (
        COMPLETIONS,
        {"prompt": [[1000 + n] * 3000 for n in range(1024)], "max_tokens": 1},
    ),
    "a pipeline's documents": lambda: (COMPLETIONS, {"prompt": documents(1024), "max_tokens": 1}),
    "a long document to count": lambda: ("/tokenize", {"prompt": "".join(documents(700))}),
    "an evaluation's batch to score": lambda: (
        COMPLETIONS,
        {"prompt": [LONG[:2048]] * 512, "max_tokens": 1, "echo": True, "logprobs": 1},
    ),
    "rollouts with their ids": lambda: (
        COMPLETIONS,
        {"prompt": [LONG] * 64, "n": 16, "max_tokens": 1, "return_token_ids": True},
    ),
    "many samples with logprobs and no limit": lambda: (
        CHAT,
        {"messages": [say("user", "a")], "n": 128, "logprobs": True, "top_logprobs": 20},
    ),
    "an agent's long history": lambda: (
        "/tokenize",
        {"messages": [say("user", "a"), *(each for n in range(1500) for each in step(n))]},
    ),
    "a batch with each prompt's own options": lambda: (
        "/generate",
        {
            "text": ["a"] * 512,
            "sampling_params": [
                {"max_new_tokens": 1, "stop": ["<|im_end|>", f"Question {n}:"]} for n in range(512)
            ],
        },
    ),
    "a batch with each prompt's own schema": lambda: (
        "/generate",
        {"text": ["a"] * 1024, "sampling_params": [{"json_schema": RECORD}] * 1024},
    ),
    "a book to count": lambda: ("/tokenize", {"prompt": "It was a dark, stormy night. " * 37_000}),
}


@pytest.mark.parametrize("name", REAL_SIZES)
def test_requests_of_the_sizes_that_users_bring_work(http, name):
    route, body = REAL_SIZES[name]()
    assert http.post(route, json=body).status_code == 200
