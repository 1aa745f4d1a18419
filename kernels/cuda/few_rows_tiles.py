"""Which products few_rows.py takes, and in which tile. The rules follow sizes alone.

They were timed inside whole layers of six shapes on an H200, and a lone quantised row's in whole
models on an H100. A tile that wins alone often loses there, as its neighbours share the processors.
"""

from dataclasses import dataclass

from replique.kernels.cuda.launch import ceil_div
from replique.kernels.cuda.tiles import Tile
from replique.kernels.cuda.weights import Matrix

MOST_ROWS = 8
DENSE_BLOCK = 64
"""Inputs in the 128 bytes that the copy engine swizzles together."""
X_STAGES = 3
"""Rows come from the L2 cache, so their ring is short."""
AT_ONCE = 1 << 16
"""A `lead` longer than any product."""
_LARGE_BYTES = 64 << 20
_MOST_PROGRAMS = 4
"""That share one processor."""


@dataclass(frozen=True, slots=True)
class Rule:
    programs: float
    """The widest tile is taken that gives each processor at least this many."""
    shared_kib: int
    """For all of a processor's programs. Up to half of its 228 leaves room for the next product."""
    lead: int
    """Steps before its end at which a program lets the next kernel start."""
    warp_outputs: int = 16
    """With 8, twice the warps share the work of unpacking, and `mma` is half idle."""
    depth: int = 512
    """The most inputs of a step."""
    stages: int = 16
    """The most. A ring that fills early competes with the reads of the kernels ahead."""


RULES: dict[tuple[str, bool], Rule] = {
    ("dense", True): Rule(1.8, 72, AT_ONCE),
    ("dense", False): Rule(0.9, 108, AT_ONCE),
    ("quantized", True): Rule(0.9, 108, 1, depth=1024, stages=2),
    ("quantized", False): Rule(0.9, 200, AT_ONCE, warp_outputs=8),
    ("wide quantized", True): Rule(1.8, 108, 3, depth=256, stages=3),
    ("wide quantized", False): Rule(0.9, 200, 3),
    ("experts up", True): Rule(0.45, 108, 1),
    ("experts down", True): Rule(1.8, 140, AT_ONCE),
    ("quantized experts", True): Rule(1.8, 108, 3),
    ("quantized experts", False): Rule(0.9, 200, AT_ONCE),
}
"""By the kind of weight, and whether the step has a single row. Other kinds gain nothing here."""


def kind(matrix: Matrix) -> str:
    if matrix.routed:
        return (
            "quantized experts" if matrix.bits else "experts up" if matrix.gated else "experts down"
        )
    if matrix.bits:
        return "wide quantized" if matrix.outputs > 8448 else "quantized"
    return "large dense" if matrix.values.nbytes > _LARGE_BYTES else "dense"


def choose(matrix: Matrix, rows: int, fanout: int, processors: int) -> Tile | None:
    """For `rows` of a step, each of which takes `fanout` experts."""
    rule = RULES.get((kind(matrix), rows == 1))
    most_rows = MOST_ROWS * matrix.experts // 2 // fanout if matrix.routed else MOST_ROWS
    if rule is None or rows > max(most_rows, 1) or not _fits(matrix):
        return None
    height, row_tiles = (1, fanout) if rows == 1 else (MOST_ROWS, matrix.experts)
    for outputs in (128, 64, 32, 16):
        programs = row_tiles * ceil_div(matrix.outputs, outputs) / processors
        if programs >= rule.programs:
            break
    if programs > _MOST_PROGRAMS and not matrix.routed:
        return None  # It runs so long that its start does not matter.
    room = int((rule.shared_kib << 10) / min(-(-programs // 1), _MOST_PROGRAMS)) - 1536
    depths = (1024, 512, 256) if matrix.bits else (512, 256, 128)
    for depth in depths[depths.index(rule.depth) :]:
        stage = outputs * depth * (matrix.bits or 16) // 8
        stage += 4 * outputs * depth // matrix.group_size if matrix.bits else 0
        stages = (room - X_STAGES * height * depth * 2) // stage
        if stages >= min(rule.stages, 3) and -matrix.inputs % depth <= matrix.inputs // 11:
            break
    stages = max(2, min(stages, ceil_div(matrix.inputs, depth), rule.stages))
    warps, transposed = outputs // rule.warp_outputs, rule.warp_outputs == 16
    return Tile(height, outputs, depth, stages, warps, transposed=transposed, streamed=True)


def lead(matrix: Matrix, tile: Tile) -> int:
    return RULES[kind(matrix), tile.rows == 1].lead


def _fits(matrix: Matrix) -> bool:
    if not matrix.bits:
        return not matrix.fp8_inputs and matrix.inputs % DENSE_BLOCK == 0
    whole_runs = matrix.outputs % 16 == 0 and matrix.values.shape[-1] >= 8
    whole_runs &= matrix.inputs % 8 == 0
    return whole_runs and not matrix.e4m3 and matrix.group_size in (32, 64, 128)
