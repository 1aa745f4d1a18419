"""`Engine`: its keywords, methods, results and errors."""

import asyncio
import inspect
import logging
import math

import pytest

from replique import Engine
from replique.errors import GrammarError, RequestError, StartupError, UnavailableError
from tests.support.checkpoints import write_checkpoint
from tests.support.offline import LIGHT_KEYWORDS, TOOL, user
from tests.support.shapes import assert_matches

KEYWORDS = {
    "random_seed seed": 1,
    "log_level": "warning",
    "revision": "main",
    "dtype": "float32",
    "load_format": "dummy",
    "device": "cpu",
    "attention_backend": "auto",
    "tp_size tensor_parallel_size tp": 1,
    "threads": 1,
    "max_model_len context_length": 300,
    "max_num_seqs max_running_requests": 7,
    "max_num_batched_tokens chunked_prefill_size": 128,
    "gpu_memory_utilization mem_fraction_static": 0.5,
    "kv_cache_tokens max_total_tokens": 4096,
    "no_enable_prefix_caching disable_radix_cache": True,
    "enforce_eager disable_cuda_graph": True,
    "disable_overlap_schedule no_async_scheduling": True,
    "disable_speculation": True,
    "disable_tma": True,
    "chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}",
    "tool_call_parser": "mistral",
    "template_date": "2026-02-03",
    "sampling_defaults generation_config": "openai",
    "grammar_source_bytes": 64,
    "grammar_depth grammar_alternatives": 50,
    "grammar_compile_work grammar_mask_work": 100_000,
    "grammar_state_bytes grammar_cache_bytes": 2**24,
    # Those that would contradict the above, or slow the test, are given as "not asked for".
    "enable_prefix_caching no_enforce_eager enable_overlap_schedule async_scheduling": False,
    "share_gpu disable_disk_cache disable_outlines_disk_cache": False,
    "quantization": None,
    # Other servers' keywords, which have no effect.
    "enable_deterministic_inference trust_remote_code enable_auto_tool_choice": True,
    "enable_chunked_prefill enable_metrics": True,
    "sampling_backend": "pytorch",
    "grammar_backend guided_decoding_backend": "xgrammar",
    "block_size page_size swap_space": 16,
    "schedule_policy": "lpm",
}
REQUIRED = inspect.Parameter.empty
POSITIONAL = {
    "generate": {"prompt": None, "sampling_params": None, "input_ids": None},
    "chat": {"messages": REQUIRED, "sampling_params": None},
    "score": {
        "query": REQUIRED,
        "items": REQUIRED,
        "label_token_ids": None,
        "apply_softmax": False,
        "item_first": False,
    },
}
CHAT_DEFAULTS = {
    "stream": False,
    "use_tqdm": True,
    "return_logprob": False,
    "top_logprobs_num": 0,
    "return_text_in_logprobs": False,
}
GENERATE_DEFAULTS = CHAT_DEFAULTS | {"logprob_start_len": -1, "rid": None}
LOGPROBS = {"return_logprob": True, "top_logprobs_num": 2, "return_text_in_logprobs": True}

Z = 60
ZZZ = {"logit_bias": {Z: 100}, "max_new_tokens": 3, "seed": 5}
ENTRY = [float, int, str]
RESULT = {
    "text": "ZZZ",
    "output_ids": [Z, Z, Z],
    "meta_info": {
        "id": str,
        "finish_reason": {"type": "length", "length": 3},
        "seed": 5,
        "system_fingerprint": str,
        "prompt_tokens": int,
        "completion_tokens": 3,
        "cached_tokens": int,
    },
}


@pytest.fixture(scope="module")
def engine(tiny_model):
    with Engine(model_path=str(tiny_model), **LIGHT_KEYWORDS) as engine:
        yield engine


@pytest.mark.parametrize("alias", [0, 1, -1])
def test_keywords_are_taken_under_each_name(tiny_model, engine, caplog, alias):
    caplog.set_level(logging.INFO, "replique")  # Which also puts the level back afterwards.
    names = {each: each.split() for each in KEYWORDS}
    keywords = {names[each][alias % len(names[each])]: KEYWORDS[each] for each in KEYWORDS}
    with Engine(model=tiny_model, **keywords) as changed:
        assert logging.getLogger("replique").level == logging.WARNING
        assert changed.fingerprint != engine.fingerprint
        settings = {"max_model_len": 300, "max_num_seqs": 7, "max_num_batched_tokens": 128}
        assert_matches(changed.get_server_info(), settings | {"kv_cache_tokens": 4096})
        assert changed.chat(user("XYZ"), ZZZ)["meta_info"]["prompt_tokens"] == 3
        with pytest.raises(GrammarError):
            changed.generate("X", {"regex": "X" * 65})


def test_a_misspelt_keyword_is_a_type_error_and_a_bad_model_a_startup_error(tmp_path):
    with pytest.raises(TypeError):
        Engine(tmp_path, tp_sise=1)
    with pytest.raises(StartupError):
        Engine(tmp_path, tp_size=None)


def test_random_seed_repeats_a_script_on_a_model_with_no_tokenizer(tmp_path):
    def script(**keywords):
        engine = Engine(tmp_path, **LIGHT_KEYWORDS, **keywords)
        result = engine.generate(input_ids=[5, 6], sampling_params={"max_new_tokens": 4})
        engine.shutdown()
        with pytest.raises(UnavailableError):
            engine.generate(input_ids=[5, 6])
        return result["meta_info"]["seed"], result["output_ids"]

    write_checkpoint(tmp_path, tokenizer=False)
    assert script(random_seed=1) == script(seed=1) != script()


