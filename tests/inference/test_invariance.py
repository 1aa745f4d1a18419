import random
from dataclasses import replace

import pytest

from benchmarks.shapes import write_shape
from replique.inference.config import WorkerConfig
from tests.support import gpu
from tests.support.checkpoints import write_checkpoint, write_tokenizer
from tests.support.fp8 import quantize_checkpoint
from tests.support.invariance import check_invariance, cramped_cache
from tests.support.quantized import write_quantized_checkpoint
from tests.support.saved import save_qwen3_5

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTURBANCES = ("cached_tokens", "preemptions", "drafted_tokens", "accepted_tokens")


def random_variations(seed, context):
    rng = random.Random(seed)
    return [
        {
            "max_num_batched_tokens": rng.choice([5, 17, 64, 200]),
            "max_num_seqs": rng.choice([3, 8, 32]),
            "kv_cache_tokens": context * (1 + 7 * (index == 0)),
            "threads": 1 + index,
            "overlap": index != 1,
        }
        for index in range(3)
    ]


def on_cpu(model, **settings):
    return WorkerConfig(str(model), device="cpu", max_model_len=192, **settings)


def on_gpu(model, context, **settings):
    defaults = {"max_model_len": context, "kv_cache_tokens": 8 * context, "max_num_seqs": 32}
    return WorkerConfig(str(model), device="cuda", tma=gpu.tma, **defaults | settings)


@pytest.mark.parametrize(
    ("seed", "architecture", "dtype"),
    [
        (0, "llama", "bfloat16"),
        (1, "qwen3", "float16"),
        (2, "mistral", "float32"),
        (3, "mixtral", "bfloat16"),
    ],
)
def test_bits_do_not_depend_on_conditions(tmp_path, seed, architecture, dtype):
    config = on_cpu(write_checkpoint(tmp_path, architecture, dtype=dtype))
    exercised = check_invariance(config, random_variations(seed, 192), seed, 12, 100, 64)
    assert all(exercised[name] for name in (*DISTURBANCES, "late_masks")), exercised


def qwen3_5_fp8(folder):
    return quantize_checkpoint(save_qwen3_5(folder / "floats", experts=True), folder / "fp8")


@pytest.mark.parametrize(("seed", "write"), [(9, save_qwen3_5), (10, qwen3_5_fp8)])
def test_bits_of_recurrent_layers_do_not_depend_on_conditions(tmp_path, seed, write):
    cramped = {"max_num_batched_tokens": 23, "kv_cache_tokens": 1536, "overlap": True, "threads": 2}
    roomy = {"max_num_batched_tokens": 100, "kv_cache_tokens": 2**15, "overlap": False}
    config = replace(on_cpu(write(tmp_path), threads=1), max_model_len=256)
    exercised = check_invariance(config, [cramped, roomy], seed, 8, 140, 100)
    assert all(exercised[name] for name in (*DISTURBANCES, "late_masks")), exercised


def test_real_model_bits_do_not_depend_on_conditions():
    variation = {
        "max_num_batched_tokens": 37,
        "kv_cache_tokens": 192,
        "threads": 1,
        "overlap": True,
    }
    exercised = check_invariance(on_cpu(SMOLLM2), [variation], 4, 4, 60, 8)
    assert exercised["cached_tokens"]


TINY_MODELS = {
    "dense": lambda folder: write_checkpoint(folder, "qwen2"),
    "moe": lambda folder: write_checkpoint(folder, "mixtral"),
    "gptq": lambda folder: write_quantized_checkpoint(folder, desc_act=True),
    "qwen3.5-fp8": qwen3_5_fp8,
}
QUICK_SIZES = {"dense": 2, "moe": None, "gptq": 2, "qwen3.5-fp8": 2}
"""Each rank takes seconds to start. tests/inference/models runs every size on threads."""


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        pytest.param(kind, size, marks=[] if size == QUICK_SIZES[kind] else pytest.mark.slow)
        for kind in TINY_MODELS
        for size in (2, 4)
    ],
)
def test_bits_do_not_depend_on_tensor_parallel_size(tmp_path, kind, size):
    variation = {"tp_size": size, "max_num_batched_tokens": 40}
    check_invariance(on_cpu(TINY_MODELS[kind](tmp_path)), [variation], 5, 4, 60, 8)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("kind", TINY_MODELS)
def test_gpu_bits_do_not_depend_on_tensor_parallel_size(tmp_path, kind):
    sizes = [{"tp_size": size, "share_gpu": True} for size in (2, 4)]
    config = on_gpu(TINY_MODELS[kind](tmp_path), 256, max_num_batched_tokens=256)
    check_invariance(config, sizes, 5, 4, 150, 8)


