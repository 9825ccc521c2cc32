"""Convolution in groups so narrow that several share a vector, such as depthwise. The filters run along the lanes.

A tile is a few neighbouring outputs of one row. Each input that they share is loaded once for all
of them. The border is masked, not stored.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import F32, I32, I64, Vector, fma, where
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel, covering_widths
from onnxjit.compiler.cpu.schedule import TASK_WORK, Range, Schedule, TiledJob, task_work
from onnxjit.compiler.loops.jobs import EpilogueJob
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim, maximum

# In outputs. Loading the weights and the inputs that overlap the next tile costs about as much as this many more.
_TILE_OVERHEAD = 3
MAX_TAPS_IN_ROW = 32


class Taps(NamedTuple):
    """A filter along one axis."""

    length: int
    stride: int
    dilation: int

    @property
    def phases(self) -> int:
        """How many remainders by the stride the taps may have."""
        return min(self.stride, (self.length - 1) * self.dilation + 1)

    @property
    def reach(self) -> int:
        """How many strides beyond its first tap an output reads."""
        return (self.length - 1) * self.dilation // self.stride

    def readers(self, outputs: int) -> dict[int, list[tuple[int, int]]]:
        """For each input column of a tile, the outputs that read it and with which tap."""
        found = defaultdict(list)
        for output in range(outputs):
            for tap in range(self.length):
                found[output * self.stride + tap * self.dilation].append((output, tap))
        return dict(sorted(found.items()))


class Group(NamedTuple):
    channels: int
    filters: int


@dataclass(eq=False)
class Depthwise(EpilogueJob, TiledJob):
    """The body ranges over [batch, height, width, filters]. There must be a vector's worth of filters."""

    source: Tensor  # [batch, height, width, channels], in memory and contiguous along the channels
    weights: Tensor  # [height, width, channels of a group, filters], dense
    down: Taps
    across: Taps
    group: Group
    pads: list[Dim]  # above, and on the left
    outputs: int = field(default=0, kw_only=True)  # of a tile
    is_generic = True

    def inputs(self) -> list[Tensor]:
        return [self.body, self.source, self.weights]

    def vector_axis(self) -> int:
        return 3

    def _depth(self) -> int:
        return self.down.length * self.across.length * self.group.channels

    def multiply_adds(self) -> Dim:
        return self.body.size * self._depth()

    def scheduled(self, target: Target, threads: Dim) -> Self:
        *pixels, filters = self.body.shape
        outputs = _tile_outputs(target, pixels[-1])
        tile_work = maximum(outputs * filters * self._depth(), 1)
        widths = covering_widths(filters, target.lanes, 2 * target.lanes)[:1]
        per_task = maximum(task_work(self.multiply_adds(), threads, 2 * TASK_WORK) // tile_work, 1)
        schedule = Schedule(tuple(pixels), (outputs,), per_task, widths)
        return replace(self, outputs=outputs, schedule=schedule)

    def convolve_rows(self, k: CpuKernel, image: Vector, rows: Range) -> None:
        width = k.argument(self.body.shape[2])
        for row in k.range(rows.start, rows.stop):
            for first in k.range(0, width, self.outputs):
                self.tile(k, [Range(image, 1), Range(row, 1), Range(first, (width - first).at_most(self.outputs))])

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        body, ((image, _), (row, _), pixels) = self.body.term, ranges
        source, (image_stride, row_stride, pixel_stride, _) = k.start_of(self.source), k.strides_of(self.source)
        filters, sums = k.argument(self.body.shape[3]), k.scratch(F32, self.outputs * self.body.shape[3])
        taps, stride, dilation = k.argument(self.down.length), k.argument(self.down.stride), k.count(self.down.dilation)
        # The rows of the kernel that fall inside the image.
        top = row * stride - k.argument(self.pads[0])
        low = ((-top).at_least(0) + dilation - 1) // dilation
        high = (((k.argument(self.source.shape[1]) - top).at_least(0) + dilation - 1) // dilation).at_most(taps)
        k.call(
            _convolve_tile(k.target, self.across, self.group, self.outputs),
            source + (image * image_stride + (top + low * dilation) * row_stride),
            dilation * row_stride,
            high - low,
            pixel_stride,
            pixels.start * self.across.stride - k.argument(self.pads[1]),
            k.argument(self.source.shape[2]),
            k.start_of(self.weights) + low * (self.across.length * self.group.channels) * filters,
            filters,
            sums,
        )
        for pixel in k.range(pixels.size):
            place = Evaluator(k).at({0: image, 1: row, 2: pixels.start + pixel}).hoist(body)
            for first, lanes in k.covering(0, filters, self.schedule.widths):
                place.at({3: first}, lanes).with_accumulator(sums.load(pixel * filters + first, lanes)).run(body)


def _tile_outputs(target: Target, width: Dim) -> int:
    """The best fit among a few sizes, since each has a routine of its own. The sums leave room for a row of taps."""
    sizes = (8, 10, 14) if target.tile_rows * target.tile_columns >= 16 * target.lanes else (7, 8)
    if not isinstance(width, int):
        return 8
    return min(sizes, key=lambda size: -(-width // size) * (size + _TILE_OVERHEAD))


@functools.cache
def _convolve_tile(target: Target, row: Taps, group: Group, outputs: int) -> Routine:
    f = Function("depthwise_tile", target)
    source, row_stride, rows = f.pointer_parameter(F32), f.parameter(), f.parameter()
    pixel_stride, left, width = f.parameter(), f.parameter(), f.parameter()
    weights, filters, result = f.pointer_parameter(F32), f.parameter(), f.pointer_parameter(F32)
    readers, lanes = row.readers(outputs), target.lanes
    # A vector of filters reads `span` channels, among which each lane's group starts here.
    span, group_starts = (
        lanes // group.filters * group.channels,
        [n // group.filters * group.channels for n in range(lanes)],
    )
    is_inside = (left >= 0) & (left + max(readers) < width)
    offsets, masks = f.stack(I64, len(readers)), f.stack(I32, len(readers))
    # The next tile's share of the newest row is contiguous, but is read in an order that no prefetcher follows.
    ahead = source + (rows - 1) * row_stride + (left + max(readers) + 1) * pixel_stride

    for is_masked in (False, True):
        with f.when((~is_inside & (width > 0)) if is_masked else is_inside | (width == 0)):
            for number, column in enumerate(readers if is_masked else ()):
                offsets[number] = (left + column).clamp(0, width - 1) * pixel_stride
                masks[number] = where((left + column >= 0) & (left + column < width), f.constant(-1, I32), 0)
            for position in f.range(0, filters, lanes):
                first = position.at_most(filters - lanes)  # the last vector overlaps the one before
                for line in range(0, outputs * row.stride * span, 16):
                    ahead.prefetch(position // (lanes // span) * outputs * row.stride + line)
                sums = [f.variable(f.constant(0, F32, lanes)) for _ in range(outputs)]
                for tap_row in f.range(where(width > 0, rows, 0)):
                    inputs = source + tap_row * row_stride + first // (lanes // span)
                    for channel in range(group.channels):
                        taps = weights + (tap_row * (row.length * group.channels) + channel) * filters + first
                        loaded = [taps.load(filters * (tap * group.channels), lanes) for tap in range(row.length)]
                        for number, (column, uses) in enumerate(readers.items()):
                            if is_masked:
                                value = (inputs.load(offsets[number], span).view(I32) & masks[number]).view(F32)
                            else:
                                value = (inputs + left * pixel_stride).load(column * pixel_stride, span)
                            if group.filters > 1:
                                value = value.shuffle([start + channel for start in group_starts])
                            for output, tap in uses:
                                sums[output].value = fma(value, loaded[tap], sums[output].value)
                for output, total in enumerate(sums):
                    result[output * filters + first] = total.value
    return f.finish()
