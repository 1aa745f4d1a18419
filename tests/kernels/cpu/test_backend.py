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

from replique.kernels.attention import AttentionShape, AttentionSpec
from replique.kernels.cpu.backend import NUMERICS_VERSION, CpuKernels
from replique.kernels.experts import Routes, Routing
from replique.kernels.linear import DenseWeight
from tests.support.kernels import (
    Inputs,
    assert_close,
    assert_same_bits,
    exact_gated,
    gains,
    gated_product,
    kv_cache,
    pack,
    pack_gated,
    product,
    sample,
    sampling_rows,
    to_bytes,
    token_layout,
)

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
DIGESTS = {"1": "4d26b42bfb0d88ad"}


def every_kernel(kernels):
    inputs, rows, shape = Inputs(kernels), 115, AttentionShape(6, 2, 24)
    table = pack(kernels, inputs.weight(203, 96), float32=True)
    x = kernels.linear.embed(inputs.integers(203, rows), table, 12.0)
    x = kernels.norm.normalize(x, gains(kernels, inputs.values(96), 1e-5))
    qkv = product(kernels, x, inputs.weight(240, 96, 8, 32, bias=True))

    attention = kernels.attention
    layout = token_layout(inputs.permutation(16).view(2, 8), [(1, 0)], [(0, 0, rows - 1)])
    cache = kv_cache(kernels, AttentionSpec(shape, 0.2, window=70), 16)
    plan = attention.plan(layout, cache.spec)
    rotary = inputs.values(rows, 24, scale=0.5, dtype=torch.float32)
    norms = [gains(kernels, inputs.values(24), 1e-6) for _ in "qk"]
    heads = attention.attend(
        attention.rotate_and_store(qkv, rotary, cache, plan, norms), cache, plan
    )
    x = product(kernels, heads, inputs.weight(96, 144), residual=x, scale=0.5)

    experts, routing = kernels.experts, Routing(4, 2, renormalize=True)
    routes = experts.route(product(kernels, x, inputs.weight(4, 96), float32=True), routing)
    ups = [pack_gated(kernels, inputs.weight(64, 96), inputs.weight(64, 96)) for _ in range(4)]
    downs = [inputs.weight(96, 64, 4, 32, inputs.permutation(64)) for _ in range(4)]
    downs = [pack(kernels, each, float32=True) for each in downs]
    inner = experts.up(x, routes, experts.pack(ups, routing))
    x = experts.down(inner, routes, experts.pack(downs, routing), x, 0.22)

    logits = kernels.linear.multiply(x, table)
    options = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}
    tokens = torch.from_numpy(sample(kernels, logits, sampling_rows(rows, **options)))
    chosen, _, *top = kernels.sampling.logprobs(logits, tokens, 5)
    results = [heads, inner, logits, tokens, chosen, *top]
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

    def cpu_seconds():
        return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in threads)

    # On a busy machine each yield gives a whole time slice away, so only their own time counts.
    began = cpu_seconds()
    while not all(map(is_asleep, threads)):
        assert cpu_seconds() - began < 2
        time.sleep(0.01)
    del kernels
    gc.collect()
    for thread in threads:
        thread.join()


def test_a_large_cache_takes_no_memory_until_it_is_used():
    kernels, process = CpuKernels(torch.bfloat16, 1), psutil.Process()
    before = process.memory_info().rss
    cache = kernels.allocate(2**30)
    assert cache.nbytes == 2**30
    assert process.memory_info().rss - before < 2**24


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_results_round_to_nearest_even(dtype):
    """Every finite value, times factors that give ties, overflows and subnormals."""
    kernels = CpuKernels(dtype, 1)
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values[values.isfinite()][None]
    table = pack(kernels, DenseWeight(values))
    for scale in (1.5, 0.3, 3.0):
        result = kernels.linear.embed(torch.zeros(1, dtype=torch.int32), table, scale)
        assert_same_bits(result, (values.float() * scale).to(dtype))


def test_silu_is_accurate_over_its_whole_range():
    kernels = CpuKernels(torch.float32, 1)
    gate = torch.linspace(-85, 100, 100_001)[:, None]
    weight = pack_gated(kernels, DenseWeight(gate), DenseWeight(torch.ones_like(gate)))
    result = kernels.linear.multiply(torch.ones(1, 1), weight).double()
    torch.testing.assert_close(result, torch.nn.functional.silu(gate.T.double()), rtol=3e-7, atol=0)


def test_parts_may_differ_in_format_and_order():
    kernels = CpuKernels(torch.bfloat16, 2)
    inputs = Inputs(kernels)
    parts = [inputs.weight(40, 64, 4, 32, inputs.permutation(64)) for _ in range(2)]
    parts += [inputs.weight(7, 64), inputs.weight(9, 64, bias=True), inputs.weight(33, 64, 8)]
    x, residual = inputs.values(15, 64), inputs.values(15, 129)
    residuals = residual.split([40, 40, 7, 9, 33], dim=1)
    apart = [product(kernels, x, p, residual=r) for p, r in zip(parts, residuals, strict=True)]
    assert_same_bits(product(kernels, x, *parts, residual=residual), torch.cat(apart, dim=1))
    gated = gated_product(kernels, x, *parts[:2])
    assert_close(gated, exact_gated(x, *parts[:2]))


def test_tensors_that_do_not_fit_are_refused_before_memory_is_touched():
    kernels, shape = CpuKernels(torch.bfloat16, 1), AttentionShape(1, 1, 16)
    inputs = Inputs(kernels)
    x, weight = inputs.values(2, 48), pack(kernels, inputs.weight(8, 48))
    ids = torch.tensor([[0, 8]], dtype=torch.int32)
    with pytest.raises(ValueError, match=r"contiguous torch\.bfloat16"):
        kernels.linear.multiply(x.float(), weight)
    with pytest.raises(ValueError, match="contiguous"):
        kernels.linear.multiply(inputs.values(48, 2).T, weight)
    with pytest.raises(ValueError, match="rows of 48"):
        kernels.linear.multiply(inputs.values(2, 32), weight)
    with pytest.raises(ValueError, match="residual"):
        kernels.linear.multiply(x, weight, x)
    with pytest.raises(ValueError, match="permutation"):
        pack(kernels, dataclasses.replace(inputs.weight(8, 2, bits=4), order=ids[0]))
    with pytest.raises(IndexError, match="vocabulary of 8"):
        kernels.linear.embed(ids[0], weight)
    with pytest.raises(IndexError, match="expert 8"):
        stack = kernels.experts.pack([weight], Routing(1, 1, True))
        kernels.experts.up(x[:1], Routes(ids, ids.float()), stack)
    with pytest.raises(IndexError, match="mask row 1"):
        sample(kernels, x.float(), sampling_rows(2, mask_row=1))
    cache = kv_cache(kernels, AttentionSpec(shape, 1.0), 8)
    plan = kernels.attention.plan(token_layout(ids, chunks=[(0, 15, 17)]), cache.spec)
    with pytest.raises(IndexError, match="no page 8"):
        kernels.attention.attend(x, cache, plan)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_weight_that_is_packed_in_several_pieces_keeps_every_row(dtype):
    kernels = CpuKernels(dtype, 1)
    values = torch.randn(2100, 21, generator=torch.Generator().manual_seed(0)).to(dtype)
    table = pack(kernels, DenseWeight(values), float32=True)
    assert kernels.linear.embed(torch.arange(2100, dtype=torch.int32), table).equal(values)
