"""A pooling model's sequence: a prompt that is scored, and samples nothing."""

from bisect import bisect_left

from replique.core.pooling import Pooler
from replique.core.request import GenerationRequest, TokenEvent, WorkerInfo
from replique.inference.pooling import Pool
from replique.inference.scheduling.plan import Piece, Sampled
from replique.inference.scheduling.sequence import Sequence


class PoolingSequence(Sequence):
    """The output at position p is what would score token p + 1, so it is planned as that score.

    The prefix cache then serves all before the first output that is wanted, and a preempted
    sequence goes on from the first that it lacks.
    """

    _pooler: Pooler

    @classmethod
    def start(cls, number: int, request: GenerationRequest, model: WorkerInfo) -> Sequence:
        sequence = super().start(number, request, model)
        assert isinstance(sequence, cls)
        assert model.pooler
        sequence._pooler = model.pooler
        sequence.forget_results()
        return sequence

    def forget_results(self) -> None:
        params = self.request.pooling
        assert params
        self._pool = Pool(self._pooler, params)
        self._positions = self._pooler.positions(params, self.request.prompt_ids)
        self.unscored, self.scored_end = self._positions[0] + 1, self._positions[-1] + 2

    def take_scores(self, piece: Piece, sampled: Sampled) -> None:
        rows, first = sampled.outputs[self.number], piece.scored.start - 1
        start, stop = (bisect_left(self._positions, at) for at in (first, first + len(rows)))
        if stop - start < len(rows):
            rows = rows[[position - first for position in self._positions[start:stop]]]
        self._pool.add(rows)

    def extend(self, sampled: Sampled, draft: tuple[int, ...]) -> TokenEvent:
        event = super().extend(sampled, draft)
        event.pooled = self._pool.result()
        return event
