"""Accuracy against transformers in fp32, and equal bits on any number of ranks."""

import pytest
import torch
from tokenizers import Tokenizer

from replique.runtime.hub import resolve_model
from tests.support.checkpoints import ARCHITECTURES, write_checkpoint
from tests.support.decoding import (
    DEVICES,
    Conversation,
    assert_close,
    greedy,
    load,
    logits_of,
    logits_on_ranks,
    random_tokens,
    transformers_logits,
)

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
WINDOW = {"use_sliding_window": True, "sliding_window": 20}
VARIANTS = {
    "llama3 rope": ("llama", {"rope_scaling": LLAMA3}),
    "linear rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "yarn": ("qwen2", {"rope_scaling": YARN}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied, odd vocabulary": ("granitemoe", {"tie_word_embeddings": True, "vocab_size": 515}),
    "one window": ("qwen2", {**WINDOW, "max_window_layers": 1}),
    "window switched off": ("qwen2", {"sliding_window": 20, "max_window_layers": 0}),
    "no window": ("mistral", {"sliding_window": None}),
    "mixed layers": ("qwen3_moe", {**WINDOW, "mlp_only_layers": [0], "norm_topk_prob": False}),
    "fp16 shards": ("mixtral", {"dtype": "float16", "shards": 3}),
    "fp32, no grouping": ("llama", {"dtype": "float32", "num_key_value_heads": 4}),
}
TEXT = (
    "The lighthouse keeper wrote down the weather every morning, and after forty years his "
    "notebooks filled a whole room. 東京は日本の首都です。\n\ndef add(a, b):\n    return a + b\n"
)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architecture_agrees_with_transformers(tmp_path, architecture, device):
    folder, tokens = write_checkpoint(tmp_path, architecture), random_tokens()
    expected = transformers_logits(folder, tokens)
    for dtype in ("float32", "float16", "bfloat16") if device == "cpu" else ("bfloat16",):
        assert_close(logits_of(load(folder, dtype, device), tokens), expected, dtype)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("rows", "attending"), [([69], 1), ([3, 40, 69], 70)])
def test_the_last_layer_attends_for_a_lone_wanted_row_alone(
    tmp_path, monkeypatch, device, rows, attending
):
    decoder, tokens = load(write_checkpoint(tmp_path, "llama"), device=device), random_tokens(70)
    whole, counts = Conversation(decoder).feed(tokens), []
    attend = decoder.kernels.attention.attend

    def counted(queries, *others):
        counts.append(len(queries))
        return attend(queries, *others)

    monkeypatch.setattr(decoder.kernels.attention, "attend", counted)
    assert Conversation(decoder).feed(tokens, rows).equal(whole[rows])
    assert counts[-2:] == [70, attending]


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_agrees_with_transformers(tmp_path, variant):
    architecture, options = VARIANTS[variant]
    folder, tokens = write_checkpoint(tmp_path, architecture, **options), random_tokens()
    logits = logits_of(load(folder, "float32"), tokens)
    assert_close(logits, transformers_logits(folder, tokens), "float32")


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe", "granitemoe"])
def test_experts_load_as_transformers_saves_them(tmp_path, architecture, original_format):
    from transformers import AutoModelForCausalLM

    folder, tokens = write_checkpoint(tmp_path / "hub", architecture), random_tokens(10)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(tmp_path / "saved", save_original_format=original_format)
    assert logits_of(load(tmp_path / "saved"), tokens).equal(logits_of(load(folder), tokens))


@pytest.mark.parametrize(
    "model",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.slow),
    ],
)
def test_real_weights_agree_with_transformers(model):
    folder = resolve_model(model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = tokenizer.encode(TEXT).ids
    expected = transformers_logits(folder, tokens)
    assert_close(logits_of(load(folder, "float32"), tokens), expected, "float32")
    decoder = load(folder)
    assert_close(logits_of(decoder, tokens), expected, "bfloat16")
    prompt = tokenizer.encode("The capital of Italy is Rome. The capital of France is").ids
    assert "Paris" in tokenizer.decode(greedy(decoder, prompt, 3))


@pytest.mark.parametrize("dummy", [False, True])
@pytest.mark.parametrize(
    "variant", ["biases", "tied, odd vocabulary", "mixed layers", "fp32, no grouping"]
)
def test_every_rank_of_every_group_size_gets_the_same_bits(tmp_path, variant, dummy):
    architecture, options = VARIANTS[variant]
    folder, tokens = write_checkpoint(tmp_path, architecture, **options), random_tokens(30)
    alone = logits_of(load(folder, dummy=dummy), tokens)
    assert (alone.dtype, alone.shape[1]) == (torch.float32, options.get("vocab_size", 512))
    for size in (2, 4):
        assert all(map(alone.equal, logits_on_ranks(size, folder, tokens, dummy=dummy)))
