"""Rounds of a model's own multi-token prediction (MTP) layer.

Its keys and values lie in the served model's blocks, and every step writes them. So it is never
behind, and the prefix cache and preemption treat them as any others.
"""

from collections.abc import Mapping

from replique.inference.drafting.rounds import Round, RoundPlanner
from replique.inference.scheduling.caches.manager import CacheManager
from replique.inference.scheduling.plan import Piece
from replique.inference.scheduling.sequence import Sequence


class MtpPlanner(RoundPlanner):
    def __init__(self, cache: CacheManager) -> None:
        self._cache = cache

    def plan(self, wanted: Mapping[Sequence, int]) -> Round:
        round = Round()
        (first,) = round.passes
        for sequence, length in wanted.items():
            known = len(sequence.tokens)
            # The check will need these pages too. Without them, a guess would write to another's.
            if self._cache.grow(sequence, known + length, first):
                first.pieces.append(
                    Piece(sequence.number, sequence.request, sequence.slot, known - 1, known, 1)
                )
                round.add(sequence, length)
        return round
