"""Samples follow the model's distribution, whichever of prompt, seed and choice is varied."""

import numpy as np
import pytest
import torch

from replique.inference.config import WorkerConfig
from replique.inference.worker import Worker
from tests.support.worker import generate, request

FACES = [10, 20, 30, 40, 50, 60]
DRAWS, TEMPERATURE = 1500, 3.0
CHI_SQUARED_LIMIT = 25.7
"""With five degrees of freedom, one fair run in 10,000 is above this."""

CASES = {
    "prompts": [([7, 3 + n // 500, 3 + n % 500], 1, 0) for n in range(DRAWS)],
    "seeds": [([7, 8, 9], seed, 0) for seed in range(DRAWS)],
    "choices": [([7, 8, 9], 1, choice) for choice in range(DRAWS)],
}


@pytest.fixture(scope="module")
def worker(tiny_model):
    config = WorkerConfig(str(tiny_model), device="cpu", dtype="float32", kv_cache_tokens=8192)
    with Worker(config, progress=False) as worker:
        yield worker


@pytest.mark.parametrize("varied", CASES)
def test_samples_follow_the_models_distribution(worker, tiny_model, varied):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    with torch.inference_mode():
        logits = model(torch.tensor([prompt for prompt, _, _ in CASES[varied]])).logits[:, -1]
    expected = (logits[:, FACES] / TEMPERATURE).softmax(1).sum(0).numpy()

    die = {"logit_bias": dict.fromkeys(FACES, 100), "temperature": TEMPERATURE, "max_tokens": 1}
    requests = [
        request(prompt, str(number), seed=seed, choice=choice, **die)
        for number, (prompt, seed, choice) in enumerate(CASES[varied])
    ]
    rolls = [reply.token_ids[0] for reply in generate(worker, requests)]
    observed = np.array([rolls.count(face) for face in FACES])
    assert observed.sum() == DRAWS
    assert ((observed - expected) ** 2 / expected).sum() < CHI_SQUARED_LIMIT
