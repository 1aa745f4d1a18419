"""Which tile serves which product. Hopper's were timed inside whole layers on an H100, and none is
chosen by timing at run time. A tile changes speed and no bit; selftest.py holds each to that."""

from dataclasses import dataclass
from typing import TypeAlias

ANY = 1 << 31


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int
    outputs: int
    depth: int
    """Inputs taken in one step."""
    stages: int
    warps: int = 4
    tma: bool = False
    """Loads go through the copy engine. A quantised weight is then dequantised first."""
    persistent: bool = False
    transposed: bool = False
    """The weight is the left operand, which suits few rows and may stay in registers."""
    strips: int = 1
    """Runs of columns that are stored in turn, which leaves shared memory for more stages."""
    registers: int | None = None


@dataclass(frozen=True, slots=True)
class AttentionTile:
    rows: int
    """Query heads of one group, times tokens."""
    stages: int
    warps: int = 4
    tma: bool = False
    dot_sum: bool = False


Table: TypeAlias = tuple[tuple[int, int, Tile], ...]
"""Most rows, most outputs, tile. The first line that fits is taken."""


@dataclass(frozen=True, slots=True)
class Tiles:
    dense: Table
    quantized: Table
    dense_experts: Table
    """By the mean rows of an expert, as is the next."""
    quantized_experts: Table
    single_rows: AttentionTile
    chunks: AttentionTile


def choose(table: Table, rows: int, outputs: int) -> Tile:
    for most_rows, most_outputs, tile in table:
        if rows <= most_rows and outputs <= most_outputs:
            return tile
    raise ValueError(f"no tile for {rows} rows and {outputs} outputs")


def only(dense: Tile, quantized: Tile, attention: AttentionTile) -> Tiles:
    tables = ((ANY, ANY, dense),), ((ANY, ANY, quantized),)
    return Tiles(*tables, *tables, attention, attention)


FLOAT32 = only(Tile(32, 32, 32, 2), Tile(16, 32, 128, 1), AttentionTile(16, 1, dot_sum=True))
"""No tensor cores: they would round the operands."""

FIXED = only(Tile(64, 64, 64, 4), Tile(64, 64, 128, 3, transposed=True), AttentionTile(64, 2))
"""The reference of the self-test, and the fallback where it fails."""

_PORTABLE_DENSE = (
    (16, ANY, Tile(16, 32, 256, 4)),
    (128, ANY, Tile(64, 64, 64, 4)),
    (ANY, ANY, Tile(128, 128, 32, 4)),
)
_PORTABLE_QUANTIZED = (
    (16, ANY, Tile(16, 64, 256, 4, transposed=True)),
    (128, ANY, Tile(64, 64, 128, 3, transposed=True)),
    (ANY, ANY, Tile(128, 128, 128, 2, 8, transposed=True)),
)
PORTABLE = Tiles(
    _PORTABLE_DENSE,
    _PORTABLE_QUANTIZED,
    _PORTABLE_DENSE,
    _PORTABLE_QUANTIZED,
    AttentionTile(64, 2),
    AttentionTile(128, 2, 8),
)
"""No TMA, and at most 99 KB of shared memory."""

_LARGE = Tile(128, 256, 64, 3, 8, tma=True, persistent=True, strips=2)
HOPPER = Tiles(
    dense=(
        (16, 4224, Tile(16, 16, 256, 6, 2)),
        (16, ANY, Tile(16, 64, 256, 4, tma=True, transposed=True)),
        (32, ANY, Tile(32, 64, 256, 4, tma=True, transposed=True)),
        (64, 4224, Tile(64, 32, 256, 4, tma=True)),
        (64, 8448, Tile(64, 64, 128, 6, tma=True)),
        (64, ANY, Tile(64, 128, 128, 4, tma=True)),
        (128, 4224, Tile(64, 64, 128, 6, tma=True)),
        (128, 8448, Tile(128, 64, 128, 4, tma=True)),
        (128, ANY, Tile(128, 128, 64, 6, 8, tma=True)),
        (256, 4224, Tile(128, 64, 128, 4, tma=True)),
        (256, 8448, Tile(128, 128, 64, 6, 8, tma=True)),
        (512, 4224, Tile(128, 128, 64, 6, 8, tma=True)),
        (ANY, ANY, _LARGE),
    ),
    quantized=(
        (16, 8448, Tile(16, 64, 256, 4, transposed=True)),
        (16, ANY, Tile(16, 64, 256, 3, transposed=True, registers=128)),
        (32, ANY, Tile(32, 64, 256, 3, transposed=True)),
        (256, 8448, Tile(64, 64, 128, 3, transposed=True)),
        (64, ANY, Tile(64, 64, 128, 3, transposed=True)),
        (384, ANY, Tile(128, 128, 128, 3, 8, transposed=True)),
        (ANY, ANY, _LARGE),
    ),
    dense_experts=(
        (8, ANY, Tile(16, 64, 128, 5, tma=True, transposed=True)),
        (96, ANY, Tile(128, 128, 64, 4, 8, tma=True)),
        (ANY, ANY, Tile(128, 256, 64, 4, 8, tma=True)),
    ),
    quantized_experts=_PORTABLE_QUANTIZED,
    single_rows=AttentionTile(64, 3, tma=True),
    chunks=AttentionTile(64, 3, tma=True),
)
