"""A step's default budget, on a GPU that is described and not present."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks.shapes import write_shape
from replique.inference.config import WorkerConfig
from replique.inference.execution.cache import BlockLayout
from replique.inference.execution.memory import GIB, MemoryBudget
from replique.inference.models.config import read_model_spec

pytest.importorskip("triton")

from tests.support.chips import without_a_gpu


@pytest.fixture
def step_tokens(tmp_path, monkeypatch):
    def choose(shape, gib, context=32768, **settings):
        model = read_model_spec(write_shape(shape, tmp_path))
        layout = BlockLayout.of(model.cache_specs(1), without_a_gpu(90))
        config = WorkerConfig(str(tmp_path), load_format="dummy", **settings)
        chip = SimpleNamespace(multi_processor_count=132)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: chip)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (gib * GIB, gib * GIB))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
        memory = MemoryBudget(config, model, tmp_path, torch.device("cuda"))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: model.weight_bytes(1))
        memory.lengthen_step(layout, context)
        assert memory.cache_blocks(layout, context) >= layout.blocks_to_run(context)
        return memory.step_tokens

    return choose


@pytest.mark.parametrize(
    ("shape", "gib", "tokens"),
    [
        ("llama-3.1-8b", 79, 8448),
        ("llama-3.1-8b", 24, 2048),
        ("qwen3-30b-a3b", 79, 16896),
        ("mixtral-8x7b", 139, 8448),
        ("gpt-oss-120b", 79, 8448),
        ("gpt-oss-120b", 139, 16896),
    ],
)
def test_a_step_doubles_for_many_experts_if_there_is_room(step_tokens, shape, gib, tokens):
    assert step_tokens(shape, gib) == tokens


@pytest.mark.parametrize(
    "asked", [{"context": 120_000}, {"kv_cache_tokens": 120_000}, {"max_num_batched_tokens": 8448}]
)
def test_a_longer_step_gives_way_to_what_was_asked_for(step_tokens, asked):
    assert step_tokens("qwen3-30b-a3b", 79, **asked) == 8448
