"""The masks of one step, some of which may still be on their way when its sampler is launched."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from replique.inference.masks.source import GRACE_SECONDS, MISSING
from replique.inference.scheduling.plan import Piece, Sampled

if TYPE_CHECKING:
    from replique.inference.masks.sessions import GrammarSessions

_POLL_SECONDS = 0.0005


class StepMasks:
    def __init__(
        self, sessions: "GrammarSessions", pieces: list[Piece], constrained: Collection[int]
    ) -> None:
        """Launch the device's copy of the masks. All `pieces` sample; `constrained` has numbers."""
        self.rows = [-1] * sum([piece.samples for piece in pieces])
        """For each row of logits, its place in the fetch, or -1 if it is not constrained."""
        self._sessions = sessions
        self._places: dict[int, int] = {}
        """By sequence number: where its masks begin in the fetch."""
        self._awaited: list[int] = []
        wanted: list[int] = []
        row = 0
        for piece in pieces if constrained else ():
            first, row = row, row + piece.samples
            if piece.number not in constrained:
                continue
            self._places[piece.number] = len(wanted)
            self.rows[first:row] = range(len(wanted), len(wanted) + piece.samples)
            if masks := sessions.ready.get(piece.number):
                wanted += masks.rows[: piece.samples]
            else:  # Then it has no draft either.
                self._awaited.append(piece.number)
                wanted.append(MISSING)
        patience = GRACE_SECONDS / len(pieces) if self._awaited else 0
        self.fetch = sessions.table.fetch(wanted, patience) if wanted else None

    def supply(self, timeout: float = 0) -> None:
        """Give the device the masks that have arrived."""
        if not self.fetch or not self._awaited:
            return
        self._sessions.receive(timeout)
        ready = self._sessions.ready
        for number in self._awaited:
            if number in ready:
                self.fetch.supply(self._places[number], ready[number].rows[0])
        self._awaited = [number for number in self._awaited if number not in ready]

    def supply_all(self) -> None:
        """Return once the device has every mask, or has gone on without some."""
        self.supply()
        while self.fetch and self._awaited and not self.fetch.done():
            self.supply(_POLL_SECONDS)

    def settle(self, sampled: Sampled) -> None:
        """Once the step is over: drop the samples that went without a mask."""
        missed, ready = self.fetch.missed() if self.fetch else (), self._sessions.ready
        for number, place in self._places.items():
            if place not in missed:
                sampled.masks[number] = ready[number]
                continue
            del sampled.tokens[number]
            if number not in ready:
                self._sessions.stalled.add(number)
