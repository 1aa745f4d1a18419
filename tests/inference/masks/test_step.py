"""Masks that reach a step after its sampler was launched."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from replique.inference.masks import step as step_module
from replique.inference.masks.sessions import GrammarSessions
from replique.inference.masks.source import SessionMasks
from replique.inference.masks.step import StepMasks
from replique.inference.masks.table import MaskTable
from replique.inference.scheduling.plan import Piece, Sampled
from tests.support import gpu


class QueuedFetch:
    """The CPU's fetch, held back until `run` as a GPU's is by the forward pass."""

    def fetch_masks(self, table, wanted, patience):
        self._arguments = table, wanted, patience
        self._outputs = table.new_zeros(len(wanted), table.shape[1]), torch.zeros_like(wanted)
        return self._outputs

    def run(self):
        from replique.kernels.cpu.backend import CpuKernels

        results = CpuKernels(torch.float32, threads=1).sampling.fetch_masks(*self._arguments)
        for output, result in zip(self._outputs, results, strict=True):
            output.copy_(result)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """A table whose fetch does not end at its launch, and what ends it."""
    if request.param == "cpu":
        kernels = SimpleNamespace(device=torch.device("cpu"), sampling=QueuedFetch())
        return MaskTable(kernels, 8, 64), kernels.sampling.run
    monkeypatch.setattr(step_module, "GRACE_SECONDS", 3)
    table = MaskTable(gpu.kernels(torch.bfloat16), 8, 64)
    warm_up = table.fetch([0] * 4, 0)  # Compiles and allocates.
    warm_up.words.cpu()
    return table, torch.cuda.synchronize


def test_only_a_mask_that_comes_after_the_fetch_is_late(device):
    table, finish = device
    sessions = GrammarSessions(None, table, [0])
    tardy, free, drafted, timely, absent = range(5)

    def arrive(number, *rows):
        table.write({row: np.full(2, row, np.int32) for row in rows})
        flags = (False,) * len(rows)
        sessions.ready[number] = SessionMasks(number, (1,) * (len(rows) - 1), rows, flags, flags)

    arrive(drafted, 4, 3)
    pieces = [Piece(n, None, n, 0, 2, samples=1 + (n == drafted)) for n in range(5)]
    step = StepMasks(sessions, pieces, {tardy, drafted, timely, absent})
    arrive(timely, 7)
    step.supply()
    finish()
    arrive(tardy, 5)
    step.supply_all()
    step.settle(sampled := Sampled({number: [1] for number in range(5)}))

    assert step.rows == [0, -1, 1, 2, 3, 4]
    assert step.fetch.words.tolist() == [[0, 0], [4, 4], [3, 3], [7, 7], [0, 0]]
    assert sampled.tokens.keys() == {free, drafted, timely}
    assert sampled.masks.keys() == {drafted, timely}
    assert sessions.stalled == {absent}
