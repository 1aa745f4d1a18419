"""/inference/v1/generate, on the tiny model."""

import json

import httpx
import pytest

ROUTE = "/inference/v1/generate"
SAMPLING = {"n": 2, "seed": 4, "max_tokens": 6, "top_p": 0.9, "logprobs": 2, "prompt_logprobs": 1}


@pytest.fixture
def post(tiny_mesh):
    return lambda route, **body: httpx.post(tiny_mesh.url + route, json=body, timeout=120)


def test_it_gives_the_bits_of_completions(post):
    sampling = SAMPLING | {"output_kind": 2, "skip_special_tokens": False}
    reply = post(ROUTE, token_ids=[5, 6], sampling_params=sampling, features=None).json()
    same = post("/v1/completions", prompt=[5, 6], return_token_ids=True, **SAMPLING).json()
    for name in ("system_fingerprint", "seed", "usage"):
        assert reply[name] == same[name]
    assert reply["prompt_logprobs"] == same["choices"][0]["prompt_logprobs"]
    for choice, other in zip(reply["choices"], same["choices"], strict=True):
        content = choice["logprobs"]["content"]
        assert [each["token_id"] for each in content] == choice["token_ids"] == other["token_ids"]
        assert [each["logprob"] for each in content] == other["logprobs"]["token_logprobs"]
        assert all(each["top_logprobs"][0]["token_id"] == each["token_id"] for each in content)
        assert (choice["finish_reason"], choice["sampling_mask"]) == (other["finish_reason"], None)


def test_a_stream_adds_up_to_the_reply(post):
    body = {"token_ids": [5, 6], "sampling_params": SAMPLING | {"prompt_logprobs": None}}
    whole = post(ROUTE, **body).json()
    text = post(ROUTE, **body, stream=True, stream_options={"include_usage": True}).text
    *chunks, last = (json.loads(line[6:]) for line in text.splitlines() if line[6:7] == "{")
    assert last["usage"] == whole["usage"]
    for index, choice in enumerate(whole["choices"]):
        pieces = [each for chunk in chunks for each in chunk["choices"] if each["index"] == index]
        content = [each for piece in pieces for each in piece["logprobs"]["content"]]
        assert content == choice["logprobs"]["content"]
        assert pieces[-1]["finish_reason"] == choice["finish_reason"]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": [512]}, "token_ids"),
        ({"temperature": 0.5}, "temperature"),
        ({"features": {"mm_hashes": {}}}, "features"),
        ({"output_mode": "text"}, "output_mode"),
        ({"sampling_params": {"logprobs": 129}}, "sampling_params.logprobs"),
        ({"sampling_params": {"bad_words": ["a"]}}, "sampling_params.bad_words"),
        ({"sampling_params": {"resume_token_ids": [-1]}}, "sampling_params.resume_token_ids"),
        ({"sampling_params": []}, "sampling_params"),
    ],
    ids=str,
)
def test_a_bad_field_is_named(post, body, field):
    reply = post(ROUTE, **{"token_ids": [5], **body})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
