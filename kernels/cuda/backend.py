"""The kernel interface on an NVIDIA GPU."""

import logging
from collections.abc import Mapping, Sequence
from weakref import WeakSet

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from replique.errors import StartupError
from replique.kernels.cuda import (
    attention,
    attention_plan,
    logprobs,
    masks,
    rowwise,
    sampler,
    selftest,
    tiles,
    weights,
)
from replique.kernels.cuda import cache as paged
from replique.kernels.cuda import experts as mixture
from replique.kernels.cuda.attention_plan import Plan
from replique.kernels.cuda.launch import Chip, Launcher
from replique.kernels.cuda.linear import Products
from replique.kernels.cuda.weights import Matrix
from replique.kernels.interface import AttentionShape, Logprobs, TokenLayout, Weight

NUMERICS_VERSION = "1"
"""Raise it with any change to a sum's order, a rounding or the noise."""

logger = logging.getLogger(__name__)


class CudaKernels:
    """`tma=False` forces the path of GPUs before Hopper. `chip` stands in for the device's own,
    to compile or interpret the kernels on a machine without one."""

    page_size: int = paged.PAGE.value

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        tma: bool = True,
        chip: Chip | None = None,
    ) -> None:
        self.device = torch.device(device)
        if self.device.type == "cuda" and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        self.dtype = dtype
        chip = chip or Chip.of(self.device)
        if chip.capability < 80:
            raise StartupError(
                f"The {chip.name} is too old: the kernels need Ampere or later; use --device cpu."
            )
        # Later chips have TMA too, but other tensor cores, and some have less shared memory.
        hopper = tma and chip.capability == 90
        chosen = tiles.HOPPER if hopper else tiles.PORTABLE
        self.launch = Launcher(self.device, chip, dependent=hopper)
        self.products = Products(
            self.launch, dtype, tiles.FLOAT32 if dtype == torch.float32 else chosen
        )
        self._weights: WeakSet[Matrix] = WeakSet()
        self._shapes: set[AttentionShape] = set()

    def identity(self) -> Mapping[str, str]:
        # The tiles are no part of it: all that pass the self-test give the bits of the fixed one.
        return {
            "backend": "cuda",
            "numerics": NUMERICS_VERSION,
            "device": self.launch.chip.name,
            "attention": "triton",
            "triton": triton.__version__,
        }

    def prepare(self, max_rows: int) -> None:
        suite = self.self_test(max_rows)
        suite.compile()
        failure = suite.failure()
        if failure and self.products.tiles != suite.fixed:
            logger.warning("Using one fixed tile, which is slower: on this GPU %s.", failure)
            self.products.tiles = suite.fixed
            suite.compile()
            failure = suite.failure()
        if failure:
            raise StartupError(
                f"On the {self.launch.chip.name}, {failure}, so replies would follow the load; "
                "use another GPU or --device cpu."
            )
        self.launch.serving = True

    def self_test(self, max_rows: int) -> selftest.SelfTest:
        """The check of the caches that this instance made, and of its weights that are alive."""
        return selftest.SelfTest(self.products, self._weights, self._shapes, max_rows)

    def pack(self, parts: Sequence[Weight]) -> Matrix:
        return self._keep(weights.pack(parts, self.device, gated=False))

    def pack_gated(self, gate: Weight, up: Weight) -> Matrix:
        return self._keep(weights.pack([gate, up], self.device, gated=True))

    def pack_experts(self, experts: Sequence[Matrix]) -> Matrix:
        return self._keep(weights.stack(experts))

    def embed(self, token_ids: Tensor, table: Matrix, scale: float = 1.0) -> Tensor:
        return rowwise.embed(self.launch, token_ids, table.values, scale)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.rms_norm(self.launch, x, weight, eps)

    def linear(
        self, x: Tensor, weight: Matrix, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        return self.products.multiply(x, weight, self.dtype, residual, scale)

    def gated_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return self.products.multiply(x, weight, self.dtype)

    def logits(self, x: Tensor, weight: Matrix, scale: float = 1.0) -> Tensor:
        return self.products.multiply(x, weight, torch.float32, scale=scale)

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        return mixture.route(self.launch, logits, top_k, renormalize)

    def expert_up(self, x: Tensor, experts: Tensor, weight: Matrix) -> Tensor:
        return self.products.multiply(x, weight, self.dtype, experts=experts.contiguous())

    def expert_down(
        self,
        x: Tensor,
        experts: Tensor,
        shares: Tensor,
        weight: Matrix,
        residual: Tensor,
        scale: float = 1.0,
    ) -> Tensor:
        results = self.products.multiply(x, weight, torch.float32, experts=experts.contiguous())
        return mixture.combine(self.launch, results, shares, residual, scale)

    def allocate_kv(self, layers: int, pages: int, shape: AttentionShape) -> list[paged.Pages]:
        if shape.head_dim % 8 or shape.head_dim > 256:
            raise StartupError(
                f"The GPU kernels need a head size that is a multiple of 8 up to 256, not "
                f"{shape.head_dim}; use --device cpu."
            )
        self._shapes.add(shape)
        return [paged.allocate(self.device, self.dtype, pages, shape) for _ in range(layers)]

    def plan_attention(self, layout: TokenLayout, shape: AttentionShape) -> Plan:
        return attention_plan.plan(self.launch, layout, shape, self.products.tiles.chunks)

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: paged.Pages,
        plan: Plan,
        head_norms: tuple[Tensor, Tensor, float] | None = None,
    ) -> Tensor:
        return paged.rotate_and_store(
            self.launch, qkv, rotary, cache, plan.layout, plan.shape, head_norms
        )

    def attend(
        self, queries: Tensor, cache: paged.Pages, plan: Plan, scale: float, window: int = 0
    ) -> Tensor:
        return attention.attend(
            self.launch, self.products.tiles, queries, cache, plan, scale, window
        )

    def fetch_masks(self, table: Tensor, wanted: Tensor, patience: float) -> tuple[Tensor, Tensor]:
        return masks.fetch(self.launch, table, wanted, patience)

    def sample(
        self,
        logits: Tensor,
        rows: NDArray[np.void],
        biases: NDArray[np.void],
        history: Tensor,
        masks: Tensor,
    ) -> Tensor:
        return sampler.sample(self.launch, logits, rows, biases, history, masks)

    def logprobs(self, logits: Tensor, token_ids: Tensor, count: int) -> Logprobs:
        return logprobs.logprobs(self.launch, logits, token_ids, count)

    def _keep(self, weight: Matrix) -> Matrix:
        self._weights.add(weight)
        return weight
