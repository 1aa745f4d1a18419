"""Times one Gated DeltaNet layer of Qwen3.5-9B beside flash-linear-attention, in microseconds.

python benchmarks/delta_net.py

Both run the convolution, the norms of queries and keys, the delta rule and the gated norm.
flash-linear-attention (`pip install fla-core`) uses its chunked scan for prefill and its recurrence
for decode. Our sequences are at different places in their chunks, and the time is the mean of 16
steps, so it includes the folds.
"""

import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from benchmarks.kernels import microseconds, random
from replique.core.folding import CHUNK
from replique.kernels.cuda.backend import CudaKernels
from replique.kernels.layout import TokenLayout
from replique.kernels.recurrent import (
    DeltaNetSpec,
    DeltaNetWeights,
    RecurrentPlan,
    StateCache,
    StateMemory,
)

SPEC = DeltaNetSpec(16, 32, key_dim=128, value_dim=128, conv_width=4, epsilon=1e-6)
CASES = [(1, 8192), (8, 1024), (1, 1), (32, 1), (256, 1)]
"""Sequences, and the new tokens of each."""
COPIES = 4
"""Of the states, to defeat the L2 cache."""


def random_weights() -> DeltaNetWeights:
    heads = (SPEC.value_heads,)
    sizes = (SPEC.conv_width, SPEC.channels), heads, heads
    return DeltaNetWeights(*(random(*size).float() for size in sizes))


def step_layout(starts: list[int], tokens: int) -> TokenLayout:
    spans = [
        (slot * tokens, slot, at // CHUNK * CHUNK, at, at + tokens, (at + tokens) // CHUNK * CHUNK)
        for slot, at in enumerate(starts)
    ]
    chunks = [(slot * tokens, tokens, slot, at) for slot, at in enumerate(starts) if tokens > 1]
    indices = partial(torch.tensor, dtype=torch.int32, device="cuda")
    slots = indices(range(len(starts)))
    return TokenLayout(
        slots=slots.repeat_interleave(tokens),
        positions=indices([at + offset for at in starts for offset in range(tokens)]),
        page_table=slots[:, None],
        single_rows=len(starts) - len(chunks),
        chunks=np.array(chunks, np.int32).reshape(-1, 4),
        spans=indices(spans),
    )


def ours(kernels: CudaKernels, sequences: int, tokens: int) -> float:
    recurrent, weights, rows = kernels.recurrent, random_weights(), sequences * tokens
    qkv, z = random(rows, SPEC.channels), random(rows, SPEC.value_heads * SPEC.value_dim)
    gates, gains = random(rows, 2 * SPEC.value_heads).float(), random(SPEC.value_dim).float()
    table = torch.arange(sequences, dtype=torch.int32, device="cuda")[:, None]
    size = sequences * SPEC.key_heads * recurrent.unit_bytes(SPEC)
    pools = [kernels.allocate(size).view(sequences, -1) for _ in range(COPIES)]
    caches = [recurrent.attach(SPEC, StateMemory(pool, table, 0, SPEC.key_heads)) for pool in pools]

    def layer(cache: StateCache, plan: RecurrentPlan) -> Tensor:
        heads = recurrent.delta_rule(qkv, gates, weights, cache, plan)
        return recurrent.gated_norm(heads, z, gains, SPEC)

    def step(start: int) -> float:
        starts = [start and start + slot for slot in range(sequences)]
        plan = recurrent.plan(step_layout(starts, tokens))
        return microseconds([partial(layer, cache, plan) for cache in caches])

    return step(0) if tokens > 1 else statistics.mean(map(step, range(CHUNK, 2 * CHUNK)))


def fla(sequences: int, tokens: int) -> tuple[float, float]:
    """The whole layer, and its delta rule alone."""
    from fla.modules.causal_conv1d import causal_conv1d, causal_conv1d_update
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    weights, heads = random_weights(), (sequences, tokens, SPEC.value_heads)
    taps, x = weights.convolution.T.contiguous(), random(sequences, tokens, SPEC.channels)
    # Its caller would have to split these from the convolution's result, which is not timed.
    q, k = (random(sequences, tokens, SPEC.key_heads, SPEC.key_dim) for _ in range(2))
    v, z = (random(*heads, SPEC.value_dim) for _ in range(2))
    g, beta = -random(*heads).float().abs(), random(*heads).sigmoid()
    inputs, gains = random(sequences, SPEC.channels, SPEC.conv_width), random(SPEC.value_dim)
    scan = chunk_gated_delta_rule if tokens > 1 else fused_recurrent_gated_delta_rule

    def rule(state: Tensor) -> Tensor:
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return scan(q, k, v, g=g, beta=beta, initial_state=state, **options)[0]

    def layer(state: Tensor) -> Tensor:
        if tokens > 1:
            causal_conv1d(x, taps, activation="silu")
        else:
            causal_conv1d_update(x, inputs, weight=taps, activation="silu")
        return rms_norm_gated(rule(state), z, gains, None)

    def time(call: Callable[[Tensor], Tensor]) -> float:
        return microseconds([partial(call, state) for state in states])

    size = (sequences, SPEC.value_heads, SPEC.key_dim, SPEC.value_dim)
    states = [random(*size).float() for _ in range(COPIES)]
    return time(layer), time(rule)


def main() -> None:
    kernels = CudaKernels(torch.device("cuda"), torch.bfloat16)
    print(f"{'sequences x tokens':<20}{'ours':>9}{'fla':>9}{'its rule alone':>16}")
    for sequences, tokens in CASES:
        time, (layer, rule) = ours(kernels, sequences, tokens), fla(sequences, tokens)
        print(f"{f'{sequences} x {tokens}':<20}{time:>9.1f}{layer:>9.1f}{rule:>16.1f}", flush=True)


if __name__ == "__main__":
    main()
