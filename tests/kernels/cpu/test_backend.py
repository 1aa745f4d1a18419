"""What the CPU backend promises beyond the shared contract."""

import dataclasses
import gc
import hashlib
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from replique.kernels.cpu.backend import NUMERICS_VERSION, CpuKernels
from replique.kernels.interface import AttentionShape, DenseWeight
from tests.support.kernels import (
    Inputs,
    assert_close,
    assert_same_bits,
    exact_gated,
    sample,
    sampling_rows,
    to_bytes,
    token_layout,
)

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
DIGESTS = {"1": "4d26b42bfb0d88ad"}


def every_kernel(kernels):
    inputs, rows, shape = Inputs(kernels), 115, AttentionShape(6, 2, 24)
    table = kernels.pack([inputs.weight(203, 96)])
    x = kernels.embed(inputs.integers(203, rows), table, 12.0)
    x = kernels.rms_norm(x, inputs.values(96), 1e-5)
    qkv = kernels.linear(x, kernels.pack([inputs.weight(240, 96, 8, 32, bias=True)]))

    layout = token_layout(inputs.permutation(16).view(2, 8), [(1, 0)], [(0, 0, rows - 1)])
    cache, plan = kernels.allocate_kv(1, 16, shape)[0], kernels.plan_attention(layout, shape)
    rotary = inputs.values(rows, 24, scale=0.5, dtype=torch.float32)
    norms = (inputs.values(24), inputs.values(24), 1e-6)
    queries = kernels.rotate_and_store(qkv, rotary, cache, plan, norms)
    heads = kernels.attend(queries, cache, plan, 0.2, window=70)
    x = kernels.linear(heads, kernels.pack([inputs.weight(96, 144)]), x, 0.5)

    scores = kernels.logits(x, kernels.pack([inputs.weight(4, 96)]))
    experts, shares = kernels.route(scores, 2, renormalize=True)
    ups = [kernels.pack_gated(inputs.weight(64, 96), inputs.weight(64, 96)) for _ in range(4)]
    downs = [kernels.pack([inputs.weight(96, 64, 4, 32, inputs.permutation(64))]) for _ in range(4)]
    inner = kernels.expert_up(x, experts, kernels.pack_experts(ups))
    x = kernels.expert_down(inner, experts, shares, kernels.pack_experts(downs), x, 0.22)

    logits = kernels.logits(x, table)
    options = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}
    tokens = torch.from_numpy(sample(kernels, logits, sampling_rows(rows, **options)))
    results = [heads, inner, logits, tokens, *kernels.logprobs(logits, tokens, 5)]
    assert all(result.isfinite().all() for result in results)
    return b"".join(map(to_bytes, results))


def digest():
    results = (every_kernel(CpuKernels(dtype, 2)) for dtype in DTYPES)
    return hashlib.sha256(b"".join(results)).hexdigest()[:16]


def run_python(code, **environment):
    command = [sys.executable, "-c", f"from tests.kernels.cpu.test_backend import *\n{code}"]
    root = Path(__file__).parents[3]
    return subprocess.check_output(command, cwd=root, env=os.environ | environment, text=True)


def test_bits_change_only_with_the_numerics_version():
    assert digest() == DIGESTS[NUMERICS_VERSION]


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="compiles for another x86 processor")
def test_bits_are_the_same_without_avx512():
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    assert run_python("print(digest())", **target).strip() == DIGESTS[NUMERICS_VERSION]


def test_a_second_process_compiles_nothing():
    CpuKernels(torch.bfloat16, 2).prepare(8)
    code = """
from numba.core import event
with event.install_recorder("numba:run_pass") as recorder:
    digest()
print(len(recorder.buffer))
"""
    assert run_python(code).strip() == "0"


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_bits_do_not_follow_the_thread_count(threads):
    expected = every_kernel(CpuKernels(torch.bfloat16, 1))
    assert every_kernel(CpuKernels(torch.bfloat16, threads)) == expected


def test_concurrent_callers_get_their_own_results():
    shared, other = CpuKernels(torch.bfloat16, 3), CpuKernels(torch.bfloat16, 2)
    expected = every_kernel(shared)
    with ThreadPoolExecutor(6) as callers:
        assert set(callers.map(every_kernel, [shared, shared, other] * 10)) == {expected}


