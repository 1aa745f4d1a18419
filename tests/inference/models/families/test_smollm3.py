import httpx
import pytest
from tokenizers import Tokenizer

from replique.inference.config import WorkerConfig
from replique.runtime.hub import resolve_model
from tests.support import gpu
from tests.support.decoding import (
    DEVICES,
    assert_close,
    load,
    logits_of,
    random_tokens,
    transformers_logits,
)
from tests.support.invariance import check_invariance
from tests.support.mesh import serve
from tests.support.saved import save_checkpoint

REAL = "HuggingFaceTB/SmolLM3-3B"
WINDOWED = {"use_sliding_window": True, "sliding_window": 20, "no_rope_layers": [0, 1, 0, 1]}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", [{}, {**WINDOWED, "attention_bias": True, "mlp_bias": True}])
def test_it_agrees_with_transformers(tmp_path, settings, device):
    folder, tokens = save_checkpoint(tmp_path, "smollm3", **settings), random_tokens()
    expected = transformers_logits(folder, tokens)
    for dtype in ("float32", "float16", "bfloat16") if device == "cpu" else ("bfloat16",):
        assert_close(logits_of(load(folder, dtype, device), tokens), expected, dtype)


@pytest.mark.parametrize("device", DEVICES)
def test_its_bits_do_not_depend_on_conditions(tmp_path, device):
    folder = save_checkpoint(tmp_path, "smollm3", tie_word_embeddings=False)
    sizes = {"max_model_len": 192, "kv_cache_tokens": 1024, "max_num_seqs": 8}
    config = WorkerConfig(str(folder), device=device, tma=gpu.tma, **sizes)
    variation = {"max_num_batched_tokens": 37, "kv_cache_tokens": 192, "overlap": True}
    exercised = check_invariance(config, [variation], 8, 6, 100, 64)
    assert exercised["cached_tokens"] and exercised["drafted_tokens"]


@pytest.mark.slow
def test_the_real_model_agrees_with_transformers():
    folder = resolve_model(REAL)
    text = "The lighthouse keeper wrote down the weather every morning."
    text += " 東京は日本の首都です。\n\ndef add(a, b):\n    return a + b\n"
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    expected = transformers_logits(folder, tokens)
    for dtype in ("float32", "float16", "bfloat16"):
        assert_close(logits_of(load(folder, dtype), tokens), expected, dtype)


@pytest.mark.slow
def test_the_real_model_answers_a_chat():
    body = {
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "chat_template_kwargs": {"enable_thinking": False},
        "temperature": 0,
        "max_tokens": 12,
    }
    with serve(REAL, "--device", "cpu", "--max-model-len", 1024) as mesh:
        reply = httpx.post(f"{mesh.url}/v1/chat/completions", json=body, timeout=900).json()
    assert "Paris" in reply["choices"][0]["message"]["content"]
