"""Every argument of vLLM 0.36's `LLM` and `SamplingParams` is honoured, harmless or refused."""

import dataclasses
import sys

import pydantic
import pytest

from replique import GuidedDecodingParams, SamplingParams, StructuredOutputsParams
from replique.engine.keywords import read_keywords
from replique.errors import RequestError
from replique.llm.sampling_params import LLMOptions
from replique.sampling_params import RequestOutputKind

HONOURED = {
    "n": 2,
    "presence_penalty": 1,
    "frequency_penalty": 1,
    "repetition_penalty": 2,
    "temperature": 0,
    "top_p": 0.5,
    "top_k": 5,
    "min_p": 0.1,
    "seed": 0,
    "stop": "\n",
    "stop_token_ids": [5],
    "ignore_eos": True,
    "max_tokens": None,
    "min_tokens": 2,
    "logprobs": 0,
    "prompt_logprobs": 0,
    "prompt_logprob_start": 1,
    "detokenize": False,
    "skip_special_tokens": False,
    "include_stop_str_in_output": True,
    "structured_outputs": StructuredOutputsParams(json_object=True),
    "guided_decoding": GuidedDecodingParams(choice=["a"], backend="outlines"),
    "logit_bias": {5: 1},
    "truncate_prompt_tokens": 5,
    "finish_within_limit": True,
    "thinking_token_budget": 5,
}
HARMLESS = {
    "flat_logprobs": True,
    "spaces_between_special_tokens": False,
    "output_kind": RequestOutputKind.DELTA,
    "stream_interval": 2,
    "skip_clone": True,
    "skip_reading_prefix_cache": True,
    "routed_experts_prompt_start": 1,
}
REFUSED = {
    "watermarking": True,
    "prompt_logprob_token_ids": [[5]],
    "logprob_token_ids": [5],
    "allowed_token_ids": [5],
    "extra_args": {"a": 1},
    "bad_words": ["a"],
    "repetition_detection": object(),
    "trace_decode_token_ids": [5],
    "best_of": 2,
    "use_beam_search": True,
    "logits_processors": [print],
}
WRONG = {
    "temperature": -1,
    "top_p": "0.5",
    "max_tokens": -1,
    "n": 0,
    "logprobs": -1,
    "stop": [""],
    "structured_outputs": StructuredOutputsParams(),
}
LLM_DEFAULTS = {
    **dict.fromkeys(["runner", "convert", "tokenizer_mode", "dtype"], "auto"),
    **dict.fromkeys(["cpu_offload_gb", "offload_group_size"], 0),
    **dict.fromkeys(["tensor_parallel_size", "offload_num_in_group", "offload_prefetch_step"], 1),
    "allowed_local_media_path": "",
    **dict.fromkeys(
        [
            *("skip_tokenizer_init", "trust_remote_code", "enforce_eager", "return_sampling_mask"),
            *("enable_return_routed_experts", "disable_custom_all_reduce"),
        ],
        False,
    ),
    **dict.fromkeys(
        [
            *("tokenizer", "allowed_media_domains", "quantization", "revision", "seed", "hf_token"),
            *("tokenizer_revision", "chat_template", "chat_template_config", "offload_params"),
            *("gpu_memory_utilization", "hf_overrides", "mm_processor_kwargs", "pooler_config"),
            *("structured_outputs_config", "profiler_config", "attention_config", "spec_model"),
            *("kv_cache_memory_bytes", "enable_extensible_kv_cache", "compilation_config"),
            *("quantization_config", "logits_processors", "spec_method", "spec_tokens"),
        ]
    ),
}


def effect(**values):
    options = LLMOptions.of(SamplingParams(**values))
    return dict(options), options.default_max_tokens


def test_every_field_is_listed_once():
    names = [field.name for field in dataclasses.fields(SamplingParams)]
    assert sorted([*HONOURED, *HARMLESS, *REFUSED]) == sorted(names)


def test_honoured_fields_reach_the_options_and_harmless_ones_do_not():
    for name, value in HONOURED.items():
        assert effect(**{name: value}) != effect(), name
    assert effect(**HARMLESS) == effect()


@pytest.mark.parametrize(("name", "value"), [*REFUSED.items(), *WRONG.items()])
def test_refused_field_is_named_before_any_model_loads(name, value):
    with pytest.raises(RequestError, match=f"^{name}"):
        SamplingParams(**{name: value})


def test_vllms_special_values():
    assert effect(seed=-1, thinking_token_budget=-1, bad_words=[], watermarking=False) == effect()
    assert effect(n=2, best_of=2, use_beam_search=False, logits_processors=[]) == effect(n=2)
    assert effect(max_tokens=sys.maxsize) == effect(max_tokens=2**31 - 1)
    assert effect(logprobs=True) == effect(logprobs=1)
    assert SamplingParams.from_optional(n=None, max_tokens=None) == SamplingParams(max_tokens=None)
    original = SamplingParams(stop="a")
    original.clone().stop.append("b")
    assert original.stop == ["a"]


def test_pydantic_class_stands_for_its_schema():
    city = pydantic.create_model("City", name=(str, ...))
    as_class, as_schema = map(StructuredOutputsParams, (city, city.model_json_schema()))
    assert effect(structured_outputs=as_class) == effect(structured_outputs=as_schema)


def test_llms_keywords_at_their_defaults_change_nothing():
    assert read_keywords({"model": "m", **LLM_DEFAULTS}) == read_keywords({"model": "m"})
