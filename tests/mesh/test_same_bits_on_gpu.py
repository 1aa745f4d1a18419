"""The drift and load failures at Llama-3.1-8B's shape, through the whole mesh on a GPU."""

import pytest

from benchmarks.shapes import write_shape
from tests.support import experiments, gpu
from tests.support.mesh import serve


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "copies"), [(96, 16), pytest.param(1024, 100, marks=pytest.mark.slow)]
)
def test_replies_do_not_follow_the_load(tmp_path, tiny_model, tokens, copies):
    folder = write_shape("llama-3.1-8b", tmp_path, tokenizer=tiny_model)
    sizes = ("--max-model-len", 2048, "--kv-cache-tokens", 16384, "--max-num-seqs", 16)
    with serve(folder, "--load-format", "dummy", *sizes, *gpu.flags()) as mesh:
        replies = experiments.distinct_replies_to_one_chat(mesh.url, tokens, copies, rounds=1)
        assert len(replies) == 1
        for options in (experiments.PENALISED, experiments.SAMPLED):
            changed = experiments.prompts_changed_by_load(mesh.url, tokens, options, 3, copies=3)
            assert changed == set()
