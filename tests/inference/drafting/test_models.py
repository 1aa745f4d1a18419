"""Draft models and MTP layers in a whole worker."""

import json
import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from benchmarks.shapes import write_shape
from replique.core.constraints import GrammarSpec, Regex
from replique.errors import StartupError
from replique.inference.config import WorkerConfig
from replique.inference.drafting import drafter, model_drafter
from replique.inference.execution.commands import Rebuild, Release
from replique.inference.worker import Worker
from tests.inference.adapters.test_invariance import with_adapters
from tests.support import gpu
from tests.support.checkpoints import (
    VOCAB_SIZE,
    tiny_config,
    write_checkpoint,
    write_files,
    write_tokenizer,
)
from tests.support.drafts import mtp_guesser, save_with_mtp
from tests.support.invariance import check_invariance, cramped_cache, local_masks
from tests.support.saved import save_qwen3_5
from tests.support.worker import generate, request

NOISY = {"temperature": 1000, "seed": 3, "ignore_eos": True}
"""The noise alone decides, so any model that shares it guesses right."""
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_with_mtp(tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def checked(monkeypatch):
    """Each draft that a model made, with the tokens before it. Misses cause no pause."""
    drafts, score = [], model_drafter.ModelDrafter._score

    def record(self, record, sequence):
        if record.guess and (draft := self._checked.get(sequence.number)):
            drafts.append((sequence.tokens[: record.start].tolist(), draft))
        score(self, record, sequence)

    monkeypatch.setattr(model_drafter.ModelDrafter, "_score", record)
    monkeypatch.setattr(model_drafter.ModelDrafter, "_pause", lambda *_: None)
    return drafts


def config(model, device="cpu", **settings):
    sizes = {"max_model_len": 256, "max_num_seqs": 16, "kv_cache_tokens": 2**14, "threads": 1}
    return WorkerConfig(str(model), device=device, tma=gpu.tma, **sizes | settings)


def start(model, device="cpu", **settings):
    return Worker(config(model, device, **settings), local_masks, progress=False)


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=length)


def tokens_a_pass(worker, requests):
    before, _, after = worker.stats(), generate(worker, requests), worker.stats()
    return (after.output_tokens - before.output_tokens) / (after.steps - before.steps)


def sliding(folder):
    return write_checkpoint(folder, "mistral", vocab_size=VOCAB_SIZE + 64)


def short_and_sparse(folder):
    return write_checkpoint(folder, "mixtral", max_position_embeddings=90)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("write", [write_checkpoint, sliding, save_qwen3_5])
def test_a_model_that_drafts_for_itself_never_misses(tmp_path, write, device, checked):
    """Its guesses are then the very samples, unless its cache or its noise goes wrong."""
    sampling = {"temperature": 0.8, "top_k": 50, "repetition_penalty": 1.3, "ignore_eos": True}
    model, stem = write(tmp_path), prompt(100)
    settings = {"spec_model": str(model), "max_num_batched_tokens": 48, "overlap": True}
    with start(model, device, **settings) as worker:
        for turn in range(2):  # The second is served from both prefix caches.
            requests = [
                request(stem + prompt(5, n), str(n), seed=turn, max_tokens=70, **sampling)
                for n in range(2)
            ]
            replies = zip(requests, generate(worker, requests), strict=True)
            texts = [[*each.prompt_ids, *reply.token_ids] for each, reply in replies]
            assert len(checked) > 20
            for before, draft in checked:
                assert [*before, *draft] in [text[: len(before) + len(draft)] for text in texts]
            checked.clear()
        pool = worker._thread.loop.drafter.planner.cache.pool
        assert pool.available == pool.capacity


