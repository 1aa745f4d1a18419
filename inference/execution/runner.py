"""Rank 0's side of a step: launch the forward pass, sample, and read the results back."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from replique.core.request import TokenLogprobs
from replique.inference.execution.batch import Batch, Ints
from replique.inference.execution.device import Marker, download, upload
from replique.inference.execution.masks import MaskTable, StepMasks
from replique.inference.execution.ranks import Followers
from replique.inference.execution.sampler import Sampler
from replique.inference.execution.shard import Outputs, Shard
from replique.inference.scheduling.plan import Piece, Plan, Sampled
from replique.kernels.interface import Logprobs


class Launched(NamedTuple):
    outputs: Outputs
    logit_rows: list[int]
    """How many rows of logits each piece of the plan got."""


@dataclass(slots=True)
class Sampling:
    """A step whose sampler has been launched, with the host's copies of what it will yield."""

    plan: Plan
    masks: StepMasks
    tokens: Tensor | None
    logprobs: list[Logprobs]
    scores: list[Logprobs]
    done: Marker

    def post_masks(self) -> bool:
        return self.masks.post() and not self.done.reached()

    def read(self) -> Sampled:
        self.done.wait()
        token_ids = [] if self.tokens is None else self.tokens.tolist()
        sampled = _split(self.plan, token_ids, _unpack(self.logprobs), _unpack(self.scores))
        for sequence in self.masks.late():
            del sampled.tokens[sequence.number]
        return sampled


class Runner:
    def __init__(self, shard: Shard, followers: Followers | None, vocab_size: int) -> None:
        self._shard = shard
        self._followers = followers
        self._sampler = Sampler(shard.kernels, shard.history, vocab_size)
        self.mask_table = MaskTable(shard.device, vocab_size)
        self.is_asynchronous = shard.device.type == "cuda"

    def launches_at_once(self, plan: Plan) -> bool:
        return self._shard.has_graph_for([piece.count for piece in plan.pieces])

    def forward(self, plan: Plan) -> Launched:
        batch = Batch.from_plan(plan, self._shard.tables)
        if self._followers:
            self._followers.send(batch)
        top_counts = (_prompt_top_count(piece) for piece in plan.pieces if piece.scored)
        outputs = self._shard.forward(batch, max(top_counts, default=0))
        for sequence in plan.admitted:
            self._sampler.admit(sequence)
        return Launched(outputs, [piece.samples for piece in plan.pieces])

    def sample(self, plan: Plan, launched: Launched) -> Sampling:
        pieces = [piece for piece in plan.pieces if piece.samples]
        masks = StepMasks(self._shard.kernels, self.mask_table, pieces)
        tokens: Tensor | None = None
        logprobs: list[Logprobs] = []
        if pieces:
            assert launched.outputs.logits is not None
            kept = [piece.samples > 0 for piece in plan.pieces]  # Some may be sitting out.
            logits = self._select(launched.outputs.logits, _rows(kept, launched.logit_rows))
            tokens, logprobs = self._sample(logits, pieces, masks)
        scores = [_download(block) for block in launched.outputs.scores]
        return Sampling(plan, masks, tokens, logprobs, scores, Marker(self._shard.device))

    def _sample(
        self, logits: Tensor, pieces: list[Piece], masks: StepMasks
    ) -> tuple[Tensor, list[Logprobs]]:
        counts = [piece.sequence.request.sampling.logprobs for piece in pieces]
        if all(count is None for count in counts):
            return download(self._sampler.sample(logits, pieces, masks)), []
        wanted = [count is not None for count in counts]
        (rows,) = upload(self._shard.device, _rows(wanted, [piece.samples for piece in pieces]))
        raw = logits.index_select(0, rows)  # A copy, since sampling overwrites its input.
        tokens = self._sampler.sample(logits, pieces, masks)
        top_count = max(count or 0 for count in counts)
        logprobs = self._shard.kernels.logprobs(raw, tokens.index_select(0, rows), top_count)
        return download(tokens), [_download(logprobs)]

    def _select(self, logits: Tensor, rows: Ints) -> Tensor:
        if len(rows) == len(logits):
            return logits
        return logits.index_select(0, *upload(self._shard.device, rows))


_Row = tuple[float, list[int], list[float]]


def _rows(wanted: list[bool], sizes: list[int]) -> Ints:
    """The rows of the wanted ones among consecutive runs of these sizes."""
    return np.flatnonzero(np.repeat(wanted, sizes)).astype(np.int32)


def _prompt_top_count(piece: Piece) -> int:
    return piece.sequence.request.sampling.prompt_logprobs or 0


def _download(logprobs: Logprobs) -> Logprobs:
    return Logprobs(*map(download, logprobs))


def _unpack(blocks: list[Logprobs]) -> Iterator[_Row]:
    for block in blocks:
        yield from zip(*(part.tolist() for part in block), strict=True)


def _take(token_ids: list[int], rows: Iterator[_Row], top_count: int) -> list[TokenLogprobs]:
    return [
        TokenLogprobs(token, chosen, tuple(islice(zip(ids, values, strict=True), top_count)))
        for token, (chosen, ids, values) in zip(token_ids, rows, strict=False)
    ]


def _split(
    plan: Plan, token_ids: list[int], logprobs: Iterator[_Row], scores: Iterator[_Row]
) -> Sampled:
    """Deal a step's rows out to its sequences."""
    sampled, row = Sampled(), 0
    for piece in plan.pieces:
        sequence = piece.sequence
        if piece.scored:
            prompt = sequence.tokens[piece.scored.start : piece.scored.stop].tolist()
            sampled.prompt_logprobs[sequence.number] = _take(
                prompt, scores, _prompt_top_count(piece)
            )
        if piece.samples:
            tokens = sampled.tokens[sequence.number] = token_ids[row : row + piece.samples]
            row += piece.samples
            if (count := sequence.request.sampling.logprobs) is not None:
                sampled.logprobs[sequence.number] = _take(tokens, logprobs, count)
    return sampled
