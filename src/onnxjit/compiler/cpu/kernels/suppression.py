"""Non-maximum suppression.

    for each image and class:                     # shared among tasks
        make a heap of the boxes that score enough
        until the heap is empty, or enough are kept:
            take its best, and keep that unless it overlaps one of those kept, a vector of them at a time

A second job joins what each class has kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import I32, I64, Vector
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel
from onnxjit.compiler.cpu.kernels.ranking import Entries, Entry, ascending, key_dtype
from onnxjit.compiler.cpu.schedule import Range, Schedule, TiledJob
from onnxjit.compiler.loops.jobs import buffer_of
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim
from onnxjit.providers.interface import Buffer

# In operations on one element: what a box costs, between the many that score too little and the few that do not.
_BOX_WORK = 10


class _Box(NamedTuple):
    top: Vector
    left: Vector
    bottom: Vector
    right: Vector
    area: Vector

    def overlap(self, other: "_Box") -> Vector:
        """The intersection over the union. Where that is NaN, neither box suppresses the other."""
        height = self.bottom.at_most(other.bottom) - self.top.at_least(other.top)
        width = self.right.at_most(other.right) - self.left.at_least(other.left)
        shared = height.at_least(0.0) * width.at_least(0.0)
        return shared / (self.area + other.area - shared)


@dataclass(eq=False)
class Suppression(TiledJob):
    scores: Tensor  # [images, classes, boxes]
    is_candidate: Tensor  # likewise
    edges: tuple[Tensor, ...]  # top, left, bottom and right, each [images, boxes]
    limit: Tensor  # a scalar
    most_overlap: Tensor  # a scalar
    kept: Tensor  # [images, classes, room], dense: positions in the flattened scores
    counts: Tensor  # [images, classes], dense

    def inputs(self) -> list[Tensor]:
        return [self.scores, self.is_candidate, *self.edges, self.limit, self.most_overlap]

    def writes(self) -> list[Buffer]:
        return [buffer_of(self.kept), buffer_of(self.counts)]

    def work(self) -> Dim:
        return self.scores.size * self.kept.shape[-1]

    def scheduled(self, target: Target, threads: Dim) -> Self:
        *groups, boxes = self.scores.shape
        return replace(self, schedule=Schedule.in_pieces([*groups, 1], boxes * _BOX_WORK))

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        (image, _), (label, _), _ = ranges
        _, classes, boxes = self.scores.shape
        room, dtype, lanes = self.kept.shape[-1], self.edges[0].term.dtype, k.target.lanes
        heap = Entries(k.scratch(key_dtype(self.scores.term.dtype), boxes), k.scratch(I64, boxes))
        columns = [k.scratch(dtype, room + lanes) for _ in _Box._fields]
        limit = Evaluator(k).value(self.limit.term).at_most(k.argument(room))
        most_overlap = Evaluator(k).value(self.most_overlap.term)

        group = image * k.argument(classes) + label
        kept, count = k.start_of(self.kept) + group * k.argument(room), k.variable(0)
        waiting = k.variable(self._candidates(Evaluator(k).at({0: image, 1: label}), heap))
        with k.forever() as leave_if:
            leave_if((waiting.value == 0) | (count.value >= limit))
            best = -heap.positions[0]
            waiting.value -= 1
            heap.sink(heap.get(waiting.value), 0, waiting.value)

            place = Evaluator(k).at({0: image, 1: best})
            top, left, bottom, right = (place.value(edge.term) for edge in self.edges)
            box, first = _Box(top, left, bottom, right, (bottom - top) * (right - left)), k.variable(0)
            with k.forever() as stop_if:
                stop_if(first.value >= count.value)
                others = _Box(*(column.load(first.value, lanes) for column in columns))
                is_kept = k.constants(range(lanes), I32) < (count.value - first.value).at_most(lanes).to(I32)
                stop_if(((others.overlap(box) > most_overlap) & is_kept).any())
                first.value += lanes
            with k.when(first.value >= count.value):
                for column, number in zip(columns, box, strict=True):
                    column[count.value] = number
                kept[count.value] = group * k.argument(boxes) + best
                count.value += 1
        k.start_of(self.counts)[group] = count.value

    def _candidates(self, row: Evaluator, heap: Entries) -> Vector:
        """Fill the heap, and give its size. Scores and positions are negated, so that its root is the best."""
        k, size = row.k, row.k.variable(0)
        row.hoist(self.is_candidate.term)
        for first, lanes in k.strips(0, k.argument(self.scores.shape[-1]), [k.target.lanes, 1]):
            with k.when(row.at({2: first}, lanes).value(self.is_candidate.term).any()):
                for position in k.range(first, first + lanes):
                    place = row.at({2: position})
                    heap.put(size.value, Entry(ascending(-place.value(self.scores.term)), -position))
                    size.value += place.value(self.is_candidate.term).to(I64)
        parents = size.value >> 1
        for done in k.range(parents):
            slot = parents - 1 - done
            heap.sink(heap.get(slot), slot, size.value)
        return size.value


@dataclass(eq=False)
class Join(TiledJob):
    """The first `counts` elements of each row, one after another. All are dense."""

    rows: Tensor
    counts: Tensor
    joined: Tensor
    total: Tensor

    def inputs(self) -> list[Tensor]:
        return [self.rows, self.counts]

    def writes(self) -> list[Buffer]:
        return [buffer_of(self.joined), buffer_of(self.total)]

    def scheduled(self, target: Target, threads: Dim) -> Self:
        return self

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        joined, total = k.start_of(self.joined), k.variable(0)
        for number in k.range(k.argument(self.counts.size)):
            row = k.start_of(self.rows) + number * k.argument(self.rows.shape[-1])
            for position in k.range(k.start_of(self.counts)[number]):
                joined[total.value] = row[position]
                total.value += 1
        k.start_of(self.total)[0] = total.value
