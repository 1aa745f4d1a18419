import random

import pytest

from benchmarks.shapes import write_shape
from replique.inference.config import WorkerConfig
from tests.support import gpu
from tests.support.checkpoints import write_checkpoint
from tests.support.invariance import check_invariance
from tests.support.quantized import write_quantized_checkpoint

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
}


@pytest.mark.parametrize("kind", TINY_MODELS)
def test_bits_do_not_depend_on_tensor_parallel_size(tmp_path, kind):
    sizes = [{"tp_size": 2, "max_num_batched_tokens": 40}, {"tp_size": 4}]
    check_invariance(on_cpu(TINY_MODELS[kind](tmp_path)), sizes, 5, 4, 60, 8)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("kind", TINY_MODELS)
def test_gpu_bits_do_not_depend_on_tensor_parallel_size(tmp_path, kind):
    sizes = [{"tp_size": size, "share_gpu": True} for size in (2, 4)]
    config = on_gpu(TINY_MODELS[kind](tmp_path), 256, max_num_batched_tokens=256)
    check_invariance(config, sizes, 5, 4, 150, 8)


@pytest.fixture
def no_kernel_complaints(caplog):
    """Neither a tile that failed the self-test, nor a kernel compiled while serving."""
    yield
    assert [each.message for each in caplog.get_records("call") if "kernels" in each.name] == []


def check_on_gpu(config, longest_prompt):
    """Graphs, overlap and speculation are off in the reference and on in both variations."""
    cramped = {"max_num_batched_tokens": 333, "kv_cache_tokens": config.max_model_len}
    return check_invariance(config, [{}, cramped], 6, 8, longest_prompt, 136)


@pytest.mark.gpu
@pytest.mark.usefixtures("no_kernel_complaints")
@pytest.mark.parametrize("backend", ["triton", pytest.param("flashinfer", marks=pytest.mark.slow)])
def test_gpu_bits_do_not_depend_on_conditions_at_llama_8b_shape(tmp_path, backend):
    pytest.importorskip(backend)
    folder = write_shape("llama-3.1-8b", tmp_path)
    config = on_gpu(folder, 1408, load_format="dummy", attention_backend=backend)
    exercised = check_on_gpu(config, 1300)
    assert all(exercised[name] for name in DISTURBANCES), exercised


@pytest.mark.gpu
@pytest.mark.usefixtures("no_kernel_complaints")
def test_gpu_bits_do_not_depend_on_conditions_with_grammars(tmp_path):
    exercised = check_on_gpu(on_gpu(write_checkpoint(tmp_path), 384), 250)
    assert all(exercised[name] for name in (*DISTURBANCES, "late_masks")), exercised


@pytest.mark.gpu
@pytest.mark.usefixtures("no_kernel_complaints")
@pytest.mark.slow
def test_gpu_bits_do_not_depend_on_conditions_at_mixtral_layer_shape(tmp_path):
    config = on_gpu(write_shape("mixtral-8x7b", tmp_path, layers=2), 1408, load_format="dummy")
    exercised = check_on_gpu(config, 1300)
    assert all(exercised[name] for name in DISTURBANCES), exercised


@pytest.mark.gpu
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
