"""Sharing out work that must go in order along some axes, and is independent along the rest."""

from collections.abc import Iterator, Sequence

from onnxjit.codegen.vectors import Index, Vector
from onnxjit.compiler.cpu.kernel import CpuKernel, Odometer
from onnxjit.compiler.cpu.kernels.loop import TASK_WORK
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim, ceil_div, maximum, minimum, product

# Neighbouring lines are divided at multiples of this, which every vector width divides.
GRANULE = 512


def along_lines(body: Tensor, outer: Sequence[int], ordered: Sequence[int], inner: Sequence[int]) -> tuple[Tensor, int]:
    """The body as [*outer, *ordered, width] over as few axes as possible, and how many of them are outer."""
    body, (before, along, _) = body.coalesced(outer, ordered, inner)
    last = body.rank - 1
    order = [*range(before), *range(before + along, last), *range(before, before + along), last]
    return body.transposed(order), last - along


class Lines:
    """There are `width` neighbouring lines at each position of the outer axes, and each takes `work` operations."""

    def __init__(self, k: CpuKernel, outer: Sequence[Dim], width: Dim, work: Dim) -> None:
        self._k, self._outer, self._width = k, outer, width
        self._piece = maximum(TASK_WORK // maximum(work, 1) // GRANULE, 1) * GRANULE
        self._pieces = ceil_div(width, self._piece)
        self._units = product(outer) * self._pieces
        self._per_task = maximum(TASK_WORK // maximum(minimum(width, self._piece) * work, 1), 1)
        self.tasks = ceil_div(self._units, self._per_task)

    def of_task(self) -> Iterator[tuple[dict[int, Vector], Index, Index]]:
        """A loop over this task's share: the outer coordinates, and where the neighbours start and stop."""
        k = self._k
        per_task = k.argument(self._per_task)
        first = k.task * per_task
        odometer = Odometer(k, [*map(k.argument, self._outer), k.argument(self._pieces)], first)
        for _ in k.range(first, (first + per_task).at_most(k.argument(self._units))):
            *coordinates, number = odometer.next()
            if isinstance(self._width, int) and self._width <= GRANULE:
                yield dict(enumerate(coordinates)), 0, self._width
            else:
                piece = k.argument(self._piece)
                start = number * piece
                yield dict(enumerate(coordinates)), start, (start + piece).at_most(k.argument(self._width))
