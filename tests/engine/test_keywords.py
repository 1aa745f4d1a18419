from datetime import date
from pathlib import Path

import pytest
import torch

from replique import LLM, Engine
from replique.engine.keywords import read_keywords
from replique.errors import RequestError, StartupError
from replique.lora.request import LoRARequest
from tests.support.offline import LIGHT_KEYWORDS, user


def read(**keywords):
    return read_keywords({"model_path": "m", **keywords})


def test_both_dialects_give_the_same_settings():
    sglang = read_keywords(
        {
            "model_path": Path("m"),
            "tp_size": 2,
            "context_length": 512,
            "mem_fraction_static": 0.5,
            "max_running_requests": 4,
            "chunked_prefill_size": 64,
            "disable_radix_cache": True,
            "disable_cuda_graph": True,
            "disable_outlines_disk_cache": True,
            "dtype": "half",
            "random_seed": 0,
        }
    )
    vllm = read_keywords(
        {
            "model": "m",
            "tensor_parallel_size": 2,
            "max_model_len": 512,
            "gpu_memory_utilization": 0.5,
            "max_num_seqs": 4,
            "max_num_batched_tokens": 64,
            "enable_prefix_caching": False,
            "enforce_eager": True,
            "disable_disk_cache": True,
            "dtype": torch.float16,
            "seed": 0,
        }
    )
    assert sglang == vllm
    assert (vllm.tp_size, vllm.memory_fraction, vllm.dtype) == (2, 0.5, "float16")
    assert (vllm.prefix_cache, vllm.cuda_graphs, vllm.disable_disk_cache) == (False, False, True)
    assert vllm.random_seed == 0


def test_none_and_a_switch_left_off_change_nothing(caplog):
    quiet = read(dtype=None, disable_radix_cache=False, enable_lora=False, chunked_prefill_size=-1)
    assert quiet == read()
    assert not caplog.messages


def test_adapters_come_as_a_list_or_a_dict(tmp_path):
    listed = [f"a={tmp_path}"], [{"lora_name": "a", "lora_path": tmp_path}]
    for given in (*listed, {"a": tmp_path}):
        assert read(lora_paths=given).lora_modules == {"a": str(tmp_path)}


def test_values_keep_their_types():
    assert read(template_date=date(2025, 1, 31)).template_date == date(2025, 1, 31)


def test_meaningless_keyword_gets_one_line_saying_why(caplog):
    assert read(trust_remote_code=True, port=30000, dp_size=1) == read()
    assert len(caplog.messages) == 3
    assert "trust_remote_code has no effect: a model's own code is never run" in caplog.messages[0]


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"tp_szie": 2}, TypeError, "did you mean tp_size"),
        ({"model_path": None}, TypeError, "needs model_path"),
        ({"tp_size": 2, "tensor_parallel_size": 4}, StartupError, "disagree"),
        ({"tp_size": 0}, StartupError, "tp_size must be at least 1"),
        ({"tp_size": 1.5}, StartupError, "tp_size must be a whole number"),
        ({"mem_fraction_static": "most"}, StartupError, "mem_fraction_static cannot be 'most'"),
        ({"enforce_eager": "no"}, StartupError, "must be True or False"),
        ({"lora_paths": {"a": 1}}, StartupError, "lora_paths takes NAME=PATH"),
        ({"pp_size": 2}, StartupError, "split by tp_size"),
    ],
)
def test_wrong_keyword_is_refused_by_name(keywords, error, message):
    with pytest.raises(error, match=message):
        read(**keywords)


@pytest.mark.parametrize(
    ("call", "keyword"),
    [
        (lambda engine: engine.generate("Hi", lora_path="a"), "enable_lora"),
        (lambda engine: engine.chat(user("Hi"), lora_path="a"), "enable_lora"),
        (lambda engine: engine.score("Hi", "there", lora_path="a"), "enable_lora"),
        (lambda engine: engine.load_lora_adapter("a", "folder"), "enable_lora"),
        (lambda engine: engine.encode("Hi"), "runner='pooling'"),
    ],
)
def test_a_refused_call_names_a_keyword_and_not_a_flag(engine, call, keyword):
    with pytest.raises(RequestError, match=f"with {keyword}$"):
        call(engine)


def test_a_refused_update_or_pooling_option_names_a_keyword(tiny_model, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "hidden_size": "wide"}')
    settings = {"runner": "pooling", "hf_overrides": {"rope_theta": 123.0}, **LIGHT_KEYWORDS}
    with Engine(tiny_model, **settings) as embedder:
        with pytest.raises(RequestError, match="is invalid with hf_overrides"):
            embedder.update_weights_from_disk(tmp_path)
        with pytest.raises(RequestError, match=r"with convert='embed'$"):
            embedder.encode("Hi", return_pooled_hidden_states=True)


def test_llms_refusals_name_keywords_too(tiny_model, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes((tiny_model / "tokenizer.json").read_bytes())
    with LLM(tiny_model, tokenizer=tmp_path, **LIGHT_KEYWORDS) as llm:
        with pytest.raises(RequestError, match=r"^lora_request\.lora_name: .* with enable_lora$"):
            llm.generate("Hi", lora_request=LoRARequest("a", 1, "folder"))
        with pytest.raises(RequestError, match=r"with runner='pooling'$"):
            llm.embed("Hi")
        with pytest.raises(RequestError, match=r"or set chat_template$"):
            llm.chat(user("Hi"))
