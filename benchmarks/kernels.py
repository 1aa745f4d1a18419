"""Times the GPU kernels beside cuBLAS and torch's attention, in microseconds.

python benchmarks/kernels.py [--only matmul attention experts sampler] [--no-tma]

Shapes are Llama-3.1-8B's, and Mixtral's for the experts. Each figure is the median replay of a CUDA
graph that goes round enough copies of its data to defeat the L2 cache.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from replique.kernels.attention import AttentionShape, AttentionSpec
from replique.kernels.cuda.backend import CudaKernels
from replique.kernels.cuda.cache import PAGE
from replique.kernels.experts import Routing
from replique.kernels.layout import TokenLayout
from replique.kernels.linear import (
    Activation,
    DenseWeight,
    Epilogue,
    Fp8Weight,
    QuantizedWeight,
    Weight,
)
from replique.kernels.sampling import LOGIT_BIAS, SAMPLING_ROW

HIDDEN, INNER, VOCABULARY = 4096, 14336, 128256
SHAPE = AttentionShape(32, 8, 128)
EXPERTS, ROUTING = 8, Routing(8, 2, renormalize=True)
GATED, ADDED, FLOAT32 = Epilogue(Activation()), Epilogue(residual=True), Epilogue(float32=True)


def microseconds(calls: Sequence[Callable[[], object]], replays: int = 5) -> float:
    """The time of one of the calls."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls[0]()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        for mark in marks:
            graph.replay()
            mark.record()
    torch.cuda.synchronize()
    return (
        statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) * 1e3 / len(calls)
    )


def random(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=scale)


