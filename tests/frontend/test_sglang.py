import asyncio

import numpy as np
import pytest

from replique.errors import RequestError
from replique.frontend.sglang import GenerateRequest
from tests.support.scripted import END, scripted_frontend


def generate(**body):
    frontend = scripted_frontend()
    frontend.stream.say([1024, 2048])
    request = GenerateRequest.parse(body)
    completions = request.prepare(frontend)

    async def finish():
        async with frontend.generate(completions) as generation:
            await generation.finish()

    asyncio.run(finish())
    results = [request.result(completion) for completion in completions]
    return results if request.is_batch else results[0], frontend.stream.requests


def test_a_result_has_sglangs_shape():
    asked = {"return_logprob": True, "logprob_start_len": 1, "top_logprobs_num": 1}
    result, _ = generate(input_ids=[7, 8, 512], rid="mine", **asked)
    meta = result["meta_info"]
    assert result["output_ids"] == [1024, 2048, END]
    assert (meta["id"], meta["prompt_tokens"], meta["completion_tokens"]) == ("mine", 3, 3)
    assert meta["finish_reason"] == {"type": "stop", "matched": END}
    assert meta["output_token_logprobs"][:2] == [(-1.0, 1024, None), (-2.0, 2048, None)]
    assert meta["input_token_logprobs"] == [(None, 8, None), (-0.5, 512, None)]
    assert meta["input_top_logprobs"] == [None, [(-1.0, 100, None)]]


def test_a_batch_takes_settings_for_each_prompt():
    params = [{"max_new_tokens": 1}, {"n": 2}, {"max_new_tokens": None}]
    results, requests = generate(text=["a", "b", "c"], sampling_params=params)
    assert results[0]["meta_info"]["finish_reason"] == {"type": "length", "length": 1}
    assert [request.sampling.max_tokens for request in requests] == [1, 128, 128, None]
    assert len({result["meta_info"]["seed"] for result in results}) == 3
    assert isinstance(generate(text=["alone"])[0], list)


def test_the_default_limit_yields_to_the_context():
    _, requests = generate(input_ids=[5] * 8100)
    assert requests[0].sampling.max_tokens is None


def test_numpy_values_and_sets_are_accepted():
    params = {"temperature": np.float32(0.5), "top_k": np.int64(3), "stop_token_ids": {9}}
    _, requests = generate(input_ids=np.array([[5, 6]]), sampling_params=params)
    assert (requests[0].prompt_ids, requests[0].sampling.stop_token_ids) == ([5, 6], (9,))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "text: give either"),
        ({"text": "a", "temperature": 0}, "temperature: belongs in sampling_params"),
        ({"text": "a", "image_data": "x"}, "image_data: images"),
        ({"text": "a\ud83d"}, "text: .*nicode"),
        ({"input_ids": [[1], [10**6]]}, r"input_ids\[1\]: token id"),
        ({"text": ["a", "b"], "sampling_params": [{}] * 3}, "sampling_params: has 3 entries"),
        ({"text": "a", "sampling_params": {"max_new_token": 1}}, "did you mean max_new_tokens"),
        ({"text": "a", "sampling_params": {"mirostat": 1}}, "sampling_params.mirostat: is not"),
        ({"text": "a", "sampling_params": {"ebnf": 1}}, "sampling_params.ebnf: "),
        ({"text": "a", "sampling_params": {"max_new_tokens": -2}}, "params.max_new_tokens: must"),
        ({"text": ["a"] * 2, "sampling_params": [{}, {"top_p": 3}]}, r"params\[1\].top_p: must"),
    ],
)
def test_bad_requests_name_the_field(body, message):
    with pytest.raises(RequestError, match=message):
        generate(**body)
