"""Reward and embedding checkpoints are recognised, and agree with transformers in fp32."""

import json

import pytest
import safetensors.torch
import torch

from replique import LLM, PoolingParams
from replique.errors import StartupError
from replique.inference.config import PoolingFlags
from replique.inference.models.config import read_model_spec
from tests.support import gpu
from tests.support.checkpoints import write_checkpoint, write_tokenizer
from tests.support.decoding import DEVICES, TOLERANCES, assert_close, random_tokens
from tests.support.pooling import (
    SMALL,
    STEP_TAG,
    transformers_outputs,
    write_classifier,
    write_embedder,
    write_modules,
)
from tests.support.saved import QWEN3_5, SIZES, random_model

RAW = PoolingParams(use_activation=False)
TOKENS = random_tokens()
SEQUENCE, TOKEN = "AutoModelForSequenceClassification", "AutoModelForTokenClassification"


def start(folder, dtype="float32", device="cpu", **settings):
    return LLM(folder, dtype=dtype, device=device, disable_tma=not gpu.tma, **SMALL | settings)


def encode(llm, task, params=None, tokens=TOKENS):
    return llm.encode([tokens], params, pooling_task=task)[0].outputs.data


def slow(*values):
    return [pytest.param(each, marks=pytest.mark.slow) for each in values]


@pytest.mark.parametrize("device", DEVICES)
def test_sequence_classifier_agrees_in_every_dtype(tmp_path, device):
    """A vector of scores is too short for the measure of error, so it takes many labels."""
    folder = write_classifier(tmp_path, labels=35)
    prompts = [TOKENS[:length] for length in range(5, 70, 6)]
    hidden = transformers_outputs(folder, "AutoModel", TOKENS)
    score = safetensors.torch.load_file(folder / "model.safetensors")["score.weight"].float()
    expected = (hidden @ score.T)[[len(each) - 1 for each in prompts]]
    assert torch.allclose(
        expected[-1], transformers_outputs(folder, SEQUENCE, prompts[-1]), atol=1e-5
    )
    for dtype in TOLERANCES if device == "cpu" else ("bfloat16",):
        with start(folder, dtype, device) as llm:
            scores = [each.outputs.probs for each in llm.classify(prompts, pooling_params=RAW)]
        assert_close(torch.tensor(scores), expected, dtype)


@pytest.mark.parametrize("family", ["qwen2", *slow("qwen3", "mistral", "mixtral", "qwen3_moe")])
def test_token_classifier_agrees(tmp_path, family):
    folder = write_classifier(tmp_path, "ForTokenClassification", 5, family)
    expected = transformers_outputs(folder, TOKEN, TOKENS)
    with start(folder) as llm:
        assert_close(encode(llm, None, RAW), expected, "float32")
        assert_close(encode(llm, None), expected.softmax(1), "float32")


@pytest.mark.parametrize(
    "model_type",
    ["qwen3_5_text", *slow("qwen3_5", "smollm3", "qwen3", "qwen3_moe", "mistral", "mixtral")],
)
def test_classifier_that_transformers_saved_agrees(tmp_path, model_type):
    from transformers import AutoConfig, AutoModelForSequenceClassification

    sizes = SIZES | (QWEN3_5 if "qwen3_5" in model_type else {"head_dim": 32})
    if model_type == "qwen3_moe":
        sizes |= {"num_experts": 8, "moe_intermediate_size": 64}
    if model_type == "qwen3_5":
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        sizes = {"text_config": sizes, "vision_config": vision | {"out_hidden_size": 128}}
    config = AutoConfig.for_model(model_type, **sizes, num_labels=7)
    random_model(AutoModelForSequenceClassification, config).save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    with start(tmp_path) as llm:
        scores = encode(llm, None, RAW)
    assert_close(scores[None], transformers_outputs(tmp_path, SEQUENCE, TOKENS)[None], "float32")


@pytest.mark.parametrize(
    ("labels", "problem_type", "activation"),
    [
        (1, None, torch.sigmoid),
        (1, "regression", torch.clone),
        (3, "multi_label_classification", torch.sigmoid),
    ],
)
def test_score_is_at_the_last_token_that_is_no_padding(tmp_path, labels, problem_type, activation):
    folder = write_classifier(tmp_path, labels=labels, problem_type=problem_type)
    with start(folder) as llm:
        for tokens in ([5, 0, 6, 7, 0, 0], [0, 0]):
            expected = activation(transformers_outputs(folder, SEQUENCE, tokens))
            assert torch.allclose(encode(llm, None, tokens=tokens), expected, atol=1e-4)