def random_weight(outputs: int, inputs: int, kind: str = "bf16") -> Weight:
    if kind == "bf16":
        return DenseWeight(random(outputs, inputs, scale=inputs**-0.5))
    if kind == "fp8":
        codes = random(outputs, inputs, scale=64).to(torch.float8_e4m3fn).view(torch.uint8)
        scales = torch.full((outputs // 128, inputs // 128), inputs**-0.5 / 64, device="cuda")
        return Fp8Weight(codes, scales, 128, fp8_inputs=True)
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8, device="cuda")
    scales = random(outputs, inputs // 128, scale=0.2 * inputs**-0.5)
    return QuantizedWeight(codes, scales, torch.full_like(scales, 8, dtype=torch.int16), 4, 128)


def random_layer(kernels: CudaKernels, kind: str) -> list[Any]:
    """The weights for qkv, the attention output, gate and up, and down."""
    weight, pack = partial(random_weight, kind=kind), kernels.linear.pack
    return [
        pack([weight(HIDDEN + 2 * SHAPE.kv_heads * SHAPE.head_dim, HIDDEN)], Epilogue()),
        pack([weight(HIDDEN, HIDDEN)], ADDED),
        pack([weight(INNER, HIDDEN), weight(INNER, HIDDEN)], GATED),
        pack([weight(HIDDEN, INNER)], ADDED),
    ]


def random_layout(sequences: int, tokens: int, decode: bool) -> TokenLayout:
    """The last token of each sequence, or all of them, over shuffled pages."""
    pages = -(-tokens // PAGE.value)
    table = torch.randperm(sequences * pages, dtype=torch.int32, device="cuda").view(sequences, -1)
    slots = torch.arange(sequences, dtype=torch.int32, device="cuda")
    chunks = np.array([(slot * tokens, tokens, slot, 0) for slot in range(sequences)], np.int32)
    if decode:
        return TokenLayout(slots, torch.full_like(slots, tokens - 1), table, sequences, chunks[:0])
    positions = torch.arange(tokens, dtype=torch.int32, device="cuda").repeat(sequences)
    return TokenLayout(slots.repeat_interleave(tokens), positions, table, 0, chunks)


def matmul(kernels: CudaKernels) -> None:
    multiply = kernels.linear.multiply

    def ours(x: Tensor, layer: list[Any]) -> None:
        multiply(x, layer[0])
        inner = multiply(multiply(x, layer[1], x), layer[2])
        multiply(inner, layer[3], x)

    def cublas(x: Tensor, inner: Tensor, layer: list[Any]) -> None:
        for operand, weight in zip((x, x, x, inner), layer, strict=True):
            functional.linear(operand, weight.values)

    kinds = {
        name: [random_layer(kernels, name) for _ in range(4)] for name in ("bf16", "int4", "fp8")
    }
    kernels.compile(8192)
    print("A layer's four products. Ours include SwiGLU, the residuals and quantising to FP8.")
    print(f"{'rows':>6}{'cuBLAS':>9}" + "".join(f"{name:>9}" for name in kinds))
    for rows in (1, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192):
        x, inner = random(rows, HIDDEN), random(rows, INNER)
        times = [microseconds([partial(cublas, x, inner, layer) for layer in kinds["bf16"]])]
        times += [
            microseconds([partial(ours, x, each) for each in kind]) for kind in kinds.values()
        ]
        print(f"{rows:>6}" + "".join(f"{time:>9.0f}" for time in times))


def attention(kernels: CudaKernels) -> None:
    print(f"Attention, sequences x tokens\n{'':<20}{'SDPA':>9}{'ours':>9}")
    decode = [(1, 1024), (1, 8192), (32, 1024), (256, 1024)]
    for sequences, tokens, single in [
        *((*each, True) for each in decode),
        (8, 1024, False),
        (1, 4096, False),
    ]:
        layout = random_layout(sequences, tokens, single)
        copies = max(4, (1 << 16) // (sequences * tokens))
        spec, pages = AttentionSpec(SHAPE, SHAPE.head_dim**-0.5), layout.page_table.numel()
        memory = random(copies, pages, PAGE.value * spec.values_per_token).view(torch.uint8)
        caches = [kernels.attention.attach(spec, each) for each in memory]
        queries, plan = random(len(layout.slots), HIDDEN), kernels.attention.plan(layout, spec)
        unpaged = queries.view(sequences, SHAPE.query_heads, -1, SHAPE.head_dim)
        sdpa = partial(
            functional.scaled_dot_product_attention, is_causal=not single, enable_gqa=True
        )
        size = (sequences, SHAPE.kv_heads, tokens, SHAPE.head_dim)
        theirs = [partial(sdpa, unpaged, *(random(*size) for _ in "kv")) for _ in caches]
        ours = [partial(kernels.attention.attend, queries, each, plan) for each in caches]
        name = f"{'decode' if single else 'prefill'} {sequences} x {tokens}"
        print(f"{name:<20}{microseconds(theirs):>9.1f}{microseconds(ours):>9.1f}")


def experts(kernels: CudaKernels) -> None:
    linear, mixture = kernels.linear, kernels.experts

    def ours(x: Tensor) -> Tensor:
        routes = mixture.route(linear.multiply(x, router), ROUTING)
        return mixture.down(mixture.up(x, routes, up), routes, down, x)

    def cublas(x: Tensor, inner: Tensor, counts: list[int]) -> None:
        """The products alone, with each expert's rows known and in place."""
        for count, *pair in zip(
            counts, up.values.chunk(EXPERTS), down.values.chunk(EXPERTS), strict=True
        ):
            functional.linear(x[:count], pair[0])
            functional.linear(inner[:count], pair[1])

    router = linear.pack([random_weight(EXPERTS, HIDDEN)], FLOAT32)
    ups = ([random_weight(INNER, HIDDEN) for _ in range(2)] for _ in range(EXPERTS))
    up = mixture.pack([linear.pack(pair, GATED) for pair in ups], ROUTING)
    down = mixture.pack(
        [linear.pack([random_weight(HIDDEN, INNER)], FLOAT32) for _ in range(EXPERTS)], ROUTING
    )
    target = torch.empty_like(up.values)
    bandwidth = 2 * target.nbytes / microseconds([partial(target.copy_, up.values)])
    print(f"A Mixtral layer, router included. A copy moves {bandwidth / 1e6:.2f} TB/s.")
    print(f"{'tokens':>6}{'cuBLAS':>9}{'ours':>9}  active weights / time, of the copy's rate")
    for tokens in (1, 32, 256, 1024, 4096):
        x, inner = random(tokens, HIDDEN), random(tokens, INNER)
        counts = mixture.route(linear.multiply(x, router), ROUTING).experts.flatten()
        counts = counts.bincount(minlength=EXPERTS).tolist()
        active = np.count_nonzero(counts) * (up.values.nbytes + down.values.nbytes) / EXPERTS
        theirs = microseconds([partial(cublas, x, inner, counts)] * 4)
        time = microseconds([partial(ours, x)] * 4)
        print(f"{tokens:>6}{theirs:>9.0f}{time:>9.0f}  {active / time / bandwidth:.0%}")


def sampler(kernels: CudaKernels) -> None:
    settings = {
        "greedy": {},
        "random": {"temperature": 0.7},
        "top-p": {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1},
        "top-k, top-p": {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "repetition_penalty": 1.1},
    }
    print(
        f"The sampler; filtered rows also have a penalty\n{'rows':>6}"
        + "".join(f"{name:>14}" for name in settings)
    )
    for count in (1, 64, 256):
        logits = random(count, VOCABULARY).float()
        history = torch.randint(VOCABULARY, (count, 1025), dtype=torch.int32, device="cuda")
        times = []
        for fields in settings.values():
            rows = np.zeros(count, SAMPLING_ROW)
            plain = {"mask_row": -1, "top_p": 1, "repetition_penalty": 1, "position": 1024}
            for name, value in (plain | {"slot": range(count)} | fields).items():
                rows[name] = value
            call = partial(
                kernels.sampling.sample, logits, rows, np.zeros(0, LOGIT_BIAS), history, history
            )
            times.append(_queued_microseconds(call))
        print(f"{count:>6}" + "".join(f"{time:>14.0f}" for time in times))


def _queued_microseconds(call: Callable[[], object]) -> float:
    """For a call that no graph can hold: launch it behind other work, as a step does."""
    square, times = random(8192, 8192), []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        square @ square @ square
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return statistics.median(times)


def main() -> None:
    sections = {section.__name__: section for section in (matmul, attention, experts, sampler)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--no-tma", action="store_true", help="the path of GPUs before Hopper")
    arguments = parser.parse_args()
    kernels = CudaKernels(torch.device("cuda"), torch.bfloat16, tma=not arguments.no_tma)
    for name in arguments.only:
        sections[name](kernels)
        print(flush=True)


if __name__ == "__main__":
    main()
