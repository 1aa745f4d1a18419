"""Rank 0's side of a pooling model's step: launch the forward pass, and read its outputs back."""

from dataclasses import dataclass

from torch import Tensor

from replique.inference.execution.device import Marker, download
from replique.inference.execution.runner import Logits, Runner
from replique.inference.masks.step import StepMasks
from replique.inference.scheduling.plan import Plan, Sampled


@dataclass(slots=True)
class _Download:
    plan: Plan
    rows: Tensor
    done: Marker

    def result(self) -> Sampled:
        self.done.wait()
        sampled, rows, start = Sampled(), self.rows.numpy(), 0
        for piece in self.plan.pieces:
            sampled.outputs[piece.number] = rows[start : start + len(piece.scored)]
            start += len(piece.scored)
        return sampled


class PoolingRunner(Runner):
    def sample(self, logits: Logits, masks: StepMasks) -> _Download:
        plan, outputs = logits
        assert outputs.pooled is not None
        return _Download(plan, download(outputs.pooled), Marker(self._shard.device))
