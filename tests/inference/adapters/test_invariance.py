"""Requests with several adapters and with none, mixed: each has the bits that it has alone."""

from dataclasses import replace

import pytest

from benchmarks.adapters import write_random_adapter
from benchmarks.shapes import write_shape
from replique.inference.models.config import read_model_spec
from tests.inference.test_invariance import DISTURBANCES, TINY_MODELS, on_cpu, on_gpu
from tests.support.checkpoints import write_tokenizer
from tests.support.invariance import check_invariance
from tests.support.models import MODELS


def with_adapters(config, folder):
    model = read_model_spec(folder, "auto")
    paths = {
        f"rank-{rank}": str(write_random_adapter(folder / f"rank-{rank}", model, rank, seed=rank))
        for rank in (4, 16, 20)
    }
    return replace(config, enable_lora=True, lora_modules=paths, max_lora_rank=20)


@pytest.mark.parametrize("kind", ["dense", pytest.param("gptq", marks=pytest.mark.slow)])
def test_bits_do_not_depend_on_conditions_or_slots(tmp_path, kind):
    folder = TINY_MODELS[kind](tmp_path)
    cramped = {"max_num_batched_tokens": 17, "kv_cache_tokens": 192, "max_loras": 1}
    roomy = {"max_loras": 2, "max_lora_rank": 64, "overlap": True, "threads": 2}
    config = with_adapters(on_cpu(folder, threads=1), folder)
    exercised = check_invariance(config, [cramped, roomy], 1, 8, 100, 64)
    assert all(exercised[name] for name in DISTURBANCES), exercised


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_bits_of_recurrent_fp8_experts_do_not_depend_on_tensor_parallel_size(tmp_path, size):
    folder = TINY_MODELS["qwen3.5-fp8"](tmp_path)
    variation = {"tp_size": size, "max_num_batched_tokens": 40, "max_loras": 2}
    check_invariance(with_adapters(on_cpu(folder), folder), [variation], 5, 4, 60, 8)


@pytest.mark.slow
def test_bits_do_not_depend_on_a_draft_model_or_on_rows_dropped_past_the_last_cache(tmp_path):
    model = MODELS["gemma-4-small-fp8-cache"]
    config = with_adapters(on_cpu(model.write_tiny(tmp_path), **model.settings), tmp_path)
    variation = {"spec_model": str(tmp_path), "max_num_batched_tokens": 50, "overlap": True}
    assert check_invariance(config, [variation], 2, 6, 100, 32)["accepted_tokens"]


@pytest.mark.gpu(gib=10)
@pytest.mark.usefixtures("no_kernel_complaints")
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("llama-3.1-8b", {"layers": 2}),
        ("qwen3.5-9b", {"layers": 4, "fp8": True}),
        pytest.param("llama-3.1-8b", {"layers": 2, "int4": True}, marks=pytest.mark.slow),
    ],
    ids=["llama", "qwen3.5-fp8", "llama-int4"],
)
def test_gpu_bits_do_not_depend_on_conditions_or_slots(tmp_path, shape, options):
    write_tokenizer(write_shape(shape, tmp_path, **options))
    config = on_gpu(tmp_path, 1408, load_format="dummy", kv_cache_tokens=2**16)
    cramped = {"max_num_batched_tokens": 333, "kv_cache_tokens": 1408 if "llama" in shape else 6528}
    variations = [{}, cramped | {"max_loras": 2, "max_lora_rank": 32}]
    exercised = check_invariance(with_adapters(config, tmp_path), variations, 6, 8, 1200, 200)
    assert all(exercised[name] for name in DISTURBANCES), exercised


@pytest.mark.gpu
@pytest.mark.slow
def test_gpu_bits_do_not_depend_on_tensor_parallel_size(tmp_path):
    folder = TINY_MODELS["dense"](tmp_path)
    config = with_adapters(on_gpu(folder, 256, max_num_batched_tokens=256), folder)
    check_invariance(config, [{"tp_size": 2, "share_gpu": True, "max_loras": 2}], 5, 5, 150, 8)
