"""Rotary, the paged cache and attention on every backend."""

import random

import pytest
import torch

from replique.kernels.attention import AttentionShape, AttentionSpec
from tests.support.kernels import (
    Inputs,
    assert_close,
    assert_same_bits,
    gains,
    kv_cache,
    token_layout,
)

LENGTHS = (1100, 70, 1)  # The first is long enough for a backend to cut into segments.
CASES = {
    "grouped": (AttentionShape(6, 2, 64), 0, False),
    "windowed-with-norms": (AttentionShape(2, 2, 32), 37, True),
    "one-kv-head-odd-size": (AttentionShape(5, 1, 80), 600, False),
    "gated-wide-partly-rotated": (AttentionShape(2, 1, 256), 0, True, 192),
    "sinks": (AttentionShape(6, 2, 64), 600, False, 0, "sinks"),
    "widest-with-value-norm": (AttentionShape(2, 1, 512), 0, True, 0, "value_norm"),
    "fp8": (AttentionShape(8, 2, 128), 0, False, 0, "fp8"),
    "fp8-odd-size-windowed": (AttentionShape(5, 1, 80), 600, False, 0, "fp8"),
    "fp8-gated-wide": (AttentionShape(2, 1, 256), 0, False, 192, "fp8"),
}
FP8_SCALES = (0.011, 0.003)  # The second clamps a third of the values.
ONLY_IN_BFLOAT16 = ("sinks", "widest-with-value-norm", "fp8-odd-size-windowed", "fp8-gated-wide")


def through_fp8(values, scale):
    """What an FP8 cache gives back, by torch's own rounding."""
    scale = torch.tensor(scale, device=values.device)
    codes = (values.float() / scale).nan_to_num(0).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes.double() * scale.double()


