"""The families with local layers: their bits under any conditions, and the GPU's self-test."""

from collections import defaultdict
from functools import partial

import pytest
import torch

from benchmarks.shapes import write_shape
from replique.inference.config import WorkerConfig
from replique.inference.models.config import read_model_spec
from replique.inference.models.group import SingleRank
from replique.inference.models.loading import load_decoder
from tests.support import gpu
from tests.support.checkpoints import write_tokenizer
from tests.support.decoding import Conversation, load, logits_of, logits_on_ranks, random_tokens
from tests.support.invariance import check_invariance
from tests.support.saved import GEMMA3, GEMMA4_EXPERTS, GPT_OSS, SIZES, SMALL_GEMMA4

SMALL = {
    "gemma-3-27b": GEMMA3,
    "gemma-4-e2b": SMALL_GEMMA4,
    "gemma-4-26b-a4b": GEMMA4_EXPERTS,
    "gpt-oss-20b": GPT_OSS,
}
"""What makes each of the benchmarks' shapes tiny."""
FEW_LAYERS = {"gemma-3-27b": 6, "gemma-4-e2b": 20, "gemma-4-26b-a4b": 6, "gpt-oss-20b": 2}
"""Enough for one of each kind."""
QUICK = "gemma-4-e2b"
"""Its shared keys ask the most of the cache and the step."""
DISTURBANCES = ("cached_tokens", "preemptions", "drafted_tokens")


def write_small(shape, folder, **options):
    write_tokenizer(write_shape(shape, folder, **SIZES | SMALL[shape] | options))
    return folder


def worker_config(folder, device, context):
    sizes = {"max_model_len": context, "kv_cache_tokens": 8 * context, "max_num_seqs": 8}
    return WorkerConfig(str(folder), device=device, tma=gpu.tma, load_format="dummy", **sizes)


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])]
)
@pytest.mark.parametrize(
    "shape", [pytest.param(each, marks=[] if each == QUICK else pytest.mark.slow) for each in SMALL]
)
def test_bits_do_not_depend_on_conditions(tmp_path, shape, device):
    config = worker_config(write_small(shape, tmp_path), device, 192)
    variation = {
        "max_num_batched_tokens": 29,
        "kv_cache_tokens": 192,
        "overlap": True,
        "threads": 2,
    }
    exercised = check_invariance(config, [variation], 8, 6, 120, 64)
    assert all(exercised[name] for name in DISTURBANCES), exercised


@pytest.mark.parametrize("shape", SMALL)
def test_every_rank_of_every_group_size_gets_the_same_bits(tmp_path, shape):
    folder, tokens = write_small(shape, tmp_path), random_tokens(50)
    alone = logits_of(load(folder, dummy=True), tokens)
    assert 0.5 < alone.std() < 4
    for size in (2, 4):
        assert all(map(alone.equal, logits_on_ranks(size, folder, tokens, dummy=True)))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape", SMALL)
def test_bits_do_not_depend_on_tensor_parallel_size(tmp_path, shape, device):
    variation = {"tp_size": 2, "share_gpu": device == "cuda", "max_num_batched_tokens": 40}
    config = worker_config(write_small(shape, tmp_path), device, 192)
    check_invariance(config, [variation], 5, 4, 120, 8)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("shape", FEW_LAYERS)
def test_gpu_bits_do_not_depend_on_conditions_at_real_shapes(tmp_path, shape, caplog):
    write_tokenizer(write_shape(shape, tmp_path, layers=FEW_LAYERS[shape]))
    cramped = {"max_num_batched_tokens": 333, "kv_cache_tokens": 3328}
    exercised = check_invariance(
        worker_config(tmp_path, "cuda", 3328), [{}, cramped], 6, 8, 3100, 200
    )
    assert exercised["cached_tokens"] and exercised["drafted_tokens"]
    assert [each.message for each in caplog.records if "kernels" in each.name] == []


@pytest.mark.parametrize("capability", [90, pytest.param(86, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        *((shape, {}) for shape in SMALL),
        ("gemma-4-e2b", {"int4": True}),
        ("gemma-4-26b-a4b", {"fp8": True}),
    ],
)
def test_the_self_test_launches_every_kernel_that_a_step_does(
    tmp_path, monkeypatch, shape, options, capability
):
    """Nothing is compiled or run: each binary is a stand-in, and only their keys are compared."""
    pytest.importorskip("triton")
    from replique.kernels.cuda.backend import CudaKernels
    from replique.kernels.cuda.launch import Chip, Launcher

    monkeypatch.setattr(Launcher, "_compile", lambda *_: defaultdict(lambda: lambda *_: None))
    spec = read_model_spec(write_small(shape, tmp_path, **options))
    kernels = CudaKernels(torch.device("cpu"), spec.dtype, chip=Chip("GPU", capability, 132))
    decoder = load_decoder(
        spec, tmp_path, kernels, SingleRank(), max_model_len=512, dummy=True, progress=False
    )
    start = partial(Conversation, decoder)
    start()  # The cache says which attention there is.
    kernels.compile(512)
    tested = set(kernels.gpu.launch.compiled)
    for count in (1, 2, 17, 33, 65, 129, 257, 512):
        start().feed([0] * count)
        start().feed([0] * count, rows=[count - 1])
    assert set(kernels.gpu.launch.compiled) == tested
