"""Rank 0's side of a step: launch the forward pass, sample, and read the results back."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from replique.core.request import TokenLogprobs
from replique.core.sampling_mask import pack_mask
from replique.inference import loop
from replique.inference.drafting.rounds import Round
from replique.inference.execution.commands import Control, PlaceAdapter
from replique.inference.execution.device import Marker, download, upload
from replique.inference.execution.ranks import Followers
from replique.inference.execution.sampler import Sampler
from replique.inference.execution.shard import Outputs, Shard
from replique.inference.execution.step import DraftStep, Step
from replique.inference.masks.step import StepMasks
from replique.inference.models.peft_files import AdapterWeights
from replique.inference.scheduling.plan import UNSEEN, Piece, Plan, Sampled
from replique.kernels.sampling import Logprobs


class Logits(NamedTuple):
    """A forward pass that has been launched."""

    plan: Plan
    outputs: Outputs


@dataclass(slots=True)
class Sampling:
    """A step whose sampler has been launched, with the host's copies of what it will yield."""

    plan: Plan
    masks: StepMasks
    tokens: Tensor | None
    logprobs: list[Logprobs]
    scores: list[Logprobs]
    """The logprobs of prompt tokens."""
    done: Marker
    kept: Tensor | None = None
    """For each row that reports its sampling mask, whether each token is in it."""
    unseen: Tensor | None = None
    """The drafted tokens that the plan has as `UNSEEN`, which `result` fills in."""

    def result(self) -> Sampled:
        self.masks.supply_all()
        self.done.wait()
        if self.unseen is not None:
            _reveal_drafts(self.plan, self.unseen)
        token_ids = [] if self.tokens is None else self.tokens.tolist()
        sampled = _by_sequence(self.plan, token_ids, _unpack(self.logprobs), _unpack(self.scores))
        if self.kept is not None:
            _add_masks(self.plan, sampled, self.kept)
        self.masks.settle(sampled)
        return sampled


class Runner:
    def __init__(self, shard: Shard, followers: Followers | None, vocab_size: int) -> None:
        self._shard = shard
        self._followers = followers
        self._sampler = Sampler(shard.kernels.sampling, shard.tables.history, vocab_size)

    def launches_at_once(self, plan: Plan) -> bool:
        if plan.adapter_loads:
            return False
        return self._shard.has_graph_for([piece.end - piece.start for piece in plan.pieces])

    def forward(self, plan: Plan) -> Logits:
        for slot, adapter in plan.adapter_loads:
            assert isinstance(adapter, AdapterWeights)
            self.control(PlaceAdapter(slot, adapter.ranks), {"values": adapter.values})
        step = Step.from_plan(plan, self._shard.tables.layout)
        if self._followers:
            self._followers.send(step)
        top_counts = (_prompt_top_count(piece) for piece in plan.pieces if piece.scored)
        outputs = self._shard.forward(step, max(top_counts, default=0))
        for admission in plan.admissions:
            self._sampler.admit(admission)
        return Logits(plan, outputs)

    def sample(self, logits: Logits, masks: StepMasks) -> loop.Sampling:
        plan, outputs = logits
        tokens: Tensor | None = None
        kept: Tensor | None = None
        logprobs: list[Logprobs] = []
        unseen = self._read_unseen(plan) if plan.drafted else None
        if outputs.logits is not None:
            pieces = [piece for piece in plan.pieces if piece.samples]
            tokens, logprobs, kept = self._sample(outputs.logits, pieces, masks)
        scores = [_download(block) for block in outputs.scores]
        done = Marker(self._shard.device)
        self._shard.proposer.follow()  # After the marker, so that the host's work hides it.
        return Sampling(plan, masks, tokens, logprobs, scores, done, kept, unseen)

    def propose(self, round: Round) -> None:
        """Launch a round. Its guesses go to the history, from where each next pass reads them."""
        proposer = self._shard.proposer
        for plan in round.passes:
            step = DraftStep.from_plan(plan, proposer.tables.layout)
            if self._followers and proposer.on_all_ranks:
                self._followers.send(step)
            if (logits := proposer.forward(step)) is not None:
                self._sampler.sample(logits, [each for each in plan.pieces if each.samples], None)
        if round.ahead.pieces:
            proposer.expect(DraftStep.from_plan(round.ahead, proposer.tables.layout))

    def read_history(self, slot: int, start: int, end: int) -> tuple[int, ...]:
        """It waits for the device."""
        return tuple(self._shard.tables.history[slot, start:end].tolist())

    def control(self, command: Control, tensors: Mapping[str, Tensor] | None = None) -> str | None:
        """Run a command on every rank, or say why they refuse it. Most need the steps drained."""
        if self._followers:
            self._followers.send(command)
        return self._shard.execute(command, tensors)

    def _read_unseen(self, plan: Plan) -> Tensor | None:
        """What the forward pass took as these drafts, before the sampler writes over it."""
        drafts = [
            self._shard.tables.history[piece.slot, piece.end - len(piece.draft) : piece.end]
            for piece in plan.pieces
            if UNSEEN in piece.draft[:1]
        ]
        return download(torch.cat(drafts)) if drafts else None

    def _sample(
        self, logits: Tensor, pieces: list[Piece], masks: StepMasks
    ) -> tuple[Tensor, list[Logprobs], Tensor | None]:
        counts = [piece.request.sampling.logprobs for piece in pieces]
        if counts.count(None) == len(counts):
            return download(self._sampler.sample(logits, pieces, masks)), [], None
        rows = self._rows(pieces, [count is not None for count in counts])
        reported = logits.index_select(0, rows)  # A copy, since sampling overwrites its input.
        processed = [piece.request.sampling.processed_logprobs for piece in pieces]
        tokens = self._sampler.sample(logits, pieces, masks, keep_scores=any(processed))
        kept = self._take_scores(logits, pieces, reported) if any(processed) else None
        top_count = max(count or 0 for count in counts)
        logprobs = self._shard.kernels.sampling.logprobs(
            reported, tokens.index_select(0, rows), top_count
        )
        return download(tokens), [_download(logprobs)], kept

    def _take_scores(self, scores: Tensor, pieces: list[Piece], reported: Tensor) -> Tensor | None:
        """Replace the logits of the rows that want processed logprobs, and return their masks."""

        def scores_of(chosen: list[bool]) -> Tensor:
            return scores.index_select(0, self._rows(pieces, chosen))

        params = [piece.request.sampling for piece in pieces]
        reporting = [piece for piece in pieces if piece.request.sampling.logprobs is not None]
        places = self._rows(
            reporting, [each.request.sampling.processed_logprobs for each in reporting]
        )
        reported.index_copy_(
            0, places.long(), scores_of([each.processed_logprobs for each in params])
        )
        masked = [each.sampling_mask for each in params]
        return download(scores_of(masked) > -math.inf) if any(masked) else None

    def _rows(self, pieces: list[Piece], chosen: list[bool]) -> Tensor:
        """The sampled rows of the chosen pieces."""
        rows = np.flatnonzero(np.repeat(chosen, [piece.samples for piece in pieces]))
        return upload(self._shard.device, rows.astype(np.int32))[0]