@pytest.mark.parametrize("prefix", ["", "async_"])
@pytest.mark.parametrize("method", POSITIONAL)
def test_positional_arguments_keep_their_order_names_and_defaults(method, prefix):
    _, *parameters = inspect.signature(getattr(Engine, prefix + method)).parameters.values()
    usable = [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert usable[: len(POSITIONAL[method])] == list(POSITIONAL[method].items())


@pytest.mark.parametrize(
    ("method", "prompt", "defaults"),
    [("generate", "XYZ", GENERATE_DEFAULTS), ("chat", user("XYZ"), CHAT_DEFAULTS)],
)
def test_calls_keep_their_results_and_defaults(engine, method, prompt, defaults):
    def call(**keywords):
        result = getattr(engine, method)(prompt, ZZZ, **keywords)
        assert_matches(result, RESULT)
        return {**result["meta_info"], "id": None, "cached_tokens": None}

    assert call() == call(**defaults)
    assert call(return_logprob=True) == call(**defaults | {"return_logprob": True})
    assert_matches(call(return_logprob=True), {"output_token_logprobs": [[float, Z, None]] * 3})
    assert_matches(call(**LOGPROBS), {"output_top_logprobs": [[ENTRY] * 2] * 3})
    assert inspect.signature(getattr(engine, method)).parameters["use_tqdm"].default is True

    async def call_async():
        call = getattr(engine, f"async_{method}")
        chunks = [chunk async for chunk in await call(prompt, ZZZ, stream=True)]
        return [await call(prompt, ZZZ, **defaults), chunks[-1]]

    assert_matches(asyncio.run(call_async()), [RESULT, RESULT])
    assert_matches(getattr(engine, method)([prompt, prompt], [ZZZ, ZZZ | {"n": 2}]), [RESULT] * 3)
    chunks = list(getattr(engine, method)(prompt, ZZZ | {"n": 2}, stream=True))
    assert_matches(list({chunk["index"]: chunk for chunk in chunks}.values()), [RESULT, RESULT])


def test_generate_scores_its_prompt(engine):
    result = engine.generate(None, ZZZ, [Z - 1, Z, Z], logprob_start_len=1, rid="r", **LOGPROBS)
    expected = {
        "id": "r",
        "prompt_tokens": 3,
        "system_fingerprint": engine.fingerprint,
        "input_token_logprobs": [[None, Z, "Z"], [float, Z, "Z"]],
        "input_top_logprobs": [None, [ENTRY] * 2],
    }
    assert_matches(result["meta_info"], expected)


def test_how_an_output_ends(engine):
    def meta_info(**options):
        return engine.generate("X", {"logit_bias": {Z: 100}, **options})["meta_info"]

    assert meta_info()["completion_tokens"] == 128
    assert meta_info(stop="ZZ")["finish_reason"] == {"type": "stop", "matched": "ZZ"}
    assert meta_info(regex="Z+Y", max_new_tokens=4, finish_within_limit=True)["steered"] is True
    long = {"input_ids": [Z] * 1900, "sampling_params": ZZZ | {"max_new_tokens": None}}
    assert len(engine.generate(**long)["output_ids"]) == 2048 - 1900


def test_chat_takes_the_chat_routes_fields(engine):
    fields = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
    options = {"max_new_tokens": 80, "finish_within_limit": True, "seed": 1}
    call = {"id": str, "type": "function", "function": {"name": "forecast", "arguments": str}}
    assert_matches(engine.chat(user("X"), options, **fields), {"tool_calls": [call]})
    for name in (*fields, "chat_template_kwargs", "continue_final_message"):
        with pytest.raises(RequestError, match=name):
            engine.chat(user("X"), ZZZ, **fields | {name: 1.5})


def test_score(engine):
    sample = engine.generate("X", ZZZ, return_logprob=True)
    logprobs = [entry[0] for entry in sample["meta_info"]["output_token_logprobs"]]
    assert engine.score("X", sample["output_ids"]) == logprobs
    assert engine.score(["X", [Z - 2]], ["ZZZ", [Z]]) == [logprobs, logprobs[:1]]
    assert asyncio.run(engine.async_score("X", "ZZZ")) == logprobs

    probability = [[math.exp(logprobs[1])]]
    assert engine.score("X", ["Z"], label_token_ids=[Z]) == probability
    assert engine.score("Z", ["X"], label_token_ids=[Z], item_first=True) == probability
    assert engine.score("X", ["Z"], label_token_ids=[Z], apply_softmax=True) == [[1.0]]


def test_errors_name_their_place(engine):
    with pytest.raises(RequestError, match=r"sampling_params\[1\]\.top_p"):
        engine.generate(["X", "Y"], [{}, {"top_p": 1.5}])
    with pytest.raises(GrammarError):
        engine.generate("X", {"regex": "("})


def test_server_info_and_flush_cache(engine):
    engine.flush_cache()
    info = {"model_path": str, "system_fingerprint": engine.fingerprint, "version": str}
    counters = dict.fromkeys(("running", "waiting", "prompt_tokens", "output_tokens"), int)
    assert_matches(engine.get_server_info(), info | {"tp_size": 1, "stats": counters})
