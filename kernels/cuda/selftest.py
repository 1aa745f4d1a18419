"""Start-up: compile every kernel that serving can launch, and prove that tiles change no bit.

That tensor cores sum alike under every tile is an observation, not a promise of the hardware, so it
is checked on the user's GPU with the model's own weights.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from replique.kernels.cuda import (
    attention,
    attention_plan,
    cache,
    experts,
    logprobs,
    masks,
    rowwise,
    sampler,
)
from replique.kernels.cuda.linear import Products
from replique.kernels.cuda.tiles import FIXED, FLOAT32, Tile, Tiles, choose
from replique.kernels.cuda.weights import Matrix
from replique.kernels.interface import LOGIT_BIAS, SAMPLING_ROW, AttentionShape, TokenLayout

ROWS = 150
"""More than a tile has, and no multiple of one."""
PAGES = 11
"""Three segments."""


class SelfTest:
    def __init__(
        self,
        products: Products,
        weights: Iterable[Matrix],
        shapes: Iterable[AttentionShape],
        max_rows: int,
    ) -> None:
        self.products = products
        self.launch = products.launch
        self.dtype = products.dtype
        self.fixed = FLOAT32 if self.dtype == torch.float32 else FIXED
        self.shapes = list(shapes)
        self.max_rows = max_rows
        self.matrices = list({matrix.form: matrix for matrix in weights}.values())
        self.generator = torch.Generator(self.launch.device).manual_seed(0)

    def compile(self) -> None:
        with self.launch.rehearsal():
            for _ in self._comparisons():
                pass
            self._run_row_kernels()
            self._run_sampler()

    def failure(self) -> str | None:
        """What differs, if anything does."""
        for claim, expected, actual in self._comparisons():
            if not torch.equal(expected.view(torch.uint8), actual.view(torch.uint8)):
                return claim
        return None

    def _comparisons(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        for shape in self.shapes:
            yield from self._compare_attention(shape)
        for matrix in self.matrices:
            yield from self._compare_tiles(matrix)

    def _compare_tiles(self, matrix: Matrix) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Every tile against the fixed one, with the rows moved to other places in their tiles."""
        x = self._random(ROWS, matrix.inputs)
        chosen = self._integers(ROWS) % matrix.experts if matrix.routed else None
        fixed = choose(self.fixed.quantized if matrix.bits else self.fixed.dense, 1, 1)
        endings: list[tuple[torch.dtype, Tensor | None]] = [(self.dtype, None)]
        if not matrix.gated:
            endings = [(torch.float32, None)]
            if not matrix.routed:
                endings += [(self.dtype, None), (self.dtype, self._random(ROWS, matrix.outputs))]
        for dtype, residual in endings:
            expected = self.products.multiply(x, matrix, dtype, residual, 0.3, chosen, fixed)
            for tile in self._reachable_tiles(matrix):
                actual = self.products.multiply(
                    x[3:],
                    matrix,
                    dtype,
                    None if residual is None else residual[3:],
                    0.3,
                    None if chosen is None else chosen[3:],
                    tile,
                )
                shape = f"{matrix.outputs}x{matrix.inputs}"
                yield f"a product with a {shape} weight changes under {tile}", expected[3:], actual

    def _reachable_tiles(self, matrix: Matrix) -> set[Tile]:
        table = self.products.table(matrix)
        counts = {min(rows, self.max_rows) for rows, _, _ in table}
        return {choose(table, rows, matrix.outputs) for rows in counts}

    def _compare_attention(self, shape: AttentionShape) -> Iterator[tuple[str, Tensor, Tensor]]:
        """A prefill against single rows, both whole and cut into pieces."""
        length = PAGES * cache.PAGE.value - 5
        pages = cache.allocate(self.launch.device, self.dtype, PAGES, shape)
        positions = self._integers(length)
        slots = torch.zeros_like(positions)
        table = self._integers(PAGES)[None]
        chunks = np.array([[0, length, 0, 0]], np.int32)
        prefill = TokenLayout(slots, positions, table, 0, chunks)
        qkv = self._random(length, (shape.query_heads + 2 * shape.kv_heads) * shape.head_dim)
        rotary = self._random(length, shape.head_dim).float()
        gains = self._random(shape.head_dim)
        for norms in ((gains, gains, 1e-6), None):
            queries = cache.rotate_and_store(self.launch, qkv, rotary, pages, prefill, shape, norms)

        def attend(tiles: Tiles, layout: TokenLayout, rows: Tensor) -> Tensor:
            plan = attention_plan.plan(self.launch, layout, shape, tiles.chunks)
            return attention.attend(self.launch, tiles, rows, pages, plan, shape.head_dim**-0.5, 0)

        claim = "attention differs between prefill and decode"
        expected = attend(self.fixed, prefill, queries)
        yield claim, expected, attend(self.products.tiles, prefill, queries)
        for first in (0, length - 2):
            singles = TokenLayout(
                slots[first:], positions[first:], table, length - first, chunks[:0]
            )
            yield claim, expected[first:], attend(self.products.tiles, singles, queries[first:])

    def _run_row_kernels(self) -> None:
        """The kernels that have one tile, and so need only compiling."""
        one = self._integers(1)
        for matrix in self.matrices:
            x = self._random(1, matrix.inputs)
            rowwise.rms_norm(self.launch, x, x[0], 1e-6)
            if matrix.routed:
                _, shares = experts.route(
                    self.launch, self._random(1, matrix.experts).float(), 1, True
                )
                result = self._random(1, matrix.outputs)
                experts.combine(self.launch, result.float(), shares, result, 1.0)
            elif not matrix.bits:
                rowwise.embed(self.launch, one, matrix.values, 1.0)

    def _run_sampler(self) -> None:
        rows = np.zeros(1, SAMPLING_ROW)
        rows["temperature"] = rows["top_k"] = 1
        table, biases = self._integers(1)[None], np.zeros(1, LOGIT_BIAS)
        masks.fetch(self.launch, table, table[0], 0)
        for vocabulary in (32, 33):  # Aligned rows have binaries of their own.
            logits = self._random(1, vocabulary).float()
            tokens = sampler.sample(self.launch, logits, rows, biases, table, table)
        logprobs.logprobs(self.launch, logits, tokens, 1)

    def _random(self, *shape: int) -> Tensor:
        device = self.launch.device
        return torch.randn(shape, generator=self.generator, dtype=self.dtype, device=device)

    def _integers(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.launch.device)
