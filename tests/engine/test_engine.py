import json
import re

import httpx
import jsonschema
import numpy as np
import pytest

from replique import Engine, GrammarError
from replique.errors import RequestError, StartupError
from tests.support.checkpoints import write_checkpoint
from tests.support.offline import CITY, LIGHT_KEYWORDS, TOOL, user

GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "max_new_tokens": 16, "sampling_seed": 7}
PROMPTS = ["The capital of France is", "one two three", "Grüße aus Köln"]


def bits(result):
    """A result as JSON has it, less what may differ between two runs."""
    result = json.loads(json.dumps(result))
    del result["meta_info"]["id"], result["meta_info"]["cached_tokens"]
    return result


def test_one_prompt_gives_one_result_in_sglangs_shape(engine):
    result = engine.generate("Hello", GREEDY, return_logprob=True, top_logprobs_num=2)
    assert result.keys() == {"text", "output_ids", "meta_info"}
    meta = result["meta_info"]
    assert meta["finish_reason"] == {"type": "length", "length": 8}
    assert meta["completion_tokens"] == len(result["output_ids"]) == 8
    assert meta["system_fingerprint"] == engine.fingerprint
    assert [entry[1:] for entry in meta["output_token_logprobs"]] == [
        (token, None) for token in result["output_ids"]
    ]
    assert [top[0] for top in meta["output_top_logprobs"]] == meta["output_token_logprobs"]


def test_batch_larger_than_the_window_keeps_its_order_and_each_prompts_bits(engine):
    prompts = [f"Prompt {n}" for n in range(40)]
    params = [SAMPLED | {"max_new_tokens": 1 + n * 5 % 9} for n in range(40)]
    together = engine.generate(prompts, params, return_logprob=True)
    alone = [
        engine.generate(*pair, return_logprob=True) for pair in zip(prompts, params, strict=True)
    ]
    assert list(map(bits, together)) == list(map(bits, alone))


def test_containers_and_counts_decide_between_a_result_and_a_list(engine):
    assert engine.generate([], GREEDY) == []
    assert len(engine.generate(("a",), GREEDY)) == 1
    assert len(engine.generate(np.array(PROMPTS), GREEDY)) == 3
    assert (
        len({tuple(each["output_ids"]) for each in engine.generate("a", SAMPLED | {"n": 3})}) == 3
    )
    (row,) = engine.generate(input_ids=np.array([[5, 6, 7]]), sampling_params=GREEDY)
    assert bits(row) == bits(engine.generate(None, GREEDY, [5, 6, 7], image_data=None))


@pytest.mark.parametrize("params", [GREEDY, SAMPLED | {"n": 2}, SAMPLED | {"regex": "[a-f]{5,9}"}])
def test_generate_gives_the_servers_bits_and_fingerprint(engine, tiny_mesh, params):
    options = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 3}
    body = {"text": PROMPTS, "sampling_params": params, **options}
    served = httpx.post(f"{tiny_mesh.url}/generate", json=body, timeout=120).json()
    assert list(map(bits, engine.generate(PROMPTS, params, **options))) == list(map(bits, served))


