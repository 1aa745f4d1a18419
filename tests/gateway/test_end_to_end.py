"""HTTP down to the sampler, on a model that keeps no rule unless it is made to.

Its weights are random, and its vocabulary is padded to sixteen times its tokenizer's.
"""

import json
import random
import re

import httpx
import jsonschema
import pytest

from replique.text.tokenizer import Tokenizer
from tests.support.checkpoints import VOCAB_SIZE, tiny_config
from tests.support.mesh import LIGHT, serve
from tests.support.scripted import read_events
from tests.support.templates import say, tool, write_family

CHAT = "/v1/chat/completions"
PADDED_SIZE = 16 * VOCAB_SIZE
SPARE = VOCAB_SIZE + 16  # Past the family's added tokens too.
GO = {"messages": [say("user", "Go")], "seed": 1}
TEXT = {"type": "string"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


SCHEMAS = [
    record(title=TEXT, score={"type": "number", "minimum": 0.25}),
    record(rows={"type": "array", "items": record(a=TEXT, b={"type": "integer"}), "minItems": 2}),
    record(code={"type": "string", "pattern": "^é+-[0-9]{3}$"}, note={**TEXT, "minLength": 5}),
    record(size={"enum": ['3/4"', "a much longer option"]}, anything={}),
    record(more={"anyOf": [{"$ref": "#"}, {"type": "null"}]}, word=TEXT),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("padded"), "qwen")
    (folder / "config.json").write_text(json.dumps(tiny_config("llama", vocab_size=PADDED_SIZE)))
    return folder


@pytest.fixture(scope="module")
def http(folder):
    with (
        serve(folder, "--load-format", "dummy", *LIGHT) as mesh,
        httpx.Client(base_url=mesh.url, timeout=300) as client,
    ):
        yield client


def post(http, route, **body):
    reply = http.post(route, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def streamed_choices(http, route, **body):
    *chunks, done = read_events(http.post(route, json={**body, "stream": True}))
    assert done == "[DONE]"
    return [chunk["choices"][0] for chunk in chunks]


def test_ids_past_the_tokenizer_stream_and_have_logprobs(http):
    asked = {**GO, "max_tokens": 80, "ignore_eos": True, "return_token_ids": True}
    asked |= {"logprobs": True, "top_logprobs": 3}
    (whole,) = post(http, CHAT, **asked)["choices"]
    entries = whole["logprobs"]["content"]
    pairs = zip(whole["token_ids"], entries, strict=True)
    spare = {token: (each["token"], each["bytes"]) for token, each in pairs if token >= SPARE}
    assert len(spare) > 40
    assert spare == {token: (f"token_id:{token}", []) for token in spare}

    _, *pieces = streamed_choices(http, CHAT, **asked)
    assert [entry for piece in pieces for entry in piece["logprobs"]["content"]] == entries
    text = "".join(piece["delta"].get("content", "") for piece in pieces)
    assert text == whole["message"]["content"]


def test_ids_past_the_tokenizer_are_a_prompt_on_every_route(http):
    prompt = [PADDED_SIZE - 1, SPARE, 40]
    text = post(http, "/detokenize", tokens=prompt)["text"]
    assert text == post(http, "/detokenize", tokens=[40])["text"] != ""

    asked = {"prompt": prompt, "echo": True, "logprobs": 4, "max_tokens": 1, "temperature": 0}
    (choice,) = post(http, "/v1/completions", **asked)["choices"]
    assert choice["text"].startswith(text)
    assert all(len(top) >= 4 for top in choice["logprobs"]["top_logprobs"][1:])

    scored = {"return_logprob": True, "logprob_start_len": 0, "return_text_in_logprobs": True}
    result = post(
        http, "/generate", input_ids=prompt, sampling_params={"max_new_tokens": 1}, **scored
    )
    logprobs = [logprob for logprob, _, _ in result["meta_info"]["input_token_logprobs"]]
    assert logprobs == choice["logprobs"]["token_logprobs"][:3]


def least_limit(http, asked):
    error = http.post(CHAT, json={**asked, "max_tokens": 2, "stream": True}).json()["error"]
    assert error["param"] == "max_tokens"
    least = int(re.search(r"at least (\d+)", error["message"])[1])
    assert http.post(CHAT, json={**asked, "max_tokens": least - 1}).status_code == 400
    return least


@pytest.mark.parametrize("schema", SCHEMAS)
@pytest.mark.parametrize("as_call", [False, True], ids=["answer", "call"])
def test_finish_within_limit_gives_valid_output_at_every_limit_it_accepts(http, schema, as_call):
    function = {"type": "function", "function": {"name": "save", "parameters": schema}}
    constraint = {"tools": [function], "tool_choice": "required"}
    asked = {**GO, **(constraint if as_call else {"guided_json": schema}), "n": 4}
    asked |= {"finish_within_limit": True, "return_token_ids": True}
    least = least_limit(http, asked)
    steered = []
    for limit in (least, least + 1, least + random.Random(least).randint(2, 60)):
        for choice in post(http, CHAT, **asked, max_tokens=limit)["choices"]:
            assert choice["finish_reason"] == ("tool_calls" if as_call else "stop")
            assert len(choice["token_ids"]) <= limit
            message = choice["message"]
            calls = [call["function"]["arguments"] for call in message.get("tool_calls", [])]
            for output in calls or [message["content"]]:
                jsonschema.validate(json.loads(output), schema)
            steered.append(choice["steered"])
    assert any(steered)


def test_every_route_says_whether_it_steered(http):
    def steered(schema, limit):
        options = {"json_schema": schema, "finish_within_limit": True, "max_tokens": limit}
        options["seed"] = 1
        return {
            streamed_choices(http, CHAT, **{**GO, **options})[-1]["steered"],
            post(http, "/v1/completions", prompt="Go", **options)["choices"][0]["steered"],
            post(http, "/v1/responses", input="Go", **options)["steered"],
            post(http, "/generate", text="Go", sampling_params=options)["meta_info"]["steered"],
        }

    assert steered(record(a=TEXT), 9) == {True}
    assert steered({"type": "boolean"}, 100) == {False}


@pytest.mark.parametrize("as_call", [False, True], ids=["answer", "call"])
def test_no_stop_ends_constrained_output_while_it_is_invalid(http, folder, as_call):
    function = tool("set", on={"type": "boolean"}, level={"enum": [1, 12]})
    schema = function["function"]["parameters"]
    constraint = {"tools": [function], "tool_choice": function}
    stops = {"stop": ['"', "e", "}"], "stop_token_ids": list(range(len(Tokenizer(folder))))}
    asked = {**GO, **(constraint if as_call else {"guided_json": schema}), **stops, "n": 8}
    for choice in post(http, CHAT, **asked)["choices"]:
        message = choice["message"]
        output = message["content"] or message["tool_calls"][0]["function"]["arguments"]
        jsonschema.validate(json.loads(output), schema)
        assert choice["finish_reason"] != "length"


def test_calls_that_the_model_opens_by_itself_are_enforced(http, folder):
    function = tool("set", level={"enum": [1, 12]})
    (marker,) = Tokenizer(folder).encode("<tool_call>")
    asked = {**GO, "tools": [function], "logit_bias": {marker: 100}, "n": 4}
    for choice in post(http, CHAT, **asked)["choices"]:
        assert choice["finish_reason"] == "tool_calls"
        for call in choice["message"]["tool_calls"]:
            assert json.loads(call["function"]["arguments"]) in ({"level": 1}, {"level": 12})


@pytest.mark.parametrize("budget", [0, 9])
def test_a_thinking_budget_reaches_the_pod(http, folder, budget):
    start, end = Tokenizer(folder).encode("<think></think>")
    asked = {**GO, "logit_bias": {start: 100}, "max_tokens": 12, "return_token_ids": True}
    reply = post(http, CHAT, **asked, thinking_token_budget=budget)
    assert reply["choices"][0]["token_ids"][: budget + 2] == [start] * (budget + 1) + [end]
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": budget}
