"""`LLM` has vLLM's arguments and shapes, and the server's bits."""

import json
import re
import textwrap

import httpx
import jsonschema
import numpy as np
import pytest

from replique import LLM, Engine, SamplingParams, StructuredOutputsParams, TextPrompt, TokensPrompt
from replique.errors import ContextLengthError, RequestError, StartupError
from tests.support.checkpoints import write_checkpoint
from tests.support.offline import CITY, LIGHT_KEYWORDS, TOOL, user

PROMPTS = ["The capital of France is", "Grüße aus Köln"]
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "seed": 7, "max_tokens": 12, "n": 2}


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, **LIGHT_KEYWORDS) as llm:
        yield llm


def post(mesh, route, **body):
    return httpx.post(f"{mesh.url}{route}", json=body, timeout=120).raise_for_status().json()


def ids(outputs):
    return [[choice.token_ids for choice in output.outputs] for output in outputs]


def sampled_logprobs(choice):
    pairs = zip(choice.token_ids, choice.logprobs, strict=True)
    return [position[token].logprob for token, position in pairs]


SCRIPT = """
    import json

    from vllm import LLM, SamplingParams
    from vllm.inputs import TokensPrompt
    from vllm.outputs import RequestOutput
    from vllm.sampling_params import StructuredOutputsParams

    llm = LLM(
        model=MODEL,
        tensor_parallel_size=1,
        trust_remote_code=True,
        max_model_len=256,
        enforce_eager=True,
        limit_mm_per_prompt={"image": 0},
        compilation_config={"mode": 0},
        cpu_offload_gb=0,
        **LIGHT,
    )
    tokenizer = llm.get_tokenizer()
    messages = [{"role": "user", "content": "Name a city."}]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    params = SamplingParams(temperature=0.8, top_p=0.95, seed=1)
    params.max_tokens = llm.llm_engine.model_config.max_model_len
    params.structured_outputs = StructuredOutputsParams(json=SCHEMA)

    outputs = llm.generate([text, TokensPrompt(prompt_token_ids=tokenizer.encode(text))], params)
    outputs += llm.chat(messages, params, use_tqdm=False)
    assert all(isinstance(output, RequestOutput) and output.finished for output in outputs)
    answers = [json.loads(output.outputs[0].text) for output in outputs]
    prompts = [output.prompt for output in outputs]
"""


def test_script_for_vllm_runs_with_its_imports_changed(tiny_model):
    names = {"MODEL": str(tiny_model), "LIGHT": LIGHT_KEYWORDS, "SCHEMA": CITY}
    exec(textwrap.dedent(SCRIPT).replace("from vllm", "from replique"), names)
    names["llm"].shutdown()
    jsonschema.validate(names["answers"][0], CITY)
    assert names["answers"] == names["answers"][:1] * 3
    assert names["prompts"] == [names["text"], None, names["text"]]


@pytest.mark.parametrize("more", [{}, {"stop": ["e"]}, {"structured_outputs": {"regex": "[a-f]+"}}])
def test_generate_gives_the_servers_bits(llm, tiny_mesh, more):
    options = SAMPLED | more | {"logprobs": 2, "prompt_logprobs": 1}
    served = post(tiny_mesh, "/v1/completions", prompt=PROMPTS, return_token_ids=True, **options)
    if "structured_outputs" in more:
        options["structured_outputs"] = StructuredOutputsParams(**more["structured_outputs"])
    outputs = llm.generate(PROMPTS, SamplingParams(**options))

    pairs = [(output, choice) for output in outputs for choice in output.outputs]
    for (output, choice), expected in zip(pairs, served["choices"], strict=True):
        for name in ("text", "token_ids", "finish_reason", "stop_reason"):
            assert getattr(choice, name) == expected[name]
        assert sampled_logprobs(choice) == expected["logprobs"]["token_logprobs"]
        assert output.prompt_token_ids == expected["prompt_token_ids"]
        assert [
            position and {str(token): (each.logprob, each.rank) for token, each in position.items()}
            for position in output.prompt_logprobs
        ] == [
            position
            and {token: (each["logprob"], each["rank"]) for token, each in position.items()}
            for position in expected["prompt_logprobs"]
        ]
        assert (output.system_fingerprint, output.seed) == (served["system_fingerprint"], 7)
    assert [choice.index for _, choice in pairs] == [0, 1, 0, 1]


