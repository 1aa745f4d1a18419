import pytest

from benchmarks.shapes import write_shape
from replique.inference.execution.memory import GIB, gpu_step_tokens
from replique.inference.models.config import read_model_spec


@pytest.mark.parametrize(
    ("shape", "allowed_gib", "tokens"),
    [
        ("llama-3.1-8b", 70, 8448),
        ("llama-3.1-8b", 20, 2048),
        ("qwen3-30b-a3b", 70, 16896),
        ("mixtral-8x7b", 125, 8448),
        ("gpt-oss-120b", 70, 8448),
        ("gpt-oss-120b", 125, 16896),
    ],
)
def test_a_step_doubles_for_many_experts_if_there_is_room(tmp_path, shape, allowed_gib, tokens):
    model = read_model_spec(write_shape(shape, tmp_path))
    assert gpu_step_tokens(model, 132, allowed_gib * GIB, model.weight_bytes(1)) == tokens
