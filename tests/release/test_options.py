"""Every option of a request, with its aliases, default and range.

An unknown field is ignored, unless it is a near miss for an option. So each option is given a bad
value, which must be refused by name, and a good one, which must be taken.
"""

import json

import pytest

from tests.support.offline import CHAT, COMPLETIONS, RESPONSES, TOOL, user

GENERATE = "/generate"
PROMPTS = {
    CHAT: {"messages": user("XYZ")},
    COMPLETIONS: {"prompt": "XYZ"},
    RESPONSES: {"input": "XYZ"},
    GENERATE: {"text": "XYZ"},
}
START, END, Y, Z = 1, 2, 59, 60
LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens")

DEFAULTS = {
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "min_tokens": 0,
    "ignore_eos": False,
    "include_stop_str_in_output": False,
    "skip_special_tokens": True,
    "finish_within_limit": False,
}
RANGES = {
    "temperature": (0, 1000),
    "top_k": (-1, 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.001, 1000),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "logit_bias": ({Z: -100}, {Z: 100}),
    "seed": (-(2**63), 2**63 - 1),
    "stop": ("Z", [f"{n:01024}" for n in range(128)]),
    "stop_token_ids": ([Z], [Z] * 1024),
    "truncate_prompt_tokens": (-1, 1),
    "draft_token_ids": ([Z], [[Z]]),
    "cache_salt": ("a", "b"),
}
SAMPLING = [
    *(*DEFAULTS, *RANGES, *LIMITS),
    *("n", "sampling_seed", "min_new_tokens", "no_stop_trim", "add_special_tokens"),
]
STREAMS = "stream stream_options return_token_ids return_tokens_as_token_ids prompt_logprobs"
TOOLS = "tools tool_choice parallel_tool_calls chat_template_kwargs"
FIELDS = {
    CHAT: f"model messages logprobs top_logprobs documents reasoning_effort {TOOLS} {STREAMS} "
    "add_generation_prompt continue_final_message",
    COMPLETIONS: f"model prompt logprobs echo {STREAMS}",
    RESPONSES: f"model input instructions text top_logprobs include stream {TOOLS} "
    "return_token_ids",
    GENERATE: "text input_ids sampling_params stream return_logprob logprob_start_len "
    "top_logprobs_num return_text_in_logprobs rid",
    "/tokenize": "prompt return_token_strs",
    "/detokenize": "tokens",
}
CHANGES_A_SAMPLE = {
    "temperature": 0.5,
    "top_k": 5,
    "top_p": 0.5,
    "min_p": 0.5,
    "repetition_penalty": 5,
    "frequency_penalty": -2,
    "presence_penalty": -2,
    "seed": -1,
}
# Z is the likeliest token, unless the options say otherwise.
TEXTS = [
    ({}, "ZZZZ"),
    ({"stop": "ZZ"}, ""),
    ({"stop": ["ZZ"], "include_stop_str_in_output": True}, "ZZ"),
    ({"stop": ["ZZ"], "no_stop_trim": True}, "ZZ"),
    ({"stop_token_ids": [Z]}, ""),
    ({"logit_bias": {END: 100, Z: 50}}, ""),
    ({"logit_bias": {END: 100, Z: 50}, "min_tokens": 2}, "ZZ"),
    ({"logit_bias": {END: 100, Z: 50}, "min_new_tokens": 2}, "ZZ"),
    ({"logit_bias": {START: 100}}, ""),
    ({"logit_bias": {START: 100}, "skip_special_tokens": False}, "<|im_start|>" * 4),
    ({"regex": "Z+Y"}, "ZZZZ"),
    ({"regex": "Z+Y", "finish_within_limit": True}, "ZZY"),
    *(({name: 3}, "ZZZ") for name in LIMITS),
]
SEVEN = {"const": 7}
CONSTRAINTS = [
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": SEVEN}}}, "7"),
    ({"structured_outputs": {"json": SEVEN}}, "7"),
    ({"guided_json": SEVEN}, "7"),
    ({"json_schema": SEVEN}, "7"),
    ({"json_schema": json.dumps(SEVEN)}, "7"),
    ({"response_format": {"type": "json_object"}, "finish_within_limit": True}, "{}"),
    ({"structured_outputs": {"json_object": True}, "finish_within_limit": True}, "{}"),
    ({"structured_outputs": {"regex": "7{2}"}}, "77"),
    ({"guided_regex": "7{2}"}, "77"),
    ({"regex": "7{2}"}, "77"),
    ({"structured_outputs": {"choice": ["7+"]}}, "7+"),
    ({"guided_choice": ["7+"]}, "7+"),
]


def body(route, **options):
    return PROMPTS[route] | ({"sampling_params": options} if route == GENERATE else options)


