"""Cuts a step's attention into jobs, once for all layers. Chunks are cut here, on the host."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from replique.kernels.attention import AttentionSpec
from replique.kernels.cuda import decode_plan
from replique.kernels.cuda.attention_jobs import FIELDS, tile_tokens
from replique.kernels.cuda.cache import PAGE
from replique.kernels.cuda.decode_plan import SingleJobs
from replique.kernels.cuda.launch import Launcher
from replique.kernels.cuda.tiles import AttentionTile, AttentionTiles
from replique.kernels.layout import TokenLayout


class ChunkJobs(NamedTuple):
    tile: AttentionTile
    jobs: Tensor


@dataclass(frozen=True, slots=True)
class Plan:
    layout: TokenLayout
    singles: SingleJobs | None
    chunks: ChunkJobs | None


def plan(launch: Launcher, layout: TokenLayout, spec: AttentionSpec, tiles: AttentionTiles) -> Plan:
    singles = chunks = None
    if layout.single_rows:
        singles = decode_plan.plan(launch, layout, spec, tiles.single_rows)
    if len(layout.chunks):
        jobs = _chunk_jobs(layout.chunks, tile_tokens(tiles.chunks, spec.shape))
        chunks = ChunkJobs(tiles.chunks, launch.upload(jobs).view(-1, FIELDS.value))
    return Plan(layout, singles, chunks)


def _chunk_jobs(chunks: NDArray[np.int32], tokens: int) -> NDArray[np.int32]:
    """Jobs of at most `tokens` tokens, the longest first so that none is left running alone."""
    counts = -(-chunks[:, 1] // tokens)
    row, length, slot, position = np.repeat(chunks, counts, axis=0).T
    offset = (np.arange(len(row)) - np.repeat(np.cumsum(counts) - counts, counts)) * tokens
    size = np.minimum(length - offset, tokens)
    end = -(-(position + offset + size) // PAGE.value)
    jobs = np.stack([row + offset, size, slot, position + offset, np.zeros_like(row), end], 1)
    return jobs[np.argsort(-end, kind="stable")].astype(np.int32)
