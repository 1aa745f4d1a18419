"""Gated DeltaNet on every backend."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional

from replique.core.folding import CHUNK, MAX_UNFOLDED
from replique.kernels.layout import TokenLayout
from replique.kernels.recurrent import DeltaNetSpec, DeltaNetWeights, StateMemory
from tests.support.kernels import Inputs, assert_close, assert_same_bits

LENGTHS = (330, 37, 1)
SPECS = {
    "qwen3.5-heads": DeltaNetSpec(2, 4, 128, 128, 4, 1e-6),
    "three-values-a-key": DeltaNetSpec(2, 6, 32, 16, 3, 1e-6),
}


class Sequences:
    def __init__(self, kernels, spec):
        self.kernels, self.spec, inputs = kernels, spec, Inputs(kernels)
        heads, width = spec.value_heads, spec.channels + spec.value_heads * spec.value_dim
        # The offset makes keys alike, as real ones are.
        self.qkvz = [inputs.values(length, width) + inputs.values(width) for length in LENGTHS]
        self.gates = [inputs.values(length, 2 * heads, dtype=torch.float32) for length in LENGTHS]
        sizes = (spec.conv_width, spec.channels), (heads,), (spec.value_dim,)
        convolution, dt_bias, self.gains = (
            inputs.values(*size, dtype=torch.float32) for size in sizes
        )
        a_log = torch.linspace(-7, 1, heads, device=kernels.device)  # From slow decay to quick.
        self.weights = DeltaNetWeights(convolution / 2, a_log, dt_bias)

    def run(self, steps, seed=0, junk=None):
        """Each sequence's outputs. A step has (slot, folded, start, end, fold_to) for some.

        Rows that a later step computes again are rejected drafts, and hold `junk` if it is given.
        """
        kernels, spec, count = self.kernels, self.spec, self.spec.key_heads + 1
        blocks = kernels.allocate(len(LENGTHS) * count * 2 * kernels.recurrent.unit_bytes(spec))
        blocks = blocks.fill_(255).view(len(LENGTHS) * count, -1)  # NaN in every dtype.
        table = Inputs(kernels, seed).permutation(len(blocks)).view(len(LENGTHS), -1)
        cache = kernels.recurrent.attach(spec, StateMemory(blocks, table, 1, 2))
        outputs = {}
        for index, spans in enumerate(steps):
            later = [span for step in steps[index + 1 :] for span in step]
            redone = {(slot, at) for slot, _, start, end, _ in later for at in range(start, end)}
            outputs |= self._step(cache, spans, () if junk is None else redone, junk)
        return [
            torch.stack([outputs[slot, position] for position in range(length)])
            for slot, length in enumerate(LENGTHS)
        ]

    def _step(self, cache, spans, wrong, junk):
        records, chunks, places = [], [], []
        for span in sorted(spans, key=lambda span: span[3] - span[2] > CHUNK):
            slot, _, start, end, _ = span
            records.append((len(places), *span))
            if end - start > CHUNK:
                chunks.append((len(places), end - start, slot, start))
            places += [(slot, position) for position in range(start, end)]
        qkvz, gates = (
            torch.stack([each[slot][at] for slot, at in places]) for each in (self.qkvz, self.gates)
        )
        if rows := [row for row, place in enumerate(places) if place in wrong]:
            qkvz[rows], gates[rows] = junk, junk
        indices, records = (
            torch.tensor(each, dtype=torch.int32, device=qkvz.device) for each in (places, records)
        )
        singles, chunks = chunks[0][0] if chunks else len(places), np.int32(chunks).reshape(-1, 4)
        layout = TokenLayout(*indices.T.contiguous(), None, singles, chunks, records)
        recurrent = self.kernels.recurrent
        qkv, z = (each.contiguous() for each in qkvz.tensor_split([self.spec.channels], 1))
        heads = recurrent.delta_rule(qkv, gates, self.weights, cache, recurrent.plan(layout))
        result = recurrent.gated_norm(heads, z, self.gains, self.spec)
        return dict(zip(places, result, strict=True))

    def exact(self, slot):
        """The recurrence, token by token, in float64."""
        spec, keys = self.spec, self.spec.key_heads * self.spec.key_dim
        convolution, a_log, dt_bias, gains = (
            each.double().cpu() for each in (*self.weights, self.gains)
        )
        x, z = self.qkvz[slot].double().cpu().tensor_split([spec.channels], 1)
        b, a = self.gates[slot].double().cpu().chunk(2, 1)
        windows = functional.pad(x, (0, 0, spec.conv_width - 1, 0)).unfold(0, spec.conv_width, 1)
        q, k, v = functional.silu((windows * convolution.T).sum(2)).tensor_split(
            [keys, 2 * keys], 1
        )
        q, k = (
            each.unflatten(1, (-1, spec.key_dim)).repeat_interleave(spec.group, 1)
            for each in (q, k)
        )
        q, k = (each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt() for each in (q, k))
        v, z = (each.unflatten(1, (-1, spec.value_dim)) for each in (v, z))
        decays = (-a_log.exp() * functional.softplus(a + dt_bias)).exp()
        state, outputs = v.new_zeros(spec.value_heads, spec.value_dim, spec.key_dim), []
        for at in range(len(x)):
            state = state * decays[at, :, None, None]
            delta = (v[at] - (state * k[at, :, None]).sum(2)) * b[at, :, None].sigmoid()
            state = state + delta[..., None] * k[at, :, None]
            outputs.append((state * q[at, :, None]).sum(2) / spec.key_dim**0.5)
        normed = functional.rms_norm(torch.stack(outputs), [spec.value_dim], gains, spec.epsilon)
        return (normed * functional.silu(z)).flatten(1)


def whole():
    return [[(slot, 0, 0, length, 0) for slot, length in enumerate(LENGTHS)]]


def random_steps(seed):
    """Pieces of any size, whose last tokens may be taken back, as may folds be put off."""
    rng, done, folded, steps = random.Random(seed), [0] * len(LENGTHS), [0] * len(LENGTHS), []
    while done != list(LENGTHS):
        steps.append([])
        for slot in (slot for slot, length in enumerate(LENGTHS) if done[slot] < length):
            start = done[slot]
            final = min(start + rng.choice([1, 1, 1, 2, 5, 16, 37]), LENGTHS[slot])
            end = min(final + rng.choice([0, 0, 3, 8, 40]), LENGTHS[slot])
            fold_to = max(folded[slot], (final - rng.randrange(2)) // CHUNK * CHUNK)
            steps[-1].append((slot, folded[slot], start, end, fold_to))
            folded[slot], done[slot] = fold_to, min(rng.randint(final, end), fold_to + MAX_UNFOLDED)
    return steps


@pytest.fixture(params=SPECS)
def sequences(request, kernels):
    return Sequences(kernels, SPECS[request.param])


def test_delta_net_agrees_with_float64(sequences):
    for slot, result in enumerate(sequences.run(whole())):
        assert_close(result, sequences.exact(slot))


def test_bits_do_not_follow_pieces_folds_rejected_drafts_or_blocks(sequences):
    expected = torch.cat(sequences.run(whole()))
    for seed, junk in enumerate([1.5, torch.nan, -torch.inf], start=1):
        assert_same_bits(torch.cat(sequences.run(random_steps(seed), seed, junk)), expected)


def test_head_bits_do_not_follow_the_ranks_share(kernels):
    """A rank of a wide group holds the last value head, and a copy of its key head."""
    full = Sequences(kernels, SPECS["qwen3.5-heads"])
    part = Sequences(kernels, DeltaNetSpec(1, 1, 128, 128, 4, 1e-6))

    def heads(values, *numbers):
        return values.unflatten(1, (-1, 128))[:, list(numbers)].flatten(1)

    part.qkvz = [heads(each, 1, 3, 7, 11) for each in full.qkvz]
    part.gates = [each[:, [3, 7]] for each in full.gates]
    convolution, a_log, dt_bias = full.weights
    part.weights = DeltaNetWeights(heads(convolution, 1, 3, 7), a_log[3:], dt_bias[3:])
    part.gains = full.gains
    assert_same_bits(torch.cat(part.run(random_steps(4))), heads(torch.cat(full.run(whole())), 3))
