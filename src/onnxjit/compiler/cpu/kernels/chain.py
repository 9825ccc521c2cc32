"""Several layers as one kernel, so that what passes between them stays in one core's cache.

    for each image and band of its rows:   # one tile
        work out the rows of the expansion that the band's windows reach
        convolve the band, depthwise
        multiply the band's pixels by each product in turn

Any part may be missing. The values that only these layers read are never stored whole: each job is pointed to scratch
memory in their place, and is otherwise as it would be alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import Vector
from onnxjit.compiler.cpu.kernel import CpuKernel
from onnxjit.compiler.cpu.kernels.depthwise import Depthwise
from onnxjit.compiler.cpu.kernels.product import Product
from onnxjit.compiler.cpu.schedule import Range, Schedule, TiledJob
from onnxjit.compiler.loops.jobs import buffer_of
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim, ceil_div, maximum, minimum, product
from onnxjit.providers.interface import Buffer

# Neighbouring bands both work out the rows of the expansion that they share, so a band has this many times more.
_ROWS_FOR_EACH_SHARED = 3
# In multiply-adds. A smaller band is not worth another thread.
_LEAST_BAND_WORK = 100_000


@dataclass(eq=False)
class Chain(TiledJob):
    expansion: Product | None  # which writes the depthwise layer's source, and nothing else
    depthwise: Depthwise | None
    products: list[Product]  # each reads only its own pixel of what the jobs before it write
    passed_on: list[tuple[Buffer, Dim]]  # written after the expansion and read only here; and their channels
    is_generic = True

    @property
    def _jobs(self) -> list[Product | Depthwise]:
        return [job for job in (self.expansion, self.depthwise, *self.products) if job]

    def inputs(self) -> list[Tensor]:
        return [tensor for job in self._jobs for tensor in job.inputs()]

    def writes(self) -> list[Buffer]:
        return [buffer for job in self._jobs for buffer in job.writes()]

    def multiply_adds(self) -> Dim:
        return sum(job.multiply_adds() for job in self._jobs)

    def _image_shape(self) -> Sequence[Dim]:
        """The images, and their rows and width."""
        return self.depthwise.body.shape[:3] if self.depthwise else (1, product(self.products[0].body.shape[:-1]), 1)

    def scheduled(self, target: Target, threads: Dim) -> Self:
        images, rows, width = self._image_shape()
        row_bytes = 4 * width * sum(channels for _, channels in self.passed_on)
        least, granule = 1, 1 if self.depthwise else self.products[0].micro_kernel.rows
        if self.expansion and self.depthwise:
            row_bytes += 4 * self.depthwise.down.stride * product(self.depthwise.source.shape[2:])
            least = max(_ROWS_FOR_EACH_SHARED * self.depthwise.down.reach, 1)
        most = maximum(target.l2_bytes // 4 // maximum(row_bytes, 1), least)
        # As many bands as keep each in the cache, rounded up so that every thread has the same number.
        busy = maximum(minimum(threads, self.multiply_adds() // _LEAST_BAND_WORK), 1)
        sharers = ceil_div(busy, maximum(images, 1))
        bands = maximum(ceil_div(ceil_div(rows, most), sharers) * sharers, 1)
        return replace(
            self,
            expansion=self.expansion and self.expansion.scheduled(target, 1),
            depthwise=self.depthwise and self.depthwise.scheduled(target, 1),
            products=[job.scheduled(target, 1) for job in self.products],
            schedule=Schedule((images, rows), (maximum(ceil_div(rows, bands * granule), 1) * granule,)),
        )

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        ((image, _), rows), (_, height, width) = ranges, self._image_shape()
        pixels = Range((image * k.argument(height) + rows.start) * k.count(width), rows.size * k.count(width))
        for buffer, channels in self.passed_on:
            k.keep_in_scratch(buffer, pixels.start * k.argument(channels), self.schedule.tile[0] * width * channels)
        if self.expansion:
            self._expand(k, image, rows)
        if self.depthwise:
            self.depthwise.convolve_rows(k, image, rows)
        for job in self.products:
            job.multiply_rows(k, pixels)

    def _expand(self, k: CpuKernel, image: Vector, rows: Range) -> None:
        assert self.expansion and self.depthwise
        source, (length, stride, dilation) = self.depthwise.source, self.depthwise.down
        extent, (height, width, channels) = (length - 1) * dilation + 1, map(k.argument, source.shape[1:])
        top = rows.start * stride - k.argument(self.depthwise.pads[0])
        first, end = top.clamp(0, height), (top + (rows.size - 1) * stride + extent).clamp(0, height)
        pixels = Range((image * height + first) * width, (end - first) * width)
        most = ((self.schedule.tile[0] - 1) * stride + extent) * product(source.shape[2:])
        k.keep_in_scratch(buffer_of(source), pixels.start * channels, most)
        self.expansion.multiply_rows(k, pixels)
