"""Determinants and inverses of many small matrices, by elimination with partial pivoting. Each lane has a matrix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import Index, Vector, fma, where
from onnxjit.compiler.cpu.kernel import CpuKernel
from onnxjit.compiler.cpu.schedule import Range, Schedule, TiledJob
from onnxjit.compiler.loops.jobs import buffer_of
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim
from onnxjit.providers.interface import Buffer, Failure

_LANES = 8


@dataclass
class _Matrices:
    cells: Pointer
    width: Index

    def cell(self, row: Index, column: Index) -> Pointer:
        return self.cells + (row * self.width + column) * _LANES

    def __getitem__(self, place: tuple[Index, Index]) -> Vector:
        return self.cell(*place).load(0, _LANES)

    def __setitem__(self, place: tuple[Index, Index], value: Vector) -> None:
        self.cell(*place)[0] = value.splat(_LANES)


@dataclass(eq=False)
class Elimination(TiledJob):
    source: Tensor  # [count, size, size], dense
    result: Tensor  # the same for inverses, and [count] for determinants
    singular: Failure | None  # None for determinants

    def inputs(self) -> list[Tensor]:
        return [self.source]

    def writes(self) -> list[Buffer]:
        return [buffer_of(self.result)]

    def scheduled(self, target: Target, threads: Dim) -> Self:
        count, size, _ = self.source.shape
        return replace(self, schedule=Schedule.in_pieces([count], 4 * size * size * size, _LANES))

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        (piece,), side = ranges, self.source.shape[-1]
        source, result, size = k.start_of(self.source), k.start_of(self.result), k.size(side)
        # An inverse grows out of an identity matrix to the right.
        width = side * (2 if self.singular else 1)
        matrices = _Matrices(k.scratch(source.dtype, side * width * _LANES), k.size(width))
        for first in k.range(piece.start, piece.stop, _LANES):
            # Spare lanes repeat the last matrix.
            numbers = [(first + lane).at_most(piece.stop - 1) for lane in range(_LANES)]
            for row in k.range(size):
                for column in k.range(size):
                    for lane, number in enumerate(numbers):
                        matrices.cell(row, column)[lane] = source[(number * size + row) * size + column]
                    if self.singular:
                        matrices[row, size + column] = (row == column).to(source.dtype)
            determinants = self._eliminate(k, matrices, size)
            if self.singular:
                for row in k.range(size):
                    for column in k.range(size):
                        for lane, number in enumerate(numbers):
                            result[(number * size + row) * size + column] = matrices.cell(row, size + column)[lane]
            else:
                for lane, number in enumerate(numbers):
                    result[number] = determinants[lane]

    def _eliminate(self, k: CpuKernel, matrices: _Matrices, size: Index) -> Vector:
        determinants, width = k.variable(k.constant(1, matrices.cells.dtype, _LANES)), matrices.width
        for step in k.range(size):
            for row in k.range(step + 1, size):
                swaps = abs(matrices[row, step]) > abs(matrices[step, step])
                with k.when(swaps.any()):
                    determinants.update_if(swaps, -determinants.value)
                    for column in k.range(step, width):
                        upper, lower = matrices[step, column], matrices[row, column]
                        matrices[step, column] = where(swaps, lower, upper)
                        matrices[row, column] = where(swaps, upper, lower)
            pivot = matrices[step, step]
            determinants.value *= pivot
            if self.singular:
                k.require(self.singular, pivot == 0.0)
            divisor = where(pivot == 0.0, 1.0, pivot)
            for column in k.range(step + 1, width):
                matrices[step, column] /= divisor
            for row in k.range(0 if self.singular else step + 1, size):
                with k.when(row != step):
                    factor = -matrices[row, step]
                    for column in k.range(step + 1, width):
                        matrices[row, column] = fma(factor, matrices[step, column], matrices[row, column])
        return determinants.value
