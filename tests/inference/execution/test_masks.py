"""Masks that reach a step after its sampler was launched."""

import numpy as np
import pytest
import torch

from replique.core.constraints import GrammarSpec, Regex
from replique.core.request import GenerationRequest, SamplingParams, WorkerInfo
from replique.inference.execution import masks
from replique.inference.execution.masks import MaskTable, StepMasks
from replique.inference.masks.source import SessionMasks
from replique.inference.scheduling.plan import Piece
from replique.inference.scheduling.sequence import Sequence
from tests.support import gpu

MODEL = WorkerInfo("fake", vocab_size=64, max_model_len=64, eos_token_ids=(0,))
GRAMMAR = GrammarSpec(Regex("a"))


class QueuedKernels:
    """The CPU's fetch, held back until `run` as a GPU's is by the forward pass."""

    device = torch.device("cpu")

    def fetch_masks(self, table, wanted, patience):
        self._arguments = table, wanted, patience
        self._outputs = table.new_zeros(len(wanted), table.shape[1]), torch.zeros_like(wanted)
        return self._outputs

    def run(self):
        from replique.kernels.cpu.backend import CpuKernels

        results = CpuKernels(torch.float32, threads=1).fetch_masks(*self._arguments)
        for output, result in zip(self._outputs, results, strict=True):
            output.copy_(result)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Kernels whose fetch does not end at its launch, and what ends it."""
    if request.param == "cpu":
        kernels = QueuedKernels()
        return kernels, kernels.run
    monkeypatch.setattr(masks, "GRACE_SECONDS", 3)
    kernels = gpu.kernels(torch.bfloat16)
    table = MaskTable(kernels.device, MODEL.vocab_size)
    StepMasks(kernels, table, [piece(0, rows=(0,) * 4)]).words.cpu()  # Compiles and allocates.
    return kernels, torch.cuda.synchronize


def piece(number, rows=(), grammar=GRAMMAR):
    request = GenerationRequest(str(number), (1,), SamplingParams(), grammar=grammar)
    sequence = Sequence.start(number, request, MODEL)
    if rows:
        answer(sequence, rows)
    samples = max(1, len(rows))
    return Piece(sequence, number, 0, samples, samples)


def answer(sequence, rows):
    flags = (False,) * len(rows)
    sequence.masks = SessionMasks(sequence.number, (1,) * (len(rows) - 1), rows, flags, flags)


def test_only_a_mask_that_comes_after_the_fetch_is_late(device):
    kernels, finish = device
    table = MaskTable(kernels.device, MODEL.vocab_size)
    table.write({row: np.full(2, row, np.int32) for row in (3, 4)})
    pieces = [piece(0), piece(1, grammar=None), piece(2, rows=(4, 3)), piece(3)]
    tardy, _, _, timely = (each.sequence for each in pieces)

    step = StepMasks(kernels, table, pieces)
    table.write({7: np.full(2, 7, np.int32)})
    answer(timely, (7,))
    assert step.post()
    finish()
    answer(tardy, (3,))
    assert not step.post()

    assert step.rows == [0, -1, 1, 2, 3]
    assert step.words.tolist() == [[0, 0], [4, 4], [3, 3], [7, 7]]
    assert step.late() == [tardy]