class Sequences:
    def __init__(self, kernels, shape, window, has_norms, unrotated=0, flag=None):
        """With `unrotated`, it is Qwen3.5's kind: gated, and with zero-centred norms."""
        self.flags = {flag: True} if flag else {}
        self.kernels, self.shape, self.window = kernels, shape, window
        inputs, size = Inputs(kernels), shape.head_dim
        self.gated, self.unrotated = unrotated > 0, unrotated
        heads = (1 + self.gated) * shape.query_heads + 2 * shape.kv_heads
        self.qkv = [inputs.values(length, heads, size) for length in LENGTHS]
        angles = inputs.values(max(LENGTHS), (size - unrotated) // 2, scale=2, dtype=torch.float64)
        self.rotary = torch.cat([angles.cos(), angles.sin()], dim=1).float()
        if flag == "fp8":  # Quarter turns are exact, so the reference rounds the same keys.
            quarters = angles.round() * torch.pi / 2
            self.rotary = torch.cat([quarters.cos(), quarters.sin()], dim=1).round().float()
        self.norms = (
            [gains(kernels, inputs.values(size), 1e-6, self.gated) for _ in "qk"]
            if has_norms
            else None
        )
        self.scale, self.sinks = size**-0.5, None
        if flag == "sinks":  # From one that takes all of the weight to one that takes none.
            sinks = torch.tensor([200.0, 7, 3, 0, -2, -200], device=kernels.device)
            self.sinks = sinks[: shape.query_heads].clone()
        self.pages_each = -(-max(LENGTHS) // kernels.attention.page_size)

    def run(self, steps, seed=0, stale=None):
        """Each sequence's outputs, from steps of (singles, chunks) on a fresh, shuffled cache."""
        pages = len(LENGTHS) * self.pages_each
        norm = self.norms and self.norms[0].spec
        spec = AttentionSpec(
            self.shape, self.scale, self.window, norm, self.unrotated, self.gated, **self.flags
        )
        cache = kv_cache(self.kernels, spec, pages, FP8_SCALES)
        table = Inputs(self.kernels, seed).permutation(pages).view(len(LENGTHS), -1)
        if stale is not None:
            junk = [torch.full_like(self.qkv[0], stale)] * len(LENGTHS)
            chunks = [(slot, 0, max(LENGTHS)) for slot in range(len(LENGTHS))]
            self._step(junk, cache, token_layout(table, (), chunks))
        outputs = {}
        for singles, chunks in steps:
            outputs |= self._step(self.qkv, cache, token_layout(table, singles, chunks))
        return [
            torch.stack([outputs[slot, position] for position in range(length)])
            for slot, length in enumerate(LENGTHS)
        ]

    def _step(self, qkv, cache, layout):
        attention = self.kernels.attention
        places = list(zip(layout.slots.tolist(), layout.positions.tolist(), strict=True))
        rows = torch.stack([qkv[slot][position] for slot, position in places]).flatten(1)
        plan = attention.plan(layout, cache.spec)
        queries = attention.rotate_and_store(rows, self.rotary, cache, plan, self.norms)
        result = attention.attend(queries, cache, plan, self.sinks)
        if self.gated:
            result = attention.gate(result, rows, cache.spec)
        return dict(zip(places, result, strict=True))

    def exact(self, slot):
        shape, length = self.shape, LENGTHS[slot]
        counts = [(1 + self.gated) * shape.query_heads, shape.kv_heads, shape.kv_heads]
        *turned, values = self.qkv[slot].double().split(counts, dim=1)
        gates = turned[0][:, 1::2].sigmoid() if self.gated else 1
        turned[0] = turned[0][:, :: 1 + self.gated]
        cosine, sine = self.rotary[:length, None].double().chunk(2, dim=2)
        for number, heads in enumerate(turned):
            if self.norms:
                weight = self.norms[number].values.double() + self.gated
                heads = torch.nn.functional.rms_norm(heads, [shape.head_dim], weight, 1e-6)
            low, high, rest = heads.split([cosine.shape[2]] * 2 + [self.unrotated], dim=2)
            turned[number] = torch.cat(
                [low * cosine - high * sine, high * cosine + low * sine, rest], 2
            )
        if "value_norm" in self.flags:
            values = torch.nn.functional.rms_norm(values, [shape.head_dim], None, 1e-6)
        if "fp8" in self.flags:
            turned[1], values = map(through_fp8, (turned[1], values), FP8_SCALES)
        positions = torch.arange(length, device=values.device)
        distance = positions[:, None] - positions
        queries, keys, values = (
            heads.transpose(0, 1).repeat_interleave(shape.query_heads // heads.shape[1], 0)
            for heads in (*turned, values)
        )
        scores = (queries @ keys.mT * self.scale).masked_fill(
            (distance < 0) | (distance >= (self.window or length)), -torch.inf
        )
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks[:, None, None].expand(-1, length, 1)], 2)
        result = scores.softmax(2)[..., :length] @ values
        return (result.transpose(0, 1) * gates).flatten(1)


WHOLE = [((), [(slot, 0, length) for slot, length in enumerate(LENGTHS)])]


def random_steps(seed):
    """Chunks of any size, beside single rows of which several may share a sequence."""
    generator, done, steps = random.Random(seed), [0] * len(LENGTHS), []
    while done != list(LENGTHS):
        singles, chunks = [], []
        for slot in generator.sample(range(len(LENGTHS)), len(LENGTHS)):
            start, count = done[slot], generator.choice([1, 1, 2, 5, 16, 33, 150])
            done[slot] = min(start + count, LENGTHS[slot])
            if generator.random() < 0.5:
                singles += [(slot, position) for position in range(start, done[slot])]
            elif done[slot] > start:
                chunks.append((slot, start, done[slot]))
        steps.append((singles, chunks))
    return steps


@pytest.fixture(params=CASES)
def sequences(request, kernels):
    if request.param in ONLY_IN_BFLOAT16 and kernels.dtype != torch.bfloat16:
        pytest.skip("the families' own tests cover the other dtypes")
    return Sequences(kernels, *CASES[request.param])


def test_attention_agrees_with_float64(sequences):
    for slot, result in enumerate(sequences.run(WHOLE)):
        assert_close(result, sequences.exact(slot))


def test_bits_do_not_follow_chunks_neighbours_or_pages(sequences):
    expected = torch.cat(sequences.run(WHOLE))
    singles = [(slot, place) for slot, length in enumerate(LENGTHS) for place in range(length)]
    for seed, steps in enumerate([[(singles, ())], random_steps(1), random_steps(2)], start=1):
        assert_same_bits(torch.cat(sequences.run(steps, seed)), expected)


def test_what_an_earlier_request_left_in_a_page_is_not_seen(sequences):
    stale = sequences.run(random_steps(3), stale=torch.nan)
    assert_same_bits(torch.cat(stale), torch.cat(sequences.run(WHOLE)))


def test_a_page_that_has_left_the_window_is_never_loaded(kernels):
    """Its block may now hold anything, so even a weight of zero would not do."""
    sequences, size = Sequences(kernels, *CASES["windowed-with-norms"]), kernels.attention.page_size
    spec = AttentionSpec(
        sequences.shape, sequences.scale, sequences.window, sequences.norms[0].spec
    )
    page_bytes = size * spec.values_per_token * kernels.dtype.itemsize
    pages = kernels.allocate(8 * page_bytes).view(8, -1)
    cache, table = kernels.attention.attach(spec, pages), Inputs(kernels).permutation(8)[None]
    first = 3 * size + spec.window - 1  # The first position that sees nothing of three pages.
    end = first + 20
    expected = sequences._step(sequences.qkv, cache, token_layout(table, (), [(0, 0, end)]))
    pages[table[0, :3]] = 255  # NaN in every dtype.
    for layout in (token_layout(table, [(0, first)]), token_layout(table, (), [(0, first, end)])):
        for place, result in sequences._step(sequences.qkv, cache, layout).items():
            assert_same_bits(result, expected[place])


def test_head_bits_do_not_follow_the_ranks_share(kernels):
    whole = Sequences(kernels, *CASES["grouped"])
    # A rank of a wide group holds one query head, and a copy of the second KV head.
    part = Sequences(kernels, AttentionShape(1, 1, 64), 0, False)
    part.qkv, part.rotary = [heads[:, [4, 7, 9]] for heads in whole.qkv], whole.rotary
    expected = torch.cat(whole.run(WHOLE))[:, 4 * 64 : 5 * 64]
    assert_same_bits(torch.cat(part.run(random_steps(4))), expected)


def test_queries_alone_get_the_bits_of_those_beside_their_keys(kernels):
    sequences, attention = Sequences(kernels, *CASES["windowed-with-norms"]), kernels.attention
    shape, norms, qkv = sequences.shape, sequences.norms, sequences.qkv[1]
    spec = AttentionSpec(shape, 0.2, 37, norms[0].spec, shared=True)
    cache, table = kv_cache(kernels, spec, 5), Inputs(kernels).permutation(5)[None]
    plan = attention.plan(token_layout(table, (), [(0, 0, len(qkv))]), cache.spec)
    whole = attention.rotate_and_store(qkv.flatten(1).clone(), sequences.rotary, cache, plan, norms)
    expected, rows = attention.attend(whole, cache, plan), [69, 3]
    plan = attention.plan(token_layout(table, [(0, row) for row in rows]), cache.spec)
    queries = qkv[rows, : shape.query_heads].flatten(1).clone()
    queries = attention.rotate(queries, sequences.rotary, cache, plan, norms[0])
    assert_same_bits(attention.attend(queries, cache, plan), expected[rows])


def test_pairs_that_never_turn_need_no_angles(kernels):
    inputs, shape, results = Inputs(kernels), AttentionShape(2, 1, 80), []
    qkv, angles = inputs.values(9, 4 * 80), inputs.values(9, 40, dtype=torch.float32)
    angles[:, 18:] = 0
    layout = token_layout(inputs.permutation(1)[None], (), [(0, 0, 9)])
    for turning in (40, 18):
        spec = AttentionSpec(shape, 0.2, still_pairs=40 - turning)
        rotary = torch.cat([angles.cos()[:, :turning], angles.sin()[:, :turning]], 1)
        cache, plan = kv_cache(kernels, spec, 1), kernels.attention.plan(layout, spec)
        queries = kernels.attention.rotate_and_store(qkv.clone(), rotary, cache, plan)
        results.append(kernels.attention.attend(queries, cache, plan))
    assert_same_bits(*results)


def values_read_back(kernels, values, cache):
    """Each row of `values` as a sequence of one token, whose attention is its value."""
    attention, spec, rows = kernels.attention, cache.spec, len(values)
    table = Inputs(kernels).permutation(rows)[:, None]
    plan = attention.plan(token_layout(table, [(slot, 0) for slot in range(rows)]), spec)
    qkv = torch.cat([torch.zeros_like(values)] * 2 + [values], 1)
    rotary = torch.ones(1, spec.rotary_dim, device=kernels.device)
    return attention.attend(attention.rotate_and_store(qkv, rotary, cache, plan), cache, plan)


def test_an_fp8_cache_rounds_to_nearest_even_and_saturates(kernels):
    """Every bfloat16 there is, with infinities and NaNs, under scales that change in place."""
    patterns = torch.arange(-(2**15), 2**15, device=kernels.device).short().view(torch.bfloat16)
    values = patterns.to(kernels.dtype).view(-1, 256)
    scales = torch.ones(2, device=kernels.device)
    spec = AttentionSpec(AttentionShape(2, 2, 128), 1.0, fp8=True)
    cache = kv_cache(kernels, spec, len(values), scales)
    for scale in (1.0, 2.0**-3, 32.0):
        scales[1] = scale
        expected = through_fp8(values, scale).to(kernels.dtype)
        assert len(expected.unique()) == 253
        assert values_read_back(kernels, values, cache).equal(expected)
    scales[1] = 0.37
    assert_close(values_read_back(kernels, values, cache), through_fp8(values, 0.37))