@pytest.fixture(scope="module")
def text(post):
    def text(route, **options):
        reply = post(route, **body(route, **options))
        if route == RESPONSES:
            return "".join(part["text"] for item in reply["output"] for part in item["content"])
        choice = reply.get("choices", [reply])[0]
        return choice["message"]["content"] if route == CHAT else choice["text"]

    return text


@pytest.fixture(scope="module")
def refusal(client):
    def refusal(route, body):
        response = client.post(route, json=body)
        assert response.status_code == 400, body
        return response.json()["error"]["param"]

    return refusal


@pytest.mark.parametrize("route", PROMPTS)
def test_a_bad_sampling_option_is_refused_by_name(refusal, route):
    prefix = "sampling_params." if route == GENERATE else ""
    for name in SAMPLING:
        assert refusal(route, body(route, **{name: [[["?"]]]})).startswith(prefix + name)


@pytest.mark.parametrize("route", FIELDS)
def test_a_bad_field_is_refused_by_name(refusal, route):
    for name in FIELDS[route].split():
        assert refusal(route, PROMPTS.get(route, {}) | {name: 1.5}) in (name, f"{name}[0]")


@pytest.mark.parametrize("route", PROMPTS)
def test_options_are_taken_over_their_whole_range(post, route):
    for end in (0, 1):
        options = {name: ends[end] for name, ends in RANGES.items()}
        assert post(route, **body(route, max_tokens=1, add_special_tokens=bool(end), **options))


@pytest.mark.parametrize("route", PROMPTS)
def test_options_shape_the_text(text, route):
    for options, expected in TEXTS:
        limit = {} if options.keys() & LIMITS else {"max_new_tokens": 4}
        assert text(route, **{"logit_bias": {Z: 100}} | limit | options) == expected, options


@pytest.mark.parametrize("route", PROMPTS)
def test_every_form_of_constraint_is_enforced(text, route):
    for options, expected in CONSTRAINTS:
        assert text(route, max_tokens=3, **options) == expected, options


def test_the_first_token_limit_that_is_given_counts(text):
    for index, first in enumerate(LIMITS):
        limits = dict.fromkeys(LIMITS[index:], 1) | {first: 3}
        assert text(CHAT, logit_bias={Z: 100}, **limits) == "ZZZ", first


def test_sampling_options_keep_their_defaults_and_effects(post):
    def sample(**options):
        reply = post(COMPLETIONS, prompt="XYZ", max_tokens=12, n=8, **options)
        return reply["choices"]

    usual = sample(seed=0)
    assert len(usual) == 8
    assert sample(sampling_seed=0, **DEFAULTS) == usual
    assert sample(seed=0, **dict.fromkeys(DEFAULTS), unknown_to_us=1) == usual
    for name, value in CHANGES_A_SAMPLE.items():
        assert sample(**{"seed": 0, name: value}) != usual, name


def test_a_sample_without_a_seed_gets_one_that_repeats_it(post):
    request = {"prompt": "XYZ", "max_tokens": 8}
    first, second = post(COMPLETIONS, **request), post(COMPLETIONS, **request)
    assert first["seed"] != second["seed"]
    assert post(COMPLETIONS, **request, seed=first["seed"])["choices"] == first["choices"]
    assert post(COMPLETIONS, **request, temperature=0)["seed"] is None


def test_options_that_decide_the_token_counts(post):
    def counts(prompt, **options):
        usage = post(COMPLETIONS, prompt=prompt, **options)["usage"]
        return usage["prompt_tokens"], usage["completion_tokens"]

    assert counts([Y] * 2000, logit_bias={Z: 100}) == (2000, 48)
    assert counts([Y] * 2100, truncate_prompt_tokens=-1, max_tokens=1) == (2047, 1)
    assert counts("XYZ", truncate_prompt_tokens=2, max_tokens=1) == (2, 1)
    assert counts("XYZ", logit_bias={END: 100}, max_tokens=3) == (3, 1)
    assert counts("XYZ", logit_bias={END: 100}, max_tokens=3, ignore_eos=True) == (3, 3)
    assert counts(["X", "YZ"], max_tokens=1) == counts([[Y], [Y, Z]], max_tokens=1) == (3, 2)
    generated = post(GENERATE, input_ids=[Y], sampling_params={"logit_bias": {Z: 100}})
    assert generated["text"] == "Z" * 128


def test_requests_may_reach_the_documented_limits(post):
    assert len(post(COMPLETIONS, prompt="X", max_tokens=1, n=1024)["choices"]) == 1024
    reply = post(CHAT, messages=user("X"), max_tokens=1, logprobs=True, top_logprobs=128)
    assert len(reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 128
    assert len(post("/detokenize", tokens=[[Z]] * 32_768)["text"]) == 32_768
    tools = [TOOL | {"function": {"name": f"{n:0256}"}} for n in range(512)]
    assert post("/tokenize", messages=user("X"), tools=tools)["count"] > 512 * 256
