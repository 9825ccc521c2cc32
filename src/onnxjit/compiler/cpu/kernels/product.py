"""The matrix product behind MatMul and every convolution, with its epilogue.

    for each batch, block of columns and block of rows:   # one task
        for each strip of rows:
            multiply the strip by the block's panels, into a small buffer
            run the epilogue over that buffer

A block of panels stays in the second-level cache while the rows go by, and a strip stays in the
first while the panels do, so the depth is never cut. Tasks are ordered so that a thread keeps its block.
"""

from collections.abc import Callable
from dataclasses import dataclass

from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.vectors import I64, U8, Index, Vector
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel, Odometer, dot, vector_widths
from onnxjit.compiler.cpu.kernels.tiles import Strip, Tile
from onnxjit.compiler.loops.jobs import EpilogueJob, buffer_of
from onnxjit.compiler.loops.tensor import Tensor, index_of
from onnxjit.compiler.loops.terms import Group
from onnxjit.graph.dims import Dim, ceil_div, maximum, minimum, product

# This block and the next, which is being fetched, fit a 512 KiB cache with room for the rows.
_BLOCK_BYTES = 160 << 10
_MAX_BLOCK_COLUMNS = 256
# In multiply-adds: about ten microseconds.
_TASK_WORK = 400_000
_MIN_TASK_STRIPS = 2
# Fewer rows than this take as long, waiting for the panels.
_ROWS_BOUND_BY_MEMORY = 3


