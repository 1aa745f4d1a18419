"""Which tile serves which product. A tile changes speed and no bit, which selftest.py checks.

Hopper's were timed on an H100 or an H200. None is chosen by timing at run time.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from replique.kernels.attention import AttentionSpec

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
    prefetch: int = 0
    """Bytes of each row of an FP8 weight to ask for before the inputs are ready."""
    streamed: bool = False
    """It is few_rows.py's."""


@dataclass(frozen=True, slots=True)
class AttentionTile:
    rows: int
    """Query heads of one group, times tokens."""
    stages: int
    warps: int = 4
    tma: bool = False
    dot_sum: bool = False
    resident: int = 2
    """Programs that a processor holds at once."""
    specialized: bool = False
    """Runs attention_hopper.py, which takes heads of 128 alone."""


class AttentionTiles(NamedTuple):
    single_rows: AttentionTile
    chunks: AttentionTile


@dataclass(frozen=True, slots=True)
class ScanTile:
    dims: int
    """Of one head's values."""
    warps: int
    stages: int = 1
    registers: int | None = None


Table: TypeAlias = tuple[tuple[int, int, Tile], ...]
"""Most rows, most outputs, tile. The first line that fits is taken."""


@dataclass(frozen=True, slots=True)
class Tiles:
    dense: Table
    quantized: Table
    fp8: Table
    """On Hopper, each has 64 rows of its left operand or more: `mma` sums FP8 unlike `wgmma`."""
    dense_experts: Table
    """By the mean rows of an expert, as are the next two."""
    quantized_experts: Table
    fp8_experts: Table
    narrow_heads: AttentionTiles
    narrow_fp8_heads: AttentionTiles
    """These and the next two sum by `dot_sum`, so that warps may share a row."""
    wide_heads: AttentionTiles
    widest_heads: AttentionTiles
    """Past 256. A page of keys is then 64 KB, so few fit in shared memory."""
    short_scan: ScanTile
    long_scan: ScanTile

    def attention(self, spec: AttentionSpec) -> AttentionTiles:
        size = spec.shape.head_dim
        if size > 128:
            return self.wide_heads if size <= 256 else self.widest_heads
        tiles = self.narrow_fp8_heads if spec.fp8 else self.narrow_heads
        if tiles.chunks.specialized and size != 128:
            return tiles._replace(chunks=tiles.single_rows)
        return tiles


def choose(table: Table, rows: int, outputs: int) -> Tile:
    for most_rows, most_outputs, tile in table:
        if rows <= most_rows and outputs <= most_outputs:
            return tile
    raise ValueError(f"no tile for {rows} rows and {outputs} outputs")


_WIDEST = AttentionTiles(*[AttentionTile(16, 1, 8, dot_sum=True, resident=1)] * 2)


def only(dense: Tile, quantized: Tile, narrow: AttentionTile, wide: AttentionTile) -> Tiles:
    tables = ((ANY, ANY, dense),), ((ANY, ANY, quantized),), ((ANY, ANY, quantized),)
    fp8 = replace(narrow, dot_sum=True)
    heads = AttentionTiles(narrow, narrow), AttentionTiles(fp8, fp8), AttentionTiles(wide, wide)
    return Tiles(*tables, *tables, *heads, _WIDEST, ScanTile(16, 1), ScanTile(16, 1))


_FLOAT32_ATTENTION = AttentionTile(16, 1, dot_sum=True)
FLOAT32 = only(Tile(32, 32, 32, 2), Tile(16, 32, 128, 1), _FLOAT32_ATTENTION, _FLOAT32_ATTENTION)
"""No tensor cores: they would round the operands."""

FIXED = only(
    Tile(64, 64, 64, 4),
    Tile(64, 64, 128, 3, transposed=True),
    AttentionTile(64, 2),
    AttentionTile(64, 1, dot_sum=True),
)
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
_PORTABLE_FP8 = (
    (16, ANY, Tile(16, 64, 128, 6, transposed=True)),
    (128, ANY, Tile(64, 64, 128, 4, transposed=True)),
    (ANY, ANY, Tile(64, 128, 128, 3)),
)
PORTABLE = Tiles(
    *(_PORTABLE_DENSE, _PORTABLE_QUANTIZED, _PORTABLE_FP8) * 2,
    AttentionTiles(AttentionTile(64, 2), AttentionTile(128, 2, 8)),
    AttentionTiles(AttentionTile(16, 2, 2, dot_sum=True), AttentionTile(128, 2, 8, dot_sum=True)),
    AttentionTiles(
        AttentionTile(16, 2, dot_sum=True, resident=1), AttentionTile(64, 1, dot_sum=True)
    ),
    _WIDEST,
    ScanTile(64, 4),
    ScanTile(32, 2, 3),
)
"""No TMA, and at most 99 KB of shared memory."""

