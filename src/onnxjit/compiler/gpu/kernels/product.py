"""Matrix products. The operands are terms, so a convolution reads its padded windows without storing them."""

from dataclasses import dataclass

from onnxjit.compiler.gpu import storage
from onnxjit.compiler.gpu.evaluator import Evaluator
from onnxjit.compiler.gpu.kernels.tiles import SIDE, Tile, factor, per_thread
from onnxjit.compiler.gpu.language import GpuKernel
from onnxjit.compiler.loops.heuristics import size_hint
from onnxjit.compiler.loops.jobs import EpilogueJob, Job, buffer_of
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import is_static
from onnxjit.graph.dims import Dim, ceil_div, product, provably_at_most
from onnxjit.graph.dtypes import FLOAT32
from onnxjit.providers.interface import Buffer

# With fewer workgroups than this, smaller tiles put more of a GPU to work.
_FEW_GROUPS = 64


@dataclass(eq=False)
class Product(EpilogueJob):
    """The body is [*batch, *rows, columns]."""

    left: Tensor  # [*batch, *rows, *depth]
    right: Tensor  # [*batch, *depth, columns]
    batch_rank: int

    def inputs(self) -> list[Tensor]:
        return [self.left, self.right, self.body]

    def vector_axis(self) -> None:
        return None  # scattered stores cost less than another kernel

    def multiply_adds(self) -> Dim:
        return self.left.size * self.right.shape[-1]

    def emit(self, k: GpuKernel) -> Dim:
        body, left, right, last = self.body, self.left, self.right, self.body.rank - 1
        batch_axes, row_axes = range(self.batch_rank), range(self.batch_rank, last)
        batches, rows = product(body.shape[: self.batch_rank]), product(body.shape[self.batch_rank : last])
        columns, dtype = body.shape[last], left.term.dtype
        tile = Tile(k, storage.held_as(dtype), *_tile_shape(batches, rows, columns))
        grid = [batches, ceil_div(rows, tile.rows * SIDE), ceil_div(columns, tile.columns * SIDE)]
        batch, row_tile, column_tile = k.unravel(k.group, grid)
        first_row, first_column = row_tile * (tile.rows * SIDE), column_tile * (tile.columns * SIDE)
        in_body, in_left, in_right = (Evaluator(k, x.shape).along(batch_axes, batch) for x in (body, left, right))

        tile.accumulate(
            factor(in_left, left, row_axes, range(last, left.rank), first_row),
            factor(in_right, right, [right.rank - 1], range(self.batch_rank, right.rank - 1), first_column),
            0,
            k.size(product(left.shape[last:])),
        )
        for row_in_tile, column_in_tile, total in tile.results():
            row, column = first_row + row_in_tile, first_column + column_in_tile
            with k.when((row < k.size(rows)) & (column < k.size(columns))):
                place = in_body.along(row_axes, row).at({last: column})
                place.with_accumulator(storage.in_range(total, dtype), body.term).run(body.term)
        return product(grid)


def _tile_shape(batches: Dim, rows: Dim, columns: Dim) -> tuple[int, int]:
    height, width = per_thread(rows), per_thread(columns)
    if size_hint(batches * rows * columns) < _FEW_GROUPS * height * width * SIDE**2:
        return min(height, 2), min(width, 2)
    return height, width


@dataclass(eq=False)
class BlasProduct(Job):
    """A product that the device's own library computes. All three are [batch, rows, columns] in memory."""

    left: Tensor
    right: Tensor
    result: Tensor

    def inputs(self) -> list[Tensor]:
        return [self.left, self.right]

    def writes(self) -> list[Buffer]:
        return [buffer_of(self.result)]

    def multiply_adds(self) -> Dim:
        return self.result.size * self.left.shape[-1]

    def is_possible(self) -> bool:
        layouts = [_layout(x) for x in (self.left, self.right, self.result)]
        return all(layouts) and is_static(layouts[-1][-1], 0) and provably_at_most(1, self.left.shape[-1])

    def emit(self, k: GpuKernel) -> Dim:
        """Nothing is written. The parameters are the four sizes, and each operand's layout."""
        layouts = [number for x in (self.left, self.right, self.result) for number in _layout(x)]
        k.parameters = [*self.result.shape, self.left.shape[-1], *layouts]
        return self.result.size


def _layout(x: Tensor) -> list[Dim]:
    """The offset, the batch's stride, the stride between lines, and whether lines are columns. Empty if it has none."""
    if x.view and x.dtype == FLOAT32 and provably_at_most(0, x.view.strides[0]):
        for along, across in ((2, 1), (1, 2)):
            if is_static(x.view.strides[along], 1) and provably_at_most(x.shape[along], x.view.strides[across]):
                return [x.view.offset, x.view.strides[0], x.view.strides[across], int(along == 1)]
    return []