@pytest.mark.parametrize(
    ("experts", "device"),
    [(False, "cpu"), (True, "cpu"), pytest.param(False, "cuda", marks=pytest.mark.gpu)],
)
def test_mtp_guesses_are_those_of_transformers_layers(
    tmp_path, experts, device, checked, monkeypatch
):
    monkeypatch.setattr(drafter, "continue_ngram", lambda *_: ())
    model = save_with_mtp(tmp_path, experts=experts)
    settings = {"dtype": "float32", "max_num_batched_tokens": 24, "overlap": True}
    with start(model, device, spec_method="mtp", **settings) as worker:
        # Keys are written by a prompt's chunks, by steps under load, and by checks.
        crowd = [request(prompt(2, n), str(n), max_tokens=8, ignore_eos=True) for n in range(20)]
        generate(worker, [request(prompt(70, 1), max_tokens=36, ignore_eos=True), *crowd])
        (again,) = generate(worker, [request(prompt(90, 1), max_tokens=20, ignore_eos=True)])
        assert again.cached_tokens or device == "cuda"  # Its pages are longer.
    guess, drafts = mtp_guesser(model), [each for each in checked if len(each[0]) > 40][::4]
    assert len(drafts) > 6
    assert [draft for _, draft in drafts] == [guess(before, len(each)) for before, each in drafts]


@pytest.mark.parametrize("method", ["mtp", "draft_model"])
def test_reading_ahead_takes_the_place_of_a_rounds_first_pass(
    qwen, tiny_model, method, monkeypatch
):
    model, calls = str(qwen if method == "mtp" else tiny_model), []

    def log(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: calls.append(name) or original(*given))

    with start(
        model, spec_method=method, spec_model=f"{model}/", spec_tokens=1, overlap=True
    ) as worker:
        for name in ("forward", "follow", "_run"):
            log(worker.replica.shard.proposer, name)
        assert tokens_a_pass(worker, [request(prompt(9), max_tokens=60, **NOISY)]) > 1.8
    callers = [caller for caller, name in pairwise(calls) if name == "_run"]
    assert callers.count("forward") <= 2
    assert callers.count("follow") > 20


def check_drafting_changes_no_bit(base, variations, checked, *sizes):
    exercised = check_invariance(base, variations, 11, *sizes)
    assert len(checked) > 30
    assert all(exercised[name] for name in ("accepted_tokens", "cached_tokens", "preemptions"))


@pytest.mark.parametrize("device", DEVICES)
def test_bits_do_not_depend_on_a_draft_model(tmp_path, tiny_model, device, checked):
    cramped = {"max_num_batched_tokens": 23, "kv_cache_tokens": 256, "overlap": True}
    variations = [
        {"spec_model": str(tiny_model), **cramped},
        {"spec_model": str(sliding(tmp_path / "a")), "spec_tokens": 8, "max_num_seqs": 3},
        {"spec_model": str(short_and_sparse(tmp_path / "b")), "overlap": device == "cpu"},
    ]
    outputs = 64 if device == "cpu" else 136  # Enough pages to outgrow the cache.
    check_drafting_changes_no_bit(config(tiny_model, device), variations, checked, 8, 100, outputs)


@pytest.mark.parametrize("device", DEVICES)
def test_bits_of_recurrent_layers_do_not_depend_on_what_drafts(qwen, device, checked):
    tokens = cramped_cache(config(qwen, device, spec_method="mtp"))
    cramped = {"max_num_batched_tokens": 23, "kv_cache_tokens": tokens, "overlap": True}
    variations = [{"spec_method": "mtp", **cramped}, {"spec_model": str(qwen), "overlap": False}]
    outputs = 100 if device == "cpu" else 200
    check_drafting_changes_no_bit(config(qwen, device), variations, checked, 6, 140, outputs)


def test_bits_under_adapters_and_an_fp8_cache_do_not_depend_on_what_drafts(tmp_path, checked):
    model = save_with_mtp(tmp_path, experts=True)
    base = with_adapters(config(model, kv_cache_dtype="fp8", max_loras=2), model)
    variations = [{"spec_method": "mtp", "overlap": True}, {"spec_model": str(model)}]
    assert check_invariance(base, variations, 11, 5, 60, 24)["accepted_tokens"]
    assert len(checked) > 30


@pytest.mark.parametrize("method", ["mtp", pytest.param("draft_model", marks=pytest.mark.slow)])
def test_tensor_parallelism_changes_neither_bits_nor_guesses(qwen, method, checked):
    settings = {"spec_method": method, "spec_model": str(qwen), "overlap": True}
    requests, results = [request(prompt(40), max_tokens=20, logprobs=1, ignore_eos=True)], []
    for size in (1, 2):
        with start(qwen, tp_size=size, **settings) as worker:
            results.append((generate(worker, requests), checked[:]))
        checked.clear()
    assert results[0] == results[1]
    assert len(results[0][1]) > 2


