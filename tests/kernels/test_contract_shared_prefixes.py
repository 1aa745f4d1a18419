"""Attention for sequences that hold the same pages, on every backend."""

import random

import pytest
import torch

from replique.kernels.attention import AttentionShape, AttentionSpec
from tests.support.kernels import Inputs, assert_same_bits, kv_cache, token_layout

# For each sequence: its parent, the tokens that it takes from it, and its length.
TREE = [
    (None, 0, 1500),
    *((0, 1024, 1030 + 9 * each) for each in range(20)),  # More than a tile of them.
    *((0, 1408, 1409 + 70 * each) for each in range(3)),  # Nested, and ending inside a segment.
    (23, 1536, 1700),  # Nested again.
    (0, 256, 300),
    (0, 256, 1400),  # Too little of it is shared to pay.
    (0, 128, 400),  # Less than a segment.
    (None, 0, 600),
    (28, 512, 513),
]


class Family:
    """The tree's sequences in a cache, and what prefill gave for their last tokens."""

    def __init__(self, kernels, spec, tree):
        self.attention, inputs = kernels.attention, Inputs(kernels)
        size, longest = kernels.attention.page_size, max(length for *_, length in tree)
        columns = -(-longest // size)
        self.table = inputs.permutation(len(tree) * columns).view(len(tree), -1)
        for slot, (parent, shared, _) in enumerate(tree):
            self.table[slot, : shared // size] = self.table[parent or 0, : shared // size]
        self.cache = kv_cache(kernels, spec, self.table.numel())
        chunks = [(slot, shared, length) for slot, (_, shared, length) in enumerate(tree)]
        layout = token_layout(self.table, (), chunks)
        places = zip(layout.slots.tolist(), layout.positions.tolist(), strict=True)
        self.rows = {place: row for row, place in enumerate(places)}
        self.qkv = inputs.values(len(self.rows), spec.qkv_width)
        self.rotary = inputs.values(longest, spec.rotary_dim, scale=0.7, dtype=torch.float32)
        self.prefilled = self._attend(self.qkv.clone(), layout)

    def decode(self, places):
        """What these (slot, position) give as single rows, and what they gave in prefill."""
        rows = [self.rows[place] for place in places]
        return self._attend(self.qkv[rows], token_layout(self.table, places)), self.prefilled[rows]

    def _attend(self, qkv, layout):
        plan = self.attention.plan(layout, self.cache.spec)
        queries = self.attention.rotate_and_store(qkv, self.rotary, self.cache, plan)
        return self.attention.attend(queries, self.cache, plan)


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        (AttentionShape(8, 2, 32), 0),
        (AttentionShape(3, 1, 64), 700),
        pytest.param(AttentionShape(7, 1, 128), 0, marks=pytest.mark.slow),
        pytest.param(AttentionShape(4, 1, 256), 0, marks=pytest.mark.slow),
    ],
)
def test_bits_do_not_follow_who_shares_a_prefix(fp32_kernels, shape, window):
    family = Family(fp32_kernels, AttentionSpec(shape, shape.head_dim**-0.5, window), TREE)
    generator = random.Random(0)
    for members in (len(TREE), 25, 12, 5, 2, 1):
        places = []
        for slot in generator.sample(range(len(TREE)), members):
            _, shared, length = TREE[slot]
            drafts = generator.choice([0, 0, 4])
            places += [(slot, each) for each in range(max(shared, length - 1 - drafts), length)]
        assert_same_bits(*family.decode(places))