@dataclass(eq=False)
class Product(EpilogueJob):
    """The body ranges over [*batch, *rows, columns]."""

    left: Tensor  # [*batch, *rows, *taps, run], in memory and contiguous along the run
    right: Tensor  # [*batch, panels, a panel's elements], in memory, each batch dense
    batch_rank: int
    tile: Tile

    def inputs(self) -> list[Tensor]:
        return [self.body, self.left, self.right]

    def vector_axis(self) -> int:
        return self.body.rank - 1

    @property
    def _taps(self) -> slice:
        return slice(self.body.rank - 1, -1)

    def _depth(self) -> Dim:
        return product(self.left.shape[self._taps]) * self.tile.depth_of(self.left.shape[-1])

    def multiply_adds(self) -> Dim:
        return self.body.size * self._depth()

    def _arranged(self) -> tuple[Tensor, int]:
        """The body, and where each row and each batch of panels begins, over as few axes as possible."""
        body, last = self.body, self.body.rank - 1
        rows = self.left.reindexed(body.shape, [*([(axis, 1)] for axis in range(last)), []])
        panels = self.right.reindexed(body.shape, [[(axis, 1)] * (axis < self.batch_rank) for axis in range(body.rank)])
        joint = body.with_term(Group((body.term, index_of(rows), index_of(panels))))
        joint, (batch_rank, _, _) = joint.coalesced(range(self.batch_rank), range(self.batch_rank, last), [last])
        return joint, batch_rank

    def _blocking(self, row_count: Dim) -> tuple[Dim, Dim]:
        """A task's panels and rows."""
        tile, (panels, panel_size) = self.tile, self.right.shape[-2:]
        strips, row_work = ceil_div(row_count, tile.rows), maximum(self._depth() * tile.columns, 1)
        panel_bytes = row_work * tile.sums.itemsize if tile.expansion() else panel_size * tile.right.itemsize
        cached = minimum(_BLOCK_BYTES // maximum(panel_bytes, 1), _MAX_BLOCK_COLUMNS // tile.columns)
        # Many rows want wide blocks, so that they are read few times. Few rows leave only columns to share out.
        panel_work = row_work * maximum(row_count, _ROWS_BOUND_BY_MEMORY)
        shared_out = minimum(maximum(panels // 8, _TASK_WORK // 8 // panel_work), _TASK_WORK // panel_work)
        widest = maximum(minimum(cached, maximum(shared_out, strips // 2)), 1)
        block_panels = maximum(ceil_div(panels, maximum(ceil_div(panels, widest), 1)), 1)
        task_strips = maximum(_TASK_WORK // (row_work * tile.rows * block_panels), _MIN_TASK_STRIPS)
        return block_panels, task_strips * tile.rows

    def _tap_offsets(self, k: CpuKernel) -> tuple[Pointer, Index]:
        sizes, strides = self.left.shape[self._taps], k.strides_of(self.left)[self._taps]
        offsets, count = k.scratch(I64, product(sizes)), k.count(product(sizes))
        odometer = Odometer(k, [*map(k.count, sizes)], 0)
        for tap in k.range(count):
            offsets[tap] = dot(odometer.next(), strides)
        return offsets, count

    def emit(self, k: CpuKernel) -> Dim:
        tile, (joint, batch_rank) = self.tile, self._arranged()
        body, row_start, panels_start = joint.term.operands
        batch_shape, row_shape, columns = joint.shape[:batch_rank], joint.shape[batch_rank:-1], joint.shape[-1]
        row_count, panels = product(row_shape), self.right.shape[-2]
        block_panels, task_rows = self._blocking(row_count)
        blocks, row_blocks = ceil_div(panels, block_panels), ceil_div(row_count, task_rows)

        *batch, block, row_block = k.unravel(
            k.task, [*map(k.count, batch_shape), k.argument(blocks), k.argument(row_blocks)]
        )
        place = Evaluator(k).at(dict(enumerate(batch))).hoist(body)
        first_panel, panel_size = block * k.argument(block_panels), k.argument(self.right.shape[-1])
        panel_count = (k.argument(panels) - first_panel).at_most(k.argument(block_panels))
        first_column = first_panel * tile.columns
        width = (k.argument(columns) - first_column).at_most(panel_count * tile.columns)
        right = k.buffer(buffer_of(self.right)) + (place.value(panels_start) + first_panel * panel_size)
        multiply = self._multiplier(k, right, panel_count, block, row_count, block_panels)

        taps = self._tap_offsets(k)
        sums, sums_stride = k.scratch(tile.sums, tile.rows * _MAX_BLOCK_COLUMNS), panel_count * tile.columns
        row_offsets = k.stack(I64, tile.rows)
        coordinates = {axis: k.stack(I64, tile.rows) for axis in range(batch_rank, joint.rank - 1)}
        first_row = row_block * k.argument(task_rows)
        end_row = (first_row + k.argument(task_rows)).at_most(k.argument(row_count))
        odometer = Odometer(k, [*map(k.argument, row_shape)], first_row)
        # Each strip fetches its share of the next block.
        block_bytes, strips = panel_count * panel_size * tile.right.itemsize, k.argument(ceil_div(row_count, tile.rows))
        share, step = block_bytes // strips, tile.bytes_between_prefetches() // strips
        for strip_start in k.range(first_row, end_row, tile.rows):
            height = (end_row - strip_start).at_most(tile.rows)
            for row in k.range(height):
                position = dict(zip(coordinates, odometer.next(), strict=True))
                row_offsets[row] = place.at(position).value(row_start)
                for axis, coordinate in position.items():
                    coordinates[axis][row] = coordinate
            left, run = k.buffer(buffer_of(self.left)) + first_panel * tile.shift, k.argument(self.left.shape[-1])
            ahead = right.view(U8) + (block_bytes + strip_start // tile.rows * share)
            multiply(Strip(height, left, row_offsets, *taps, run, right, panel_count, sums, sums_stride, ahead, step))
            for row in k.range(height):
                in_row = place.at({axis: column[row] for axis, column in coordinates.items()}).hoist(body)
                for column, lanes in k.strips(0, width, vector_widths(columns, tile.lanes, tile.widest)):
                    total = sums.load(row * sums_stride + column, lanes)
                    in_row.at({joint.rank - 1: first_column + column}, lanes).with_accumulator(total).run(body)
        return product(batch_shape) * blocks * row_blocks

    def _multiplier(
        self, k: CpuKernel, right: Pointer, panels: Vector, block: Vector, rows: Dim, most_panels: Dim
    ) -> Callable[[Strip], None]:
        """Expands the block if its panels are compressed and there are rows enough; such products have no batch."""
        expansion = self.tile.expansion()
        if expansion is None:
            return lambda strip: k.call(self.tile.routine(), *strip)
        expanded = k.scratch(expansion.tile.right, most_panels * self._depth() * self.tile.columns)
        has_many_rows, depth = k.argument(rows) > expansion.few_rows, k.argument(self._depth())
        with k.when(has_many_rows), k.unless_repeated(block):
            for panel in k.range(panels):
                source = right + panel * k.argument(self.right.shape[-1])
                k.call(expansion.routine, source, depth, expanded + panel * depth * self.tile.columns)

        def multiply(strip: Strip) -> None:
            with k.when(has_many_rows):
                k.call(expansion.tile.routine(), *strip._replace(right=expanded))
            with k.when(~has_many_rows):
                k.call(self.tile.routine(), *strip)

        return multiply
