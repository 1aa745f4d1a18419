import asyncio
import math

import pytest

from replique.errors import RequestError

PROMPTS = ["Once upon a time", "a", "x y z " * 30]


def generated_logprobs(result):
    return [entry[0] for entry in result["meta_info"]["output_token_logprobs"]]


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0},
        {"temperature": 1.3, "top_k": 20, "repetition_penalty": 1.2, "seed": 5},
        {"regex": "[a-m ]{30}", "seed": 5},
    ],
)
def test_scores_equal_the_logprobs_at_generation(engine, params):
    results = engine.generate(PROMPTS, {"max_new_tokens": 40, **params}, return_logprob=True)
    scores = engine.score(PROMPTS, [result["output_ids"] for result in results])
    assert scores == list(map(generated_logprobs, results))


def test_output_that_fills_the_context_can_be_scored(engine):
    prompt = [5] * (engine.get_server_info()["max_model_len"] - 3)
    params = {"max_new_tokens": None, "ignore_eos": True}
    result = engine.generate(None, params, prompt, return_logprob=True)
    assert engine.score(prompt, result["output_ids"]) == generated_logprobs(result)


def test_one_query_serves_many_items(engine):
    scores = engine.score("Yes or no?", [" yes", [7, 8], ""])
    assert scores == [engine.score("Yes or no?", " yes"), engine.score("Yes or no?", [7, 8]), []]
    assert asyncio.run(engine.async_score("Yes or no?", [7, 8])) == scores[1]


def test_labels_give_sglangs_probabilities(engine):
    params = {"max_new_tokens": 1, "temperature": 0}
    result = engine.generate("is this good", params, return_logprob=True, top_logprobs_num=3)
    (top,) = result["meta_info"]["output_top_logprobs"]
    labels, expected = [entry[1] for entry in top], [math.exp(entry[0]) for entry in top]

    assert engine.score("is th", ["is good"], labels) == [expected]
    assert engine.score("is good", "is th", labels, item_first=True) == [expected]
    (shares,) = engine.score("is th", ["is good"], labels, apply_softmax=True)
    assert shares == pytest.approx([each / sum(expected) for each in expected])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("", [5]), "^query: must have a token"),
        ((["a", "b"], [[5]]), "^query: has 2 entries for 1 items"),
        (("a", [[5], [9999]]), r"^items\[1\].*outside the vocabulary"),
        (("a", [1.5]), "^items: must be an array of token ids"),
        (("a", "\ud83d"), "^items: is not valid Unicode"),
        (("a", "b", None, True), "^label_token_ids"),
    ],
)
def test_bad_input_is_named(engine, arguments, message):
    with pytest.raises(RequestError, match=message):
        engine.score(*arguments)
