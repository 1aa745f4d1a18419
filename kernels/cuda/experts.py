"""`ExpertKernels` on a GPU."""

from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

from torch import Tensor

from replique.kernels.cuda import weights
from replique.kernels.cuda.products import compare_tiles, multiply
from replique.kernels.cuda.routing import combine, route
from replique.kernels.cuda.selftest import ROWS, SKIPPED, Comparison, Gpu, Inputs, Part
from replique.kernels.cuda.weights import Matrix, one_of_each_form
from replique.kernels.experts import Routes, Routing
from replique.kernels.linear import Operand


class CudaExperts(Part):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._routings: WeakKeyDictionary[Matrix, Routing] = WeakKeyDictionary()

    def pack(self, experts: Sequence[Matrix], routing: Routing) -> Matrix:
        matrix = weights.stack(experts)
        self._routings[matrix] = routing
        return matrix

    def route(self, logits: Tensor, routing: Routing, scales: Tensor | None = None) -> Routes:
        return route(self._launch, logits, routing, scales)

    def up(self, x: Operand, routes: Routes, weight: Matrix) -> Tensor:
        return multiply(self._gpu, x, weight, routes=routes)

    def down(
        self,
        x: Tensor,
        routes: Routes,
        weight: Matrix,
        residual: Tensor | None,
        scale: float = 1.0,
        shared: Tensor | None = None,
    ) -> Tensor:
        products = multiply(self._gpu, x, weight, routes=routes)
        return combine(self._launch, products, routes, residual, scale, shared, self._gpu.dtype)

    def self_test(self, inputs: Inputs) -> Iterator[Comparison]:
        for matrix in one_of_each_form(self._routings):
            yield from compare_tiles(self._gpu, matrix, inputs)
            if not matrix.gated:
                yield from self._compare_mixing(self._routings[matrix], matrix.outputs, inputs)

    def _compare_mixing(self, routing: Routing, width: int, inputs: Inputs) -> Iterator[Comparison]:
        logits, residual = (
            inputs.random(ROWS, routing.experts + routing.shared).float(),
            inputs.random(ROWS, width),
        )
        products = inputs.random(ROWS, routing.top_k, width).float()
        scales = inputs.random(routing.experts).float() if routing.scaled else None

        def mix(first: int, adds: bool) -> Tensor:
            routes = self.route(logits[first:], routing, scales)
            added = residual[first:] if adds else None
            shared = residual[first:].float() if routing.shared else None
            return combine(
                self._launch, products[first:].clone(), routes, added, 0.3, shared, residual.dtype
            )

        for adds in (False, True):
            whole, rest = mix(0, adds), mix(SKIPPED, adds)
            yield Comparison("a sum of experts follows its row's place", whole[SKIPPED:], rest)