def test_chat_gives_the_servers_tokens_and_leaves_a_call_in_the_text(llm, tiny_mesh):
    # Beside a choice, the reply is either that choice or a call, and the bias picks the call.
    (opening,) = llm.get_tokenizer().encode("<")
    options = {"seed": 3, "max_tokens": 200, "logit_bias": {opening: 100, 2: 100}}
    body = {"messages": user("Weather?"), "tools": [TOOL], "guided_choice": ["no"], **options}
    (expected,) = post(tiny_mesh, "/v1/chat/completions", **body, return_token_ids=True)["choices"]
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["no"]), **options)
    (choice,) = llm.chat(user("Weather?"), params, tools=[TOOL])[0].outputs

    assert choice.token_ids == expected["token_ids"]
    call = json.loads(re.match(r"<tool_call>(.*?)</tool_call>", choice.text, re.DOTALL)[1])
    function = expected["message"]["tool_calls"][0]["function"]
    assert call == {"name": "forecast", "arguments": json.loads(function["arguments"])}
    assert choice.finish_reason in ("stop", "length")


def test_unseeded_calls_repeat_between_runs_and_match_engines(tiny_model):
    params = {"temperature": 1.0, "max_tokens": 8}
    with LLM(tiny_model, **LIGHT_KEYWORDS) as llm:
        outputs = llm.generate(["a", "a"], SamplingParams(**params))
    with Engine(tiny_model, random_seed=0, **LIGHT_KEYWORDS) as engine:
        results = engine.generate(["a", "a"], params)
    assert ids(outputs) == [[result["output_ids"]] for result in results]
    assert ids(outputs)[0] != ids(outputs)[1]
    assert [output.request_id for output in outputs] == ["0", "1"]


def test_every_form_of_a_prompt_gives_a_list(llm):
    (expected,) = llm.generate("one two", GREEDY)
    tokens = expected.prompt_token_ids
    forms = [TextPrompt(prompt="one two"), TokensPrompt(prompt_token_ids=tokens), tokens]
    forms += [np.array(tokens), {"prompt": "one two", "cache_salt": "s", "multi_modal_data": {}}]
    for form in forms:
        assert ids(llm.generate(form, GREEDY)) == ids([expected])
    assert ids(llm.generate(forms, [GREEDY] * 5, priority=range(5))) == ids([expected] * 5)
    assert ids(llm.generate(np.array([tokens] * 2), GREEDY)) == ids([expected] * 2)
    assert llm.generate([], GREEDY) == llm.chat([], GREEDY) == []


def test_logprobs_have_vllms_shape(llm):
    params = SamplingParams(seed=1, logprobs=3, prompt_logprobs=0, prompt_logprob_start=2)
    (output,) = llm.generate([5, 6, 7, 8, 9], params)
    (choice,) = output.outputs
    for token, position in zip(choice.token_ids, choice.logprobs, strict=True):
        assert next(iter(position)) == token
        top = sorted(position.values(), key=lambda each: -each.logprob)[:3]
        assert [each.rank for each in top] == [1, 2, 3]
        assert position[token].decoded_token == llm.get_tokenizer().decode([token])
    assert choice.cumulative_logprob == np.cumsum(sampled_logprobs(choice))[-1]
    assert [each and list(each) for each in output.prompt_logprobs] == [None, None, None, [8], [9]]

    (plain,) = llm.generate("a", SamplingParams(detokenize=False, ignore_eos=True))
    (choice,) = plain.outputs
    assert (plain.prompt_logprobs, choice.logprobs, choice.cumulative_logprob) == (None,) * 3
    assert (choice.text, len(choice.token_ids), choice.finish_reason) == ("", 16, "length")


def test_stop_reason_is_none_for_the_end_token(llm):
    def ending(**options):
        (choice,) = llm.generate("a", SamplingParams(temperature=0, **options))[0].outputs
        return choice.token_ids, choice.finish_reason, choice.stop_reason

    assert ending(logit_bias={2: 100}) == ([2], "stop", None)
    assert ending(logit_bias={70: 100}, stop_token_ids=[70]) == ([70], "stop", 70)