@pytest.mark.gpu(gib=8)
@pytest.mark.parametrize("shape", ["llama-3.1-8b", "qwen3.5-9b"])
def test_gpu_bits_do_not_depend_on_drafts_at_real_layer_shapes(tmp_path, shape, checked, caplog):
    sizes = {"layers": 2 if "llama" in shape else 4, "tie_word_embeddings": True}
    write_tokenizer(model := write_shape(shape, tmp_path / "served", **sizes))
    drafting = {"spec_method": "mtp"}
    if "llama" in shape:
        draft = write_shape("llama-3.2-1b", tmp_path / "draft", layers=2)
        drafting = {"spec_model": str(draft)}
    base = config(model, "cuda", load_format="dummy", max_model_len=1408, max_num_seqs=32)
    tokens = cramped_cache(replace(base, **drafting))
    variation = {"max_num_batched_tokens": 333, "kv_cache_tokens": tokens, **drafting}
    check_drafting_changes_no_bit(base, [variation], checked, 8, 1200, 200)
    assert [each.message for each in caplog.records if "kernels" in each.name] == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["mtp", "draft_model"])
def test_drafts_go_on_after_sleep_and_new_weights(qwen, method, device):
    import torch

    from replique.inference.controller import Controller

    requests = [request(prompt(70), max_tokens=60, logprobs=0, **NOISY)]
    update = {"model.norm.weight": torch.linspace(-1, 1, 128, dtype=torch.bfloat16)}
    with start(qwen, device, speculation=False) as plain:
        before = generate(plain, requests)
        Controller(plain).update_from_tensors(update)
        after, fingerprint = generate(plain, requests), plain.info.fingerprint
    with start(qwen, device, spec_method=method, spec_model=str(qwen)) as worker:
        assert generate(worker, requests) == before != after
        worker.control(Release())
        worker.control(Rebuild())
        assert generate(worker, requests) == before
        Controller(worker).update_from_tensors(update)
        assert (generate(worker, requests), worker.info.fingerprint) == (after, fingerprint)
        assert tokens_a_pass(worker, requests) > 3


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """A worker whose draft model has nothing in common with it but the tokenizer."""
    folder = tmp_path_factory.mktemp("stranger")
    model = write_checkpoint(folder / "served", vocab_size=VOCAB_SIZE + 64)
    with start(model, spec_model=str(write_checkpoint(folder / "draft", seed=1))) as worker:
        yield worker


@pytest.fixture
def rounds(stranger, monkeypatch):
    seen, propose = [], stranger.replica.runner.propose
    monkeypatch.setattr(stranger.replica.runner, "propose", lambda x: (seen.append(x), propose(x)))
    return seen


def test_shared_noise_guesses_sampled_tokens_under_a_constraint_too(stranger):
    tokens = stranger.replica.vocabulary.tokens  # The draft model sees biases, and no masks.
    spare = {index: -100 for index, text in enumerate(tokens) if not (text and text.isascii())}
    known = {**NOISY, "temperature": 10, "logit_bias": spare, "max_tokens": 100}
    assert tokens_a_pass(stranger, [request([VOCAB_SIZE + 5, 9], **known)]) > 2.5
    grammar = GrammarSpec(Regex(r"(.|\n){900}"))
    assert tokens_a_pass(stranger, [request(prompt(9), grammar=grammar, **known)]) > 2.5


def test_a_model_that_keeps_missing_is_rarely_asked(stranger, rounds):
    generate(stranger, [request(prompt(9), max_tokens=240, repetition_penalty=2, ignore_eos=True)])
    assert 3 < len(rounds) < 16


def test_text_that_a_grammar_forces_earns_a_model_no_credit(stranger, rounds):
    grammar = GrammarSpec(Regex("(these words are all forced, [0-9]; ){20}"))
    (reply,) = generate(stranger, [request(prompt(9), grammar=grammar, max_tokens=240)])
    assert len(reply.token_ids) == 240
    assert 3 < len(rounds) < 16


def test_a_model_that_keeps_missing_is_rarely_asked_whatever_length_is_set(stranger, tmp_path):
    draft = write_checkpoint(tmp_path, seed=1)
    missed = request(prompt(9), max_tokens=240, repetition_penalty=2, ignore_eos=True)
    drafted = []
    for length in (8, 64):
        with start(stranger.folder, spec_model=str(draft), spec_tokens=length) as worker:
            generate(worker, [missed])
            drafted.append(worker.stats().drafted_tokens)
    assert drafted[0] == drafted[1] > 0


