"""`ExpertKernels` on a GPU."""

from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

from torch import Tensor

from replique.kernels.cuda import weights
from replique.kernels.cuda.products import can_route, compare_tiles, multiply
from replique.kernels.cuda.routing import MANY_PAIRS, Choice, combine, empty_routes, group, route
from replique.kernels.cuda.selftest import ROWS, SKIPPED, Comparison, Gpu, Inputs, Part
from replique.kernels.cuda.weights import Matrix, one_of_each_form
from replique.kernels.experts import ExpertKernels, Routes, Routing
from replique.kernels.linear import Operand


class CudaExperts(Part, ExpertKernels):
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

    def route_up(
        self, x: Operand, logits: Tensor, routing: Routing, weight: Matrix, scales: Tensor | None
    ) -> tuple[Routes, Tensor]:
        if not can_route(self._gpu, weight, len(logits), routing):
            return super().route_up(x, logits, routing, weight, scales)
        routes, choice = empty_routes(self._launch, 1, routing), Choice(logits, scales, routing)
        return routes, multiply(self._gpu, x, weight, routes=routes, choice=choice)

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
            routing = self._routings[matrix]
            yield from compare_tiles(self._gpu, matrix, inputs, fanout=routing.top_k)
            if matrix.gated:
                yield from self._compare_routing(routing, matrix, inputs)
            else:
                yield from self._compare_mixing(routing, matrix.outputs, inputs)
                yield self._check_grouping(routing.experts, inputs)

    def _compare_routing(
        self, routing: Routing, matrix: Matrix, inputs: Inputs
    ) -> Iterator[Comparison]:
        x, logits = (
            inputs.random(2, matrix.inputs),
            inputs.random(2, routing.experts + routing.shared),
        )
        scales = inputs.random(routing.experts).float() if routing.scaled else None
        (lone, product), (both, products) = (
            self.route_up(x[:rows], logits[:rows].float(), routing, matrix, scales)
            for rows in (1, 2)
        )
        fault = "a lone row is routed differently"
        yield Comparison(fault, both.experts[:1], lone.experts)
        yield Comparison(fault, both.weights[:1], lone.weights)
        yield Comparison(fault, products[: routing.top_k], product)

    def _check_grouping(self, total: int, inputs: Inputs) -> Comparison:
        """So many pairs take kernels of their own."""
        experts = (inputs.arange(MANY_PAIRS.value + ROWS) ** 2 // 7 % total)[:, None]
        pairs, tile_experts = group(self._launch, Routes(experts, experts), total, 16)
        found = experts.new_full((len(experts) + 1,), -1)  # Padding goes to the last place.
        owners = tile_experts.repeat_interleave(16)
        found[pairs.where(owners >= 0, -1).clamp(-1, len(experts))] = owners
        return Comparison("rows are grouped with other experts", experts.flatten(), found[:-1])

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