def test_chat_gives_the_servers_tool_call(engine, tiny_mesh):
    tools = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
    params = {"seed": 3, "max_tokens": 200}
    body = {"messages": user("Weather?"), "logprobs": True, **tools, **params}
    served = httpx.post(f"{tiny_mesh.url}/v1/chat/completions", json=body, timeout=120).json()
    result = engine.chat(user("Weather?"), params, return_logprob=True, **tools)

    (choice,) = served["choices"]
    assert result["tool_calls"] == choice["message"]["tool_calls"]
    jsonschema.validate(json.loads(result["tool_calls"][0]["function"]["arguments"]), CITY)
    logprobs = [entry[0] for entry in result["meta_info"]["output_token_logprobs"]]
    assert logprobs == [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert engine.fingerprint == served["system_fingerprint"]


def test_chat_takes_a_batch_with_params_for_each(engine):
    results = engine.chat([user("a"), user("b")], [GREEDY, SAMPLED])
    alone = [engine.chat(user("a"), GREEDY), engine.chat(user("b"), SAMPLED)]
    assert list(map(bits, results)) == list(map(bits, alone))


def test_constraints_hold(engine):
    params = [
        {"json_schema": json.dumps(CITY)},
        {"regex": r"\d{4}"},
        {"guided_choice": ["x", "yz"]},
    ]
    as_json, digits, chosen = (each["text"] for each in engine.generate(PROMPTS, params))
    jsonschema.validate(json.loads(as_json), CITY)
    assert re.fullmatch(r"\d{4}", digits)
    assert chosen in ("x", "yz")


def test_drawn_seed_replays_its_result(engine):
    first, second = engine.generate(["a", "a"], {"max_new_tokens": 16, "ignore_eos": True})
    assert first["output_ids"] != second["output_ids"]
    again = {"max_new_tokens": 16, "ignore_eos": True, "seed": second["meta_info"]["seed"]}
    assert engine.generate("a", again)["output_ids"] == second["output_ids"]


def test_random_seed_makes_a_script_repeat_itself_but_not_its_calls(tiny_model):
    def script(**keywords):
        with Engine(tiny_model, **keywords, **LIGHT_KEYWORDS) as engine:
            return [engine.generate("a", {"max_new_tokens": 16})["output_ids"] for _ in range(2)]

    first, second = script(random_seed=1)
    assert first != second
    assert script(seed=1) == [first, second] != script(random_seed=2)


def test_stream_of_a_batch_grows_to_each_whole_result_once(engine):
    whole = engine.generate(PROMPTS, SAMPLED)
    finished = {}
    for chunk in engine.generate(PROMPTS, SAMPLED, stream=True):
        index = chunk.pop("index")
        assert index not in finished
        assert whole[index]["text"].startswith(chunk["text"])
        if chunk["meta_info"]["finish_reason"]:
            finished[index] = bits(chunk)
    assert finished == dict(enumerate(map(bits, whole)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": ["a", 5]}, r"^prompt\[1\]"),
        ({"prompt": ["a", "x" * 100_000]}, r"^prompt\[1\].*context length"),
        ({}, "either prompt or input_ids"),
        ({"input_ids": [[1], [9999]]}, r"^input_ids\[1\].*outside the vocabulary"),
        ({"prompt": "a", "sampling_params": {"temprature": 0}}, "did you mean temperature"),
        ({"prompt": ["a"] * 3, "sampling_params": [{}, {}]}, "2 entries for 3 prompts"),
        ({"prompt": "a", "lora_path": "adapter"}, "^lora_path"),
    ],
)
def test_bad_input_is_named_before_anything_runs(engine, arguments, message):
    before = engine.get_server_info()["stats"]["prompt_tokens"]
    with pytest.raises(RequestError, match=message):
        engine.generate(**arguments)
    assert engine.get_server_info()["stats"]["prompt_tokens"] == before


def test_bad_conversation_and_misspelt_arguments_are_named(engine):
    with pytest.raises(RequestError, match=r"^messages\[1\]\[0\]\.role"):
        engine.chat([user("a"), [{"role": "robot", "content": "b"}]])
    with pytest.raises(TypeError, match="did you mean return_logprob"):
        engine.generate("a", return_logprobs=True)
    with pytest.raises(TypeError, match="belongs in sampling_params"):
        engine.chat(user("a"), temperature=0)


def test_bad_constraint_late_in_a_batch_fails_the_call_before_the_rest_runs(engine):
    before = engine.get_server_info()["stats"]["output_tokens"]
    with pytest.raises(GrammarError, match=r"^sampling_params\[99\]\.regex"):
        engine.generate(["a"] * 100, [GREEDY] * 99 + [{"regex": "(a"}])
    assert engine.get_server_info()["stats"]["output_tokens"] == before


def test_bad_constraint_ends_a_stream_with_its_error(engine):
    with pytest.raises(GrammarError, match=r"sampling_params\.regex"):
        list(engine.generate("a", {"regex": "(a"}, stream=True))


def test_model_without_a_tokenizer_turns_ids_into_ids(engine, tmp_path):
    folder = write_checkpoint(tmp_path, tokenizer=False)
    with Engine(folder, skip_tokenizer_init=True, **LIGHT_KEYWORDS) as bare:
        results = [each.generate(None, GREEDY, [5, 6]) for each in (bare, engine)]
        assert results[0]["output_ids"] == results[1]["output_ids"]
        for arguments in [("text",), (None, {"stop": "x"}, [5]), (None, {"regex": "x"}, [5])]:
            with pytest.raises(RequestError, match="needs a tokenizer"):
                bare.generate(*arguments)


def test_start_up_error_speaks_of_keywords_not_flags(tiny_model):
    with pytest.raises(StartupError, match=r"pass another with chat_template\.$"):
        Engine(tiny_model, chat_template="{% if %}", **LIGHT_KEYWORDS)
    with pytest.raises(StartupError, match=r"^max_model_len 99999 is past"):
        Engine(tiny_model, context_length=99_999, **LIGHT_KEYWORDS)


@pytest.mark.slow
def test_one_call_takes_100_000_prompts(tiny_model):
    prompts = [f"Prompt {n}" for n in range(100_000)]
    params = GREEDY | {"max_new_tokens": 2}
    with Engine(tiny_model, **LIGHT_KEYWORDS) as engine:
        results = engine.generate(prompts, params, return_logprob=True)
        assert len(results) == len(prompts)
        for index in (0, 54_321, 99_999):
            alone = engine.generate(prompts[index], params, return_logprob=True)
            assert bits(results[index]) == bits(alone)