def test_threads_sleep_when_idle_and_end_with_their_kernels():
    before = set(threading.enumerate())
    kernels = CpuKernels(torch.float32, 3)
    threads = set(threading.enumerate()) - before
    assert len(threads) == 2
    every_kernel(kernels)

    def is_asleep(thread):
        return psutil.Process(thread.native_id).status() == psutil.STATUS_SLEEPING

    deadline = time.monotonic() + 30
    while not all(map(is_asleep, threads)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    del kernels
    gc.collect()
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()


def test_a_large_cache_takes_no_memory_until_it_is_used():
    kernels, process = CpuKernels(torch.bfloat16, 1), psutil.Process()
    before = process.memory_info().rss
    cache = kernels.allocate_kv(4, 4096, AttentionShape(8, 8, 128))
    assert sum(layer.keys.nbytes + layer.values.nbytes for layer in cache) == 2**30
    assert process.memory_info().rss - before < 2**24


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_results_round_to_nearest_even(dtype):
    """Every finite value, times factors that give ties, overflows and subnormals."""
    kernels = CpuKernels(dtype, 1)
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values[values.isfinite()][None]
    table = kernels.pack([DenseWeight(values)])
    for scale in (1.5, 0.3, 3.0):
        result = kernels.embed(torch.zeros(1, dtype=torch.int32), table, scale)
        assert_same_bits(result, (values.float() * scale).to(dtype))


def test_silu_is_accurate_over_its_whole_range():
    kernels = CpuKernels(torch.float32, 1)
    gate = torch.linspace(-85, 100, 100_001)[:, None]
    weight = kernels.pack_gated(DenseWeight(gate), DenseWeight(torch.ones_like(gate)))
    result = kernels.gated_linear(torch.ones(1, 1), weight).double()
    torch.testing.assert_close(result, torch.nn.functional.silu(gate.T.double()), rtol=3e-7, atol=0)


def test_parts_may_differ_in_format_and_order():
    kernels = CpuKernels(torch.bfloat16, 2)
    inputs = Inputs(kernels)
    parts = [inputs.weight(40, 64, 4, 32, inputs.permutation(64)) for _ in range(2)]
    parts += [inputs.weight(7, 64), inputs.weight(9, 64, bias=True), inputs.weight(33, 64, 8)]
    x, residual = inputs.values(15, 64), inputs.values(15, 129)
    residuals = residual.split([40, 40, 7, 9, 33], dim=1)
    apart = [kernels.linear(x, kernels.pack([p]), r) for p, r in zip(parts, residuals, strict=True)]
    assert_same_bits(kernels.linear(x, kernels.pack(parts), residual), torch.cat(apart, dim=1))
    gated = kernels.gated_linear(x, kernels.pack_gated(*parts[:2]))
    assert_close(gated, exact_gated(x, *parts[:2]))


def test_tensors_that_do_not_fit_are_refused_before_memory_is_touched():
    kernels, shape = CpuKernels(torch.bfloat16, 1), AttentionShape(1, 1, 16)
    inputs = Inputs(kernels)
    x, weight = inputs.values(2, 48), kernels.pack([inputs.weight(8, 48)])
    ids = torch.tensor([[0, 8]], dtype=torch.int32)
    with pytest.raises(ValueError, match=r"contiguous torch\.bfloat16"):
        kernels.linear(x.float(), weight)
    with pytest.raises(ValueError, match="contiguous"):
        kernels.linear(inputs.values(48, 2).T, weight)
    with pytest.raises(ValueError, match="rows of 48"):
        kernels.linear(inputs.values(2, 32), weight)
    with pytest.raises(ValueError, match="residual"):
        kernels.linear(x, weight, x)
    with pytest.raises(ValueError, match="permutation"):
        kernels.pack([dataclasses.replace(inputs.weight(8, 2, bits=4), order=ids[0])])
    with pytest.raises(IndexError, match="vocabulary of 8"):
        kernels.embed(ids[0], weight)
    with pytest.raises(IndexError, match="expert 8"):
        kernels.expert_up(x[:1], ids, kernels.pack_experts([weight]))
    with pytest.raises(IndexError, match="mask row 1"):
        sample(kernels, x.float(), sampling_rows(2, mask_row=1))
    plan = kernels.plan_attention(token_layout(ids, chunks=[(0, 15, 17)]), shape)
    with pytest.raises(IndexError, match="no page 8"):
        kernels.attend(x, kernels.allocate_kv(1, 8, shape)[0], plan, 1.0)
