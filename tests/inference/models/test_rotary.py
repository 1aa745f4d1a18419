import hashlib

import numpy as np
import pytest
import torch

from benchmarks.shapes import write_shape
from replique.inference.models.config import read_model_spec

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.fixture
def rotary(tmp_path):
    return read_model_spec(write_shape("llama-3.1-8b", tmp_path)).layers[0].rotary


@pytest.mark.parametrize(
    "scaling",
    [
        {},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_scaling": YARN},
        {"rope_scaling": {**YARN, "beta_fast": 16.0, "beta_slow": 2.0, "truncate": False}},
        {"rope_scaling": {**YARN, "mscale": 0.7, "mscale_all_dim": 1.0}},
        {"rope_scaling": {**YARN, "attention_factor": 1.5}},
    ],
)
def test_frequencies_are_those_of_transformers(tmp_path, scaling):
    from transformers import AutoConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    folder = write_shape("llama-3.1-8b", tmp_path, **scaling)
    ours = read_model_spec(folder).layers[0].rotary
    theirs = LlamaRotaryEmbedding(AutoConfig.from_pretrained(folder))
    torch.testing.assert_close(torch.tensor(ours.frequencies), theirs.inv_freq, rtol=2e-6, atol=0)
    assert ours.amplitude == pytest.approx(theirs.attention_scaling)


def test_far_positions_are_right_to_fp32s_last_bit(rotary):
    positions = np.array([0, 1, 77, 65535, 65536, 131071])
    angles = np.outer(positions, rotary.frequencies)
    expected = np.hstack([np.cos(angles), np.sin(angles)])
    assert abs(rotary.table(131072).numpy()[positions] - expected).max() < 2**-24


def test_bits_do_not_depend_on_the_length(rotary):
    longest = rotary.table(5000)
    assert all(rotary.table(length).equal(longest[:length]) for length in (1, 2, 3, 1024, 1025))


def test_bits_are_the_same_on_every_machine(rotary):
    """If this changes on purpose, the numerics version must change too."""
    assert hashlib.sha256(rotary.table(8192).numpy()).hexdigest()[:16] == "55ed7ac39d0c2226"
