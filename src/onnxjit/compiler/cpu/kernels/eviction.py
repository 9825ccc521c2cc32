"""Moving the rows of a cache forward in place, over those that have left its window."""

from dataclasses import dataclass

from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel, vector_widths
from onnxjit.compiler.loops.jobs import Job, buffer_of
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim
from onnxjit.providers.interface import Buffer


@dataclass(eq=False)
class Eviction(Job):
    cache: Tensor  # dense [batch, heads, rows, size]
    # Both [batch, 1, 1, 1]. Neither is negative, and together they are within the cache.
    kept: Tensor
    evicted: Tensor
    clears: bool  # whether the rows that are vacated become zeros

    def inputs(self) -> list[Tensor]:
        return [self.cache, self.kept, self.evicted]

    def writes(self) -> list[Buffer]:
        return [buffer_of(self.cache)]

    def emit(self, k: CpuKernel) -> Dim:
        batch, heads, rows, size = self.cache.shape
        place = Evaluator(k).at({0: k.task // k.argument(heads)})
        kept, shift = (place.value(count.term) * k.size(size) for count in (self.kept, self.evicted))
        head, widths = (
            k.start_of(self.cache) + k.task * k.argument(rows * size),
            vector_widths(size, k.target.lanes, 64),
        )
        with k.when(shift > 0):
            for position, lanes in k.strips(0, kept, widths):
                head[position] = head.load(position + shift, lanes)
            for position, lanes in k.strips(kept, kept + shift, widths) if self.clears else ():
                head[position] = k.constant(0, head.dtype, lanes)
        return batch * heads
