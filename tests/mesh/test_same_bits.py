"""The drift and load failures, on a real model through the whole mesh."""

import pytest

from tests.support import experiments
from tests.support.experiments import PENALISED, SAMPLED

slow = pytest.mark.slow, pytest.mark.timeout(3600)


@pytest.mark.parametrize("copies", [10, pytest.param(100, marks=slow)])
def test_one_chat_from_eight_threads_gets_one_reply(mesh, copies):
    replies = experiments.distinct_replies_to_one_chat(mesh.url, tokens=64, copies=copies, rounds=2)
    assert len(replies) == 1


@pytest.mark.parametrize("options", [PENALISED, SAMPLED], ids=["penalised", "sampled"])
@pytest.mark.parametrize(("tokens", "prompts"), [(16, 4), pytest.param(64, 8, marks=slow)])
def test_mixed_prompts_are_the_same_alone_and_under_load(mesh, options, tokens, prompts):
    assert experiments.prompts_changed_by_load(mesh.url, tokens, options, prompts) == set()