_Row = tuple[float, int, list[int], list[float]]


def _prompt_top_count(piece: Piece) -> int:
    return piece.request.sampling.prompt_logprobs or 0


def _download(logprobs: Logprobs) -> Logprobs:
    return Logprobs(*map(download, logprobs))


def _unpack(blocks: list[Logprobs]) -> Iterator[_Row]:
    for block in blocks:
        yield from zip(*(part.tolist() for part in block), strict=True)


def _take(token_ids: Sequence[int], rows: Iterator[_Row], top_count: int) -> list[TokenLogprobs]:
    return [
        TokenLogprobs(token, chosen, tuple(islice(zip(ids, values, strict=True), top_count)), rank)
        for token, (chosen, rank, ids, values) in zip(token_ids, rows, strict=False)
    ]


def _by_sequence(
    plan: Plan, token_ids: list[int], logprobs: Iterator[_Row], scores: Iterator[_Row]
) -> Sampled:
    sampled, row = Sampled(), 0
    for piece in plan.pieces:
        if piece.scored:
            prompt = piece.request.prompt_ids[piece.scored.start : piece.scored.stop]
            sampled.prompt_logprobs[piece.number] = _take(prompt, scores, _prompt_top_count(piece))
        if samples := piece.samples:
            tokens = sampled.tokens[piece.number] = token_ids[row : row + samples]
            row += samples
            if (count := piece.request.sampling.logprobs) is not None:
                sampled.logprobs[piece.number] = _take(tokens, logprobs, count)
    return sampled


def _reveal_drafts(plan: Plan, unseen: Tensor) -> None:
    tokens = iter(unseen.tolist())
    for index, piece in enumerate(plan.pieces):
        if UNSEEN in piece.draft[:1]:
            plan.pieces[index] = piece._replace(draft=tuple(islice(tokens, len(piece.draft))))


def _add_masks(plan: Plan, sampled: Sampled, kept: Tensor) -> None:
    masks = map(pack_mask, kept.numpy())
    for piece in plan.pieces:
        if piece.samples and piece.request.sampling.sampling_mask:
            entries = sampled.logprobs[piece.number]
            entries[:] = [entry._replace(mask=next(masks)) for entry in entries]