_LARGE = Tile(128, 256, 64, 3, 8, tma=True, persistent=True, strips=2)
_ONE_WAVE = tuple(
    (rows, 132 // (rows // tile.rows) * tile.outputs, tile)
    for rows in (128, 256, 512, 1024, 2048)
    for tile in (
        Tile(64, 32, 256, 4, tma=True),
        Tile(64, 64, 128, 6, tma=True),
        Tile(128, 64, 128, 4, tma=True),
        Tile(128, 128, 64, 6, 8, tma=True),
    )
)
"""The smallest tile of which no processor has to take two."""
HOPPER = Tiles(
    dense=(
        (16, 4224, Tile(16, 16, 256, 6, 2)),
        (16, ANY, Tile(16, 64, 256, 4, tma=True, transposed=True)),
        (32, ANY, Tile(32, 64, 256, 4, tma=True, transposed=True)),
        (64, 4224, Tile(64, 32, 256, 4, tma=True)),
        (ANY, 320, Tile(64, 64, 128, 6, tma=True)),
        (64, 8448, Tile(64, 64, 128, 6, tma=True)),
        (64, ANY, Tile(64, 128, 128, 4, tma=True)),
        *_ONE_WAVE,
        (128, ANY, Tile(128, 128, 64, 6, 8, tma=True)),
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
    fp8=(
        (16, 8448, Tile(16, 64, 256, 5, transposed=True, prefetch=1024)),
        (16, ANY, Tile(16, 64, 256, 4, transposed=True, prefetch=1024)),
        (64, 4224, Tile(32, 64, 512, 4, transposed=True)),
        (32, 8448, Tile(32, 64, 512, 4, transposed=True)),
        (32, ANY, Tile(32, 64, 256, 4, transposed=True)),
        (128, 4224, Tile(64, 64, 256, 4, tma=True)),
        (256, 4224, Tile(64, 128, 256, 4, tma=True)),
        (128, 8448, Tile(64, 128, 256, 4, tma=True)),
        (128, ANY, Tile(64, 128, 128, 4, tma=True)),
        (256, 8448, Tile(64, 128, 128, 4, tma=True)),
        (512, 4224, Tile(128, 128, 128, 5, 8, tma=True)),
        (ANY, ANY, Tile(128, 256, 128, 4, tma=True, persistent=True)),
        (ANY, ANY, Tile(64, 128, 128, 4, tma=True)),  # Where outputs have scales of their own.
    ),
    dense_experts=(
        (8, ANY, Tile(16, 64, 128, 5, tma=True, transposed=True)),
        (64, ANY, Tile(64, 128, 64, 4, tma=True)),
        (ANY, ANY, Tile(128, 256, 64, 4, persistent=True, strips=8)),  # Where it fits.
        (ANY, ANY, Tile(128, 256, 64, 4, 8, tma=True)),
    ),
    quantized_experts=(
        (8, ANY, Tile(16, 128, 128, 4, 8, transposed=True)),
        (20, ANY, Tile(32, 128, 128, 3, 8, transposed=True)),
        (160, ANY, Tile(64, 128, 128, 3, 8, transposed=True)),
        # Two fit a processor, so one unpacks while the other multiplies.
        (ANY, ANY, Tile(128, 128, 128, 2, transposed=True)),
    ),
    fp8_experts=(
        (8, ANY, Tile(16, 64, 128, 6, tma=True, transposed=True)),
        (ANY, ANY, Tile(64, 128, 128, 4, tma=True)),
    ),
    narrow_heads=AttentionTiles(
        AttentionTile(64, 3, tma=True), AttentionTile(128, 3, tma=True, specialized=True)
    ),
    narrow_fp8_heads=AttentionTiles(
        AttentionTile(16, 3, 2, tma=True, dot_sum=True, resident=4),
        AttentionTile(64, 3, tma=True, dot_sum=True),
    ),
    wide_heads=AttentionTiles(
        AttentionTile(16, 3, tma=True, dot_sum=True, resident=1),
        AttentionTile(128, 2, 8, tma=True, dot_sum=True),
    ),
    widest_heads=AttentionTiles(
        AttentionTile(16, 2, 8, dot_sum=True, resident=1),
        AttentionTile(64, 1, 8, tma=True, dot_sum=True),
    ),
    short_scan=ScanTile(32, 2, registers=128),
    long_scan=ScanTile(64, 4, 3),
)
