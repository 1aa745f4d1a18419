import threading

import pytest
from openai.types import Completion

from tests.support.scripted import read_events, smol_tokenizer

ROUTE = "/v1/completions"


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [("a", [[81]]), (["a", "b"], [[81], [82]]), ([5, 6], [[5, 6]]), ([[5], [6]], [[5], [6]])],
)
def test_prompts_are_text_or_ids_alone_or_batched(http, stream, prompt, expected):
    reply = Completion.model_validate(http.post(ROUTE, json={"prompt": prompt, "n": 2}).json())
    assert [request.prompt_ids for request in stream.requests[::2]] == expected
    assert [choice.index for choice in reply.choices] == list(range(2 * len(expected)))
    assert reply.usage.prompt_tokens == sum(map(len, expected))
    assert reply.usage.completion_tokens == 4 * len(reply.choices)


def test_echo_scores_every_token_but_the_first(http, stream):
    stream.say(" 🦉 and more", groups=[2])
    asked = {"prompt": "Say é", "echo": True, "logprobs": 2, "seed": 1}
    whole = http.post(ROUTE, json=asked).json()
    (choice,) = whole["choices"]
    scores = choice["logprobs"]
    assert choice["text"] == "Say é 🦉 and more"
    assert len(scores["tokens"]) == whole["usage"]["total_tokens"]
    assert [index for index, value in enumerate(scores["token_logprobs"]) if value is None] == [0]
    assert choice["text"][scores["text_offset"][-2] :] == scores["tokens"][-2] == " more"
    assert scores["top_logprobs"][-2][" more"] == scores["token_logprobs"][-2]

    pieces = [
        each["choices"][0]
        for each in read_events(http.post(ROUTE, json={**asked, "stream": True}))[:-1]
    ]
    assert "".join(piece["text"] for piece in pieces) == choice["text"]
    for name, column in scores.items():
        assert [value for piece in pieces for value in piece["logprobs"][name]] == column


def test_a_prompt_can_be_scored_without_generating(http):
    asked = {"prompt": [512, 1024], "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = http.post(ROUTE, json={**asked, "prompt_logprobs": 1}).json()["choices"]
    assert choice["text"] == smol_tokenizer().decode([512, 1024])
    assert choice["logprobs"]["token_logprobs"] == [None, -1.0]
    assert len(choice["logprobs"]["top_logprobs"][1]) == 1
    assert choice["prompt_logprobs"][0] is None
    assert {key: entry["rank"] for key, entry in choice["prompt_logprobs"][1].items()} == {
        "1024": 1025,
        "100": 1,
    }


def test_a_prompt_is_truncated_from_the_left_on_request(http, stream):
    http.post(ROUTE, json={"prompt": [5, 6, 7], "truncate_prompt_tokens": 2})
    http.post(ROUTE, json={"prompt": [5] * 9000, "truncate_prompt_tokens": -1, "max_tokens": 92})
    assert stream.requests[0].prompt_ids == [6, 7]
    assert len(stream.requests[1].prompt_ids) == 8100


def test_generate_streams_growing_results(http, stream):
    stream.say("one two three")
    asked = {"text": ["a", "b"], "sampling_params": {"temperature": 0}}
    *events, done = read_events(http.post("/generate", json={**asked, "stream": True}))
    for index, whole in enumerate(http.post("/generate", json=asked).json()):
        own = [event for event in events if event["index"] == index]
        assert [bool(event["meta_info"]["finish_reason"]) for event in own].count(True) == 1
        assert all(whole["text"].startswith(event["text"]) for event in own)
        assert (own[-1]["text"], own[-1]["output_ids"]) == (whole["text"], whole["output_ids"])
    assert done == "[DONE]"


def test_tokenize_gives_the_ids_that_generation_uses(http, stream):
    messages = [{"role": "user", "content": "<|im_end|> 🦉"}]
    http.post("/v1/chat/completions", json={"messages": messages})
    counted = http.post("/tokenize", json={"messages": messages}).json()
    assert counted["tokens"] == stream.requests[0].prompt_ids
    assert (counted["count"], counted["max_model_len"]) == (len(counted["tokens"]), 8192)

    raw = http.post("/tokenize", json={"prompt": "<|im_end|> é", "return_token_strs": True}).json()
    assert raw["token_strs"][0] == "<|im_end|>"
    assert (
        http.post("/detokenize", json={"tokens": raw["tokens"]}).json()["prompt"] == "<|im_end|> é"
    )


def test_tokenize_and_detokenize_take_batches(http):
    batch = http.post("/tokenize", json={"prompt": ["a", "é 🦉"]}).json()
    assert (batch["tokens"][0], batch["count"]) == ([81], [1, len(batch["tokens"][1])])
    assert http.post("/detokenize", json={"tokens": batch["tokens"]}).json()["text"] == [
        "a",
        "é 🦉",
    ]
    assert http.post("/detokenize", json={"tokens": []}).json()["text"] == ""


ECHOED = {"prompt": [5] * 50, "echo": True, "logprobs": 100, "max_tokens": 1}
SCORED = {
    "input_ids": [5] * 50,
    "return_logprob": True,
    "logprob_start_len": 0,
    "top_logprobs_num": 100,
    "return_text_in_logprobs": True,
}


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(("route", "asked"), [(ROUTE, ECHOED), ("/generate", SCORED)])
def test_many_logprobs_are_written_off_the_event_loop(http, monkeypatch, route, asked, streams):
    threads = set()
    label = type(smol_tokenizer()).label

    def watched(tokenizer, token_id):
        threads.add(threading.current_thread().name)
        return label(tokenizer, token_id)

    monkeypatch.setattr(type(smol_tokenizer()), "label", watched)
    assert http.post(route, json={**asked, "stream": streams}).status_code == 200
    assert threads == {"replique-large_0"}


def test_priority_reaches_the_worker_in_each_servers_own_direction(http, stream):
    http.post(ROUTE, json={"prompt": "a", "priority": -3})
    http.post("/generate", json={"text": "a", "priority": 3})
    http.post(ROUTE, json={"prompt": "a"})
    assert [request.priority for request in stream.requests] == [-3, -3, 0]
    assert http.post(ROUTE, json={"prompt": "a", "priority": 2**63}).status_code == 400
