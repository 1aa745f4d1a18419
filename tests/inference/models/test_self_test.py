"""The GPU's start-up self-test launches every binary that a loaded model's steps do."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks.adapters import write_random_adapter
from benchmarks.shapes import write_shape
from replique.inference.models.config import read_model_spec
from replique.inference.models.loading import load_decoder
from tests.support.decoding import Conversation, WithAdapter
from tests.support.models import MODELS
from tests.support.pooling import write_classifier, write_embedder
from tests.support.quantized import write_quantized_checkpoint
from tests.support.saved import QWEN3_5, QWEN3_5_EXPERTS, SIZES

pytest.importorskip("triton")

from tests.support.chips import skip_compiling, without_a_gpu

WRITERS = {
    **{name: model.write_tiny for name, model in MODELS.items()},
    "gemma-4-small-gptq": lambda folder: MODELS["gemma-4-small"].write_tiny(folder, int4=True),
    "gemma-4-experts-fp8": lambda folder: MODELS["gemma-4-experts"].write_tiny(folder, fp8=True),
    "qwen3.5-experts-fp8": lambda folder: write_shape(
        "qwen3.5-35b-a3b", folder, fp8=True, **SIZES | QWEN3_5 | QWEN3_5_EXPERTS
    ),
    "reordered-experts": lambda folder: write_quantized_checkpoint(
        folder, "mixtral", desc_act=True
    ),
    "classifier": write_classifier,
    "embedder": write_embedder,
}
WRITERS |= {f"{name}-lora": WRITERS[name] for name in ("gemma-4-small-gptq", "qwen3.5-experts-fp8")}


@pytest.mark.parametrize(
    ("capability", "ranks"),
    [(90, 1), *(pytest.param(*each, marks=pytest.mark.slow) for each in ((86, 1), (90, 2)))],
)
@pytest.mark.parametrize("name", WRITERS)
def test_a_step_launches_nothing_new(tmp_path, monkeypatch, name, capability, ranks):
    skip_compiling(monkeypatch)
    cache = MODELS[name].kv_cache_dtype if name in MODELS else "auto"
    spec = read_model_spec(WRITERS[name](tmp_path), kv_cache_dtype=cache)
    kernels = without_a_gpu(capability, spec.dtype)
    group = SimpleNamespace(rank=0, size=ranks, gather=lambda x: torch.cat([x] * ranks, 1))
    decoder = load_decoder(
        spec, tmp_path, kernels, group, max_model_len=512, dummy=True, progress=False
    )
    if name.endswith("-lora"):
        decoder = WithAdapter(decoder, write_random_adapter(tmp_path, spec, rank=8, seed=0))
    Conversation(decoder)  # The cache says which attention there is.
    kernels.compile(512)
    tested = set(kernels.gpu.launch.compiled)
    for count in (1, 2, 17, 33, 65, 129, 257, 512):
        for rows in (None, [count - 1]):
            conversation = Conversation(decoder)
            (conversation.hidden if spec.pooler else conversation.feed)([0] * count, rows)
    assert set(kernels.gpu.launch.compiled) - tested == set()