@pytest.mark.parametrize(("head", "labels"), [("ForRewardModel", 1), ("ForProcessRewardModel", 2)])
def test_qwen2_reward_heads_agree(tmp_path, head, labels):
    folder = write_classifier(tmp_path, head, labels, "qwen2", auto_map={"AutoModel": "own.Code"})
    tokens = [*TOKENS[:30], STEP_TAG, *TOKENS[30:], STEP_TAG, 4]
    linear = torch.nn.Linear
    score = torch.nn.Sequential(linear(128, 128), torch.nn.ReLU(), linear(128, labels))
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    score.load_state_dict({name[6:]: stored[name] for name in stored if name.startswith("score.")})
    expected = score(transformers_outputs(folder, "AutoModel", tokens)).detach()
    settings = {}
    if labels == 2:
        assert read_model_spec(folder).pooler.step_tag_id == 151651
        expected = expected[torch.tensor(tokens) == STEP_TAG].softmax(1)
        settings = {"pooler_config": {"step_tag_id": STEP_TAG}}
    with start(folder, **settings) as llm:
        assert torch.allclose(llm.reward([tokens])[0].outputs.data, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("lasttoken", {"head": "ForCausalLM", "tie_word_embeddings": True}),
        ("mean_tokens", {"family": "mistral", "normalize": False}),
        ("weightedmean_tokens", {"family": "granitemoe", "bare": False}),
    ],
)
def test_embedding_model_agrees(tmp_path, mode, options):
    folder = write_embedder(tmp_path, mode, **options)
    hidden = transformers_outputs(folder, "AutoModel", TOKENS)
    ramp = torch.arange(1.0, len(TOKENS) + 1)
    pooled = {
        "lasttoken": hidden[-1],
        "mean_tokens": hidden.mean(0),
        "weightedmean_tokens": ramp @ hidden / ramp.sum(),
    }[mode][None]
    finish = torch.nn.functional.normalize if options.get("normalize", True) else torch.clone
    for dtype in TOLERANCES if mode == "mean_tokens" else ("float32",):
        with start(folder, dtype) as llm:
            assert_close(encode(llm, None)[None], finish(pooled), dtype)
            assert_close(encode(llm, "token_embed", RAW), hidden, dtype)
            cut = encode(llm, "embed", PoolingParams(dimensions=48))
            assert_close(cut[None], finish(pooled[:, :48]), dtype)


def pooler(folder, overrides=None, **flags):
    return read_model_spec(folder, overrides=overrides, pooling=PoolingFlags(**flags)).pooler


def test_flags_choose_what_the_files_leave_open(tmp_path):
    plain, classifier = write_checkpoint(tmp_path / "plain"), write_classifier(tmp_path / "scores")
    assert pooler(plain) is None
    embedder = pooler(plain, runner="pooling")
    assert (embedder.tasks[0], embedder.method, embedder.use_activation) == ("embed", "last", True)
    assert pooler(plain, convert="embed") == pooler(classifier, convert="embed") == embedder
    assert pooler(classifier, convert="reward") == pooler(classifier, runner="pooling")

    write_modules(plain, "cls_token")
    assert pooler(plain, runner="generate") is pooler(plain, convert="generate") is None
    settings = {"pooling_type": "MEAN", "normalize": True, "dimensions": 8, "task": "token_embed"}
    chosen = pooler(plain, pooler_config=settings | {"enable_chunked_processing": False})
    assert (chosen.method, chosen.use_activation, chosen.dimensions) == ("mean", True, 8)
    assert chosen.tasks == ("token_embed", "embed")
    write_modules(plain, None, pooling_mode="weightedmean")  # As newer versions save it.
    assert pooler(plain).method == "weightedmean"


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ({"mode": "cls_token"}, "mode cls is not supported.*--pooler-config"),
        ({"mode": "max_tokens"}, "mode max is not"),
        ({"mode": "lasttoken", "pooling_mode_mean_tokens": True}, r"mode mean\+lasttoken is not"),
        ({"mode": "mean_tokens", "include_prompt": False}, "mean without the prompt is not"),
        ({"mode": "lasttoken", "after": ["Dense", "Normalize"]}, "module Dense .* is not"),
    ],
)
def test_other_pooling_is_refused_by_name(tmp_path, modules, message):
    write_modules(write_embedder(tmp_path), **modules)
    with pytest.raises(StartupError, match=message):
        pooler(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("modules.json", {"type": "Pooling"}, "modules.json is not a list of modules"),
        ("1_Pooling/config.json", {}, "1_Pooling/config.json is missing"),
        ("sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": 1}}, "processing_kwargs"),
    ],
)
def test_unusable_file_is_named(tmp_path, name, content, message):
    (write_embedder(tmp_path) / name).write_text(json.dumps(content))
    with pytest.raises(StartupError, match=message):
        pooler(tmp_path)


CAUSAL = {"architectures": ["LlamaForCausalLM"]}


@pytest.mark.parametrize(
    ("overrides", "flags", "message"),
    [
        ({"is_causal": False}, {}, "only causal attention"),
        ({"auto_map": {SEQUENCE: "own.Head"}}, {}, "code of its own .own.Head.*--hf-overrides"),
        ({"classifier_from_token": ["no", "yes"]}, {}, "classifier_from_token is not"),
        ({"sentence_transformers": {"activation_fn": "nn.Tanh"}}, {}, "nn.Tanh is not"),
        ({"architectures": ["LlamaForRewardModel"]}, {}, "LlamaForRewardModel .* not supported"),
        ({"architectures": ["LlamaBidirectionalModel"]}, {}, "Bidirectional.* not supported"),
        ({}, {"runner": "generate"}, "no LM head.*drop --runner generate"),
        ({}, {"runner": "pooling", "convert": "generate"}, "both to generate and to pool"),
        (CAUSAL, {"convert": "classify"}, "no head to classify with"),
        (CAUSAL, {"pooler_config": {"task": "embed"}}, "add --runner pooling"),
        ({}, {"pooler_config": {"pooling_type": "CLS"}}, "pooling_type CLS is not supported"),
        ({}, {"pooler_config": {"pooling_type": "STEP"}}, "STEP needs step_tag_id"),
        ({}, {"pooler_config": {"step_tag_id": 512}}, "step_tag_id must be .* to 511"),
        ({}, {"pooler_config": {"logit_sigma": 2}}, "logit_sigma is not supported"),
        ({}, {"pooler_config": {"task": "embed"}}, "embed is not one of this model's"),
        ({}, {"pooler_config": {"dimensions": 2}}, "dimensions is for embedding models"),
        ({}, {"pooler_config": {"use_activation": "no"}}, "must be true or false"),
    ],
)
def test_other_heads_and_settings_are_refused_by_name(tmp_path, overrides, flags, message):
    with pytest.raises(StartupError, match=message):
        pooler(write_classifier(tmp_path), overrides, **flags)
