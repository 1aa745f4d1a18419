"""A tiny checkpoint is the same in every run, or an accuracy test would fail now and then."""

import filecmp

import pytest
import torch

from tests.support.saved import GEMMA3, GEMMA4_EXPERTS, GPT_OSS, save_checkpoint, save_qwen3_5

SAVERS = {
    "gpt-oss": lambda folder: save_checkpoint(folder, "gpt_oss", **GPT_OSS),
    "gemma3": lambda folder: save_checkpoint(folder, "gemma3_text", **GEMMA3),
    "gemma4": lambda folder: save_checkpoint(folder, "gemma4_text", **GEMMA4_EXPERTS),
    "qwen3.5": lambda folder: save_qwen3_5(folder, experts=True, wrapped=True),
}


@pytest.mark.parametrize("family", SAVERS)
def test_weights_do_not_depend_on_what_was_drawn_before(tmp_path, family):
    def weights(seed):
        torch.manual_seed(seed)
        return SAVERS[family](tmp_path / str(seed)) / "model.safetensors"

    assert filecmp.cmp(weights(1), weights(2), shallow=False)
