"""`LinearKernels` on a GPU."""

from collections.abc import Iterator, Sequence
from weakref import WeakSet

import torch
from torch import Tensor

from replique.kernels.cuda import rowwise, weights
from replique.kernels.cuda.products import compare_tiles, multiply
from replique.kernels.cuda.selftest import Comparison, Gpu, Inputs, Part
from replique.kernels.cuda.weights import Matrix, one_of_each_form
from replique.kernels.linear import DenseWeight, Epilogue, Operand, Weight


class CudaLinear(Part):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._matrices: WeakSet[Matrix] = WeakSet()

    def pack(self, parts: Sequence[Weight], epilogue: Epilogue) -> Matrix:
        gpu = self._gpu
        fp8_cores = gpu.launch.chip.capability >= 89 and gpu.dtype.itemsize == 2
        matrix = weights.pack(parts, epilogue, gpu.launch.device, fp8_cores)
        gpu.has_fp8_inputs |= matrix.fp8_inputs
        self._matrices.add(matrix)
        return matrix

    def unpack(self, weight: Matrix, expert: int = 0) -> DenseWeight:
        def own(tensor: Tensor) -> Tensor:
            rows = tensor.chunk(weight.experts)[expert]
            return torch.cat([rows[0::2], rows[1::2]]) if weight.gated else rows

        return DenseWeight(own(weight.values), None if weight.bias is None else own(weight.bias))

    def multiply(
        self,
        x: Operand,
        weight: Matrix,
        residual: Tensor | None = None,
        delta: Tensor | None = None,
    ) -> Tensor:
        return multiply(self._gpu, x, weight, residual, delta=delta)

    def embed(self, token_ids: Tensor, table: Matrix, scale: float = 1.0) -> Tensor:
        return rowwise.embed(self._launch, token_ids, table.values, scale)

    def self_test(self, inputs: Inputs) -> Iterator[Comparison]:
        for matrix in one_of_each_form(self._matrices):
            yield from compare_tiles(self._gpu, matrix, inputs)
            if matrix.epilogue.float32 and not matrix.bits and not matrix.fp8_inputs:
                rows = self.embed(inputs.arange(1), matrix)
                yield Comparison("an embedding differs from its table", matrix.values[:1], rows)