def test_limit_past_the_context_ends_the_reply_there(llm):
    context = llm.model_config.max_model_len
    params = SamplingParams(max_tokens=context, ignore_eos=True)
    (choice,) = llm.generate([5] * (context - 3), params)[0].outputs
    assert (len(choice.token_ids), choice.finish_reason) == (3, "length")
    with pytest.raises(ContextLengthError, match=r"^prompts\[1\]: "):
        llm.generate([[5], [5] * context], params)


def test_tokenization_kwargs_truncate(llm):
    for kwargs in ({"truncate_prompt_tokens": 2}, {"truncation": True, "max_length": 2}):
        (output,) = llm.generate([5, 6, 7], GREEDY, tokenization_kwargs=kwargs)
        assert output.prompt_token_ids == [6, 7]


def test_chat_takes_a_template_and_its_arguments(llm):
    template = "{{ greeting }} {% for m in messages %}{{ m.content }}{% endfor %}"
    arguments = {"chat_template": template, "chat_template_kwargs": {"greeting": "Hi"}}
    outputs = llm.chat([user("one"), user("two")], GREEDY, **arguments)
    assert [output.prompt for output in outputs] == ["Hi one", "Hi two"]
    assert outputs[0].system_fingerprint != llm.fingerprint

    begun = [*user("one"), {"role": "assistant", "content": "It is"}]
    (output,) = llm.chat(begun, GREEDY, add_generation_prompt=False, continue_final_message=True)
    assert output.prompt.endswith("assistant\nIt is")
    assert output.system_fingerprint == llm.fingerprint


def test_models_defaults_apply_only_without_sampling_params(tmp_path):
    folder = write_checkpoint(tmp_path)
    (folder / "generation_config.json").write_text('{"eos_token_id": 2, "top_k": 1}')
    with LLM(folder, **LIGHT_KEYWORDS) as llm:
        assert llm.get_default_sampling_params() == SamplingParams(top_k=1)
        greedy = ids(llm.generate("a", SamplingParams(temperature=0)))
        assert ids(llm.generate("a")) == greedy
        assert ids(llm.generate("a", SamplingParams())) != greedy


@pytest.mark.parametrize(
    ("prompts", "arguments", "field"),
    [
        (["a", 3.5], {}, "prompts[1].prompt_token_ids"),
        (["a", [9999]], {}, "prompts[1]"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, {}, "prompts.multi_modal_data"),
        ({"promt": "a"}, {}, "prompts.promt"),
        ({}, {}, "prompts"),
        (["a", "b"], {"sampling_params": [GREEDY]}, "sampling_params"),
        ("a", {"sampling_params": {"temperature": 0}}, "sampling_params"),
        ("a", {"sampling_params": [SamplingParams(logit_bias={9999: 1})]}, "sampling_params[0]."),
        ("a", {"lora_request": object()}, "lora_request"),
        ("a", {"priority": [1, 2]}, "priority"),
        ("a", {"tokenization_kwargs": {"padding": True}}, "tokenization_kwargs.padding"),
        ("a", {"tokenization_kwargs": {"max_length": 5}}, "tokenization_kwargs.max_length"),
    ],
)
def test_wrong_argument_is_refused_by_name(llm, prompts, arguments, field):
    with pytest.raises(RequestError) as error:
        llm.generate(prompts, **arguments)
    assert error.value.field.startswith(field)


def test_missing_method_or_keyword_is_refused_by_name(llm):
    with pytest.raises(AttributeError, match="beam_search is not supported; sample with n"):
        llm.beam_search([])
    with pytest.raises(StartupError, match="runner draft is not supported"):
        LLM("m", runner="draft")
    with pytest.raises(TypeError, match=r"LLM has no argument max_modle_len; .* max_model_len"):
        LLM("m", max_modle_len=8)


def test_token_ids_may_come_under_vllms_older_keyword(llm):
    prompts = [[5, 6], [7]]
    older = llm.generate(prompt_token_ids=prompts, sampling_params=GREEDY)
    assert ids(older) == ids(llm.generate(prompts, GREEDY))
    with pytest.raises(RequestError, match="either prompts or prompt_token_ids"):
        llm.generate("Hi", prompt_token_ids=prompts)