def test_a_queue_is_no_load_where_the_batch_is_kept_small(tiny_model):
    queue = [request(prompt(9, n), str(n), max_tokens=21, **NOISY) for n in range(16)]
    with start(tiny_model, spec_model=str(tiny_model), max_num_seqs=1) as worker:
        assert tokens_a_pass(worker, queue) > 3


def test_a_draft_model_catches_up_once_the_load_has_gone(stranger, rounds):
    crowd = [request(prompt(9, n), str(n), max_tokens=40, **NOISY) for n in range(8)]
    generate(stranger, [request(prompt(9, 99), max_tokens=60, **NOISY), *crowd])
    assert rounds[0].passes[0].pieces[0].size > 45


def test_no_model_drafts_under_load(stranger, rounds):
    generate(stranger, [request(prompt(9, n), str(n), max_tokens=30, **NOISY) for n in range(8)])
    assert rounds == []


def test_ngrams_keep_the_text_that_they_guess_better(stranger, rounds):
    looping = request(prompt(9), max_tokens=200, logit_bias={7: 100})
    assert tokens_a_pass(stranger, [looping]) > 6  # The model is right too, but 4 at a time.
    assert len(rounds) <= 3


def test_a_draft_model_with_another_vocabulary_is_refused(tmp_path, tiny_model):
    path = write_checkpoint(tmp_path) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(StartupError, match=f"vocabulary: its token {ids['b']} is 'b', not 'a'"):
        start(tiny_model, spec_model=str(tmp_path))
    untokenized = write_checkpoint(tmp_path / "bare", tokenizer=False, vocab_size=600)
    with pytest.raises(StartupError, match="vocabulary: it has 600 tokens, not 512"):
        start(tiny_model, spec_model=str(untokenized))


def test_what_cannot_draft_is_refused_with_the_cause(tmp_path, tiny_model):
    head = write_files(tmp_path / "head", tiny_config("llama"), {"fc.weight": np.eye(4, dtype="f")})
    for model, settings, cause in [
        (tiny_model, {"spec_method": "mtp"}, "needs a Qwen3.5 model"),
        (save_qwen3_5(tmp_path / "saved"), {"spec_method": "mtp"}, "have no MTP layer"),
        (tiny_model, {"spec_method": "mtp", "spec_model": "org/eagle"}, "such as org/eagle"),
        (tiny_model, {"spec_method": "draft_model"}, "needs --spec-model"),
        (tiny_model, {"spec_model": str(tmp_path)}, "draft model cannot be used.*config.json"),
        (tiny_model, {"spec_model": str(head)}, "head is an EAGLE head"),
        (tiny_model, {"spec_model": str(tiny_model), "runner": "pooling"}, "nothing to draft"),
    ]:
        with pytest.raises(StartupError, match=cause):
            start(model, **settings)


@pytest.mark.parametrize("method", ["auto", "mtp"])
def test_a_revision_without_a_draft_model_is_said_to_have_no_effect(qwen, method, caplog):
    start(qwen, spec_method=method, spec_revision="v2").close()
    assert "revision v2 has no effect" in caplog.text


def test_engine_and_llm_take_the_speculative_settings(qwen):
    from replique import LLM, Engine, SamplingParams

    sizes = {"device": "cpu", "max_model_len": 256, "threads": 1}
    with Engine(model_path=str(qwen), speculative_algorithm="NEXTN", **sizes) as engine:
        reply = engine.generate(
            input_ids=prompt(9), sampling_params={"max_new_tokens": 40, **NOISY}
        )
        assert engine._model.worker.stats().accepted_tokens > 20
    drafting = {"model": str(qwen), "num_speculative_tokens": 7}
    with LLM(str(qwen), speculative_config=drafting, **sizes) as llm:
        (output,) = llm.generate(
            {"prompt_token_ids": prompt(9)}, SamplingParams(max_tokens=40, **NOISY)
        )
        assert llm._model.worker.stats().accepted_tokens > 30
    assert output.outputs[0].token_ids == reply["output_ids"]