def check_on_gpu(config, longest_prompt):
    """Graphs, overlap and speculation are off in the reference and on in both variations."""
    cramped = {"max_num_batched_tokens": 333, "kv_cache_tokens": config.max_model_len}
    return check_invariance(config, [{}, cramped], 6, 8, longest_prompt, 136)


@pytest.mark.gpu(gib=20)
@pytest.mark.usefixtures("no_kernel_complaints")
@pytest.mark.parametrize("backend", ["triton", pytest.param("flashinfer", marks=pytest.mark.slow)])
def test_gpu_bits_do_not_depend_on_conditions_at_llama_8b_shape(tmp_path, backend):
    pytest.importorskip(backend)
    folder = write_shape("llama-3.1-8b", tmp_path)
    config = on_gpu(folder, 1408, load_format="dummy", attention_backend=backend)
    exercised = check_on_gpu(config, 1300)
    assert all(exercised[name] for name in DISTURBANCES), exercised


@pytest.mark.gpu(gib=13)
@pytest.mark.usefixtures("no_kernel_complaints")
@pytest.mark.parametrize(
    ("shape", "fp8"), [("qwen3.5-9b", False), ("qwen3.5-35b-a3b", True), ("llama-3.1-8b", True)]
)
def test_gpu_bits_do_not_depend_on_conditions_at_qwen3_5_and_fp8_layer_shapes(tmp_path, shape, fp8):
    write_tokenizer(write_shape(shape, tmp_path, layers=4, fp8=fp8))
    config = on_gpu(tmp_path, 1408, load_format="dummy", kv_cache_tokens=2**16)
    # A state is 48 blocks here, so Qwen3.5's pool has three states and two pages for each.
    cramped = {"max_num_batched_tokens": 333, "kv_cache_tokens": 1408 if "llama" in shape else 6528}
    exercised = check_invariance(config, [{}, cramped], 6, 8, 1200, 200)
    assert all(exercised[name] for name in (*DISTURBANCES, "late_masks")), exercised


@pytest.mark.slow
@pytest.mark.usefixtures("no_kernel_complaints")
@pytest.mark.parametrize(
    ("shape", "fp8"),
    [
        pytest.param("qwen3.5-35b-a3b", True, marks=pytest.mark.gpu(gib=38)),
        pytest.param("qwen3.5-9b", False, marks=pytest.mark.gpu(gib=24)),
    ],
)
def test_gpu_bits_of_a_whole_qwen3_5_do_not_depend_on_conditions(tmp_path, shape, fp8):
    write_tokenizer(write_shape(shape, tmp_path, fp8=fp8))
    config = on_gpu(tmp_path, 1408, load_format="dummy", max_num_batched_tokens=2048)
    cramped = {"max_num_batched_tokens": 333, "kv_cache_tokens": cramped_cache(config)}
    exercised = check_invariance(config, [cramped], 6, 6, 1200, 136)
    assert all(exercised[name] for name in (*DISTURBANCES, "late_masks")), exercised


@pytest.mark.gpu
@pytest.mark.usefixtures("no_kernel_complaints")
def test_gpu_bits_do_not_depend_on_conditions_with_grammars(tmp_path):
    exercised = check_on_gpu(on_gpu(write_checkpoint(tmp_path), 384), 250)
    assert all(exercised[name] for name in (*DISTURBANCES, "late_masks")), exercised


@pytest.mark.gpu(gib=12)
@pytest.mark.usefixtures("no_kernel_complaints")
@pytest.mark.slow
def test_gpu_bits_do_not_depend_on_conditions_at_mixtral_layer_shape(tmp_path):
    config = on_gpu(write_shape("mixtral-8x7b", tmp_path, layers=2), 1408, load_format="dummy")
    exercised = check_on_gpu(config, 1300)
    assert all(exercised[name] for name in DISTURBANCES), exercised


@pytest.mark.gpu(gib=22)
@pytest.mark.usefixtures("no_kernel_complaints")
@pytest.mark.slow
def test_gpu_bits_do_not_depend_on_conditions_for_qwen_14b_int4_within_24_gb(tmp_path):
    import torch

    config = on_gpu(
        write_shape("qwen1.5-14b-gptq-int4", tmp_path),
        12720,
        load_format="dummy",
        kv_cache_tokens=None,
        max_num_seqs=256,
        memory_fraction=24e9 / torch.cuda.get_device_properties(0).total_memory,
    )
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    exercised = check_invariance(config, [{"max_num_batched_tokens": 1500}], 7, 6, 6000, 48)
    assert exercised["cached_tokens"]
    peak = torch.cuda.max_memory_reserved() - before
    print(f"peak: {peak / 1e9:.2f} GB")
    assert peak < 24e9 - 0.6e9  # The rest is CUDA's own context.
