"""How layers with unlike windows and heads divide one pool."""

from itertools import combinations

import pytest
import torch

from replique.inference.execution.cache import BlockLayout, Cache
from replique.kernels.attention import AttentionShape, AttentionSpec
from replique.kernels.recurrent import DeltaNetSpec
from tests.support.decoding import make_kernels


def layers(count, kv_heads, head_dim, window=0):
    return [AttentionSpec(AttentionShape(kv_heads, kv_heads, head_dim), 1.0, window), None] * count


SHAPES = {
    "llama-3.1-8b": (layers(32, 8, 128), 1),
    "mistral-7b": (layers(32, 8, 128, 4096), 1),
    "qwen2-with-windows": (layers(21, 4, 128) + layers(7, 4, 128, 4096), 4),
    "gpt-oss-120b": (layers(18, 8, 64, 128) + layers(18, 8, 64), 2),
    "gemma-3-4b": (layers(29, 4, 256, 1024) + layers(5, 4, 256), 7),
    "gemma-3-27b": (layers(52, 16, 128, 1024) + layers(10, 16, 128), 13),
    "gemma-4-e2b": (layers(12, 1, 256, 512) + layers(3, 1, 512), 3),
    "gemma-4-31b": (layers(50, 16, 256, 1024) + layers(10, 4, 512), 11),
}


@pytest.fixture(scope="module")
def kernels():
    return make_kernels("cpu", torch.bfloat16)


@pytest.mark.parametrize("name", SHAPES)
def test_published_shapes_fill_their_blocks_with_few_page_tables(kernels, name):
    specs, tables = SHAPES[name]
    layout = BlockLayout.of(specs, kernels)
    needed = 1024 * sum(2 * spec.values_per_token for spec in specs if spec)
    assert 15 / 16 <= needed / (layout.blocks_for(1024) * layout.block_bytes) <= 1
    assert layout.tables == tables


@pytest.mark.parametrize("global_heads", [(2, 32), (1, 32), (3, 48)])
def test_pages_overlap_only_within_one_block_of_different_tables(kernels, global_heads):
    layout = BlockLayout.of(layers(5, 2, 32, 24) + layers(2, *global_heads), kernels)
    cache = Cache(layout, 3, kernels, torch.zeros(1, layout.tables, dtype=torch.int32))
    pages = [
        (block, layer.table.data_ptr(), layer.pages.keys[block].data_ptr(), layer.pages.keys[block])
        for layer in filter(None, cache.layers)
        for block in range(3)
    ]
    for first, second in combinations(sorted(pages, key=lambda page: page[2]), 2):
        if second[2] < first[2] + 2 * first[3].nbytes:
            assert first[0] == second[0] and first[1] != second[1]


def test_a_model_without_attention_has_a_cache(kernels):
    layout = BlockLayout.of([DeltaNetSpec(2, 4, 32, 32, 4, 1e-6), None], kernels)
    blocks = layout.blocks_to_run(64)
    cache = Cache(layout, blocks, kernels, torch.zeros(1, blocks, dtype=torch.int32))
    assert cache.layers[0].memory.table.shape == (1, layout.state_blocks)
