"""How a job is divided among threads, and the one task loop that follows from that.

    for each task:                 # the runtime shares these out
        for each of its tiles:     # neighbours in the grid, in C order
            job.tile(k, ranges)

A tile depends on nothing but its ranges, so any code may ask a job for one. How tiles are cut may follow the
number of threads, and so no result may depend on it.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import Index, Vector, where
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel, Odometer
from onnxjit.compiler.loops.jobs import EpilogueJob, Job
from onnxjit.graph.dims import Dim, Shape, ceil_div, is_at_most, maximum, minimum, product

# In operations on one element: a few microseconds, against under one for handing a task to another core.
TASK_WORK = 100_000
# With this many tasks each, threads finish about together.
TASKS_PER_THREAD = 4
_FEW_THREADS = 2


@dataclass(frozen=True)
class Schedule:
    domain: Shape = (1,)  # the axes that tasks divide
    tile: Shape = ()  # a tile's size, at least 1, along the last few of those. Along the others it is 1.
    tiles_per_task: Dim = 1
    widths: tuple[int, ...] = (1,)  # of the vectors that cover the innermost loop, the widest first
    vector_axis: int = -1  # of the job's tensors, counted from the end
    # In place of `tiles_per_task`: so many tasks share the domain evenly. A tile's last range may have any size.
    tasks: Dim | None = None

    @classmethod
    def in_pieces(
        cls,
        domain: Sequence[Dim],
        work: Dim,
        granule: int = 1,
        widths: Sequence[int] = (1,),
        vector_axis: int = -1,
        threads: Dim = 1,
    ) -> Schedule:
        """Tasks of even work, when each position takes `work`. The last axis is cut at multiples of `granule`."""
        work, in_task = maximum(work, 1), task_work(product(domain) * work, threads)
        piece = maximum(in_task // work // granule, 1) * granule
        per_task = maximum(in_task // maximum(minimum(domain[-1], piece) * work, 1), 1)
        return cls(tuple(domain), (piece,), per_task, tuple(widths), vector_axis)

    @property
    def grid(self) -> Shape:
        """How many tiles there are along each axis."""
        first_tiled = len(self.domain) - len(self.tile)
        return *self.domain[:first_tiled], *map(ceil_div, self.domain[first_tiled:], self.tile)


def task_work(whole: Dim, threads: Dim, usual: int = TASK_WORK) -> Dim:
    """Less than usual where most threads would otherwise have nothing to do."""
    least = maximum(2 * usual // threads, usual // 8)
    return minimum(maximum(whole // (2 * threads), least), usual)


def for_many(threads: Dim, many: Dim, few: int) -> Dim:
    """`many` for over two threads, else `few`. Two lose less to uneven shares than to tiles that are not full."""
    are_few = is_at_most(threads, _FEW_THREADS)
    return maximum(many * (1 - are_few) + few * are_few, 1)


def even_pieces(size: Dim, most: Dim, granule: int = 1) -> Dim:
    """The size of the fewest equal pieces of about `most` that cover an axis, as a positive multiple of `granule`."""
    pieces = maximum(ceil_div(size, most), 1)
    return maximum(ceil_div(size, pieces * granule), 1) * granule


class Range(NamedTuple):
    """A tile's share of one axis."""

    start: Vector
    size: Index

    @property
    def stop(self) -> Vector:
        return self.start + self.size


def starts(ranges: Sequence[Range]) -> dict[int, Vector]:
    """As coordinates for an evaluator."""
    return {axis: along.start for axis, along in enumerate(ranges)}


@dataclass(eq=False)
class TiledJob(Job):
    schedule: Schedule = field(default=Schedule(), kw_only=True)
    # Whether `tile` sees the sizes of its tensors and its schedule only as symbols. Layers that differ in
    # those then have their code written once. It suits the kinds of job that networks have many of.
    is_generic: ClassVar[bool] = False

    @abstractmethod
    def scheduled(self, target: Target, threads: Dim) -> Self:
        """This job with its schedule, and with its tensors arranged to suit. Never compare `threads`."""

    @abstractmethod
    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        """Write the code for one tile, which has a range for each axis of the domain."""

    def emit(self, k: CpuKernel) -> Dim:
        schedule = self.schedule
        if isinstance(self, EpilogueJob):
            k.invariants = Evaluator(k).hoist(self.body.term).known
        tiles = _single_tiles(k, schedule) if schedule.tasks is None else _even_share(k, schedule, schedule.tasks)
        for ranges in tiles:
            self.tile(k, ranges)
        return ceil_div(product(schedule.grid), schedule.tiles_per_task) if schedule.tasks is None else schedule.tasks


def _ranges(k: CpuKernel, domain: Shape, position: Sequence[Vector], tile: Shape) -> list[Range]:
    first_tiled = len(position) - len(tile)
    ranges = [Range(coordinate, 1) for coordinate in position[:first_tiled]]
    for axis, size in enumerate(map(k.argument, tile), first_tiled):
        start = position[axis] * size
        ranges.append(Range(start, (k.argument(domain[axis]) - start).at_most(size)))
    return ranges


def _single_tiles(k: CpuKernel, schedule: Schedule) -> Iterator[list[Range]]:
    grid, per_task = schedule.grid, k.argument(schedule.tiles_per_task)
    first = k.task * per_task
    odometer = Odometer(k, [*map(k.argument, grid)], first)
    for _ in k.range(first, (first + per_task).at_most(k.argument(product(grid)))):
        yield _ranges(k, schedule.domain, odometer.next(), schedule.tile)


def _even_share(k: CpuKernel, schedule: Schedule, count: Dim) -> Iterator[list[Range]]:
    """The unit of a share is a tile. Where that would leave threads waiting, it is one position of the last axis."""
    *outer, tiles_in_line = map(k.argument, schedule.grid)
    tasks, length = k.argument(count), k.argument(schedule.domain[-1])
    is_fine = tasks < (k.thread_count() - _FEW_THREADS) * (2 * TASKS_PER_THREAD)
    unit, in_line = where(is_fine, 1, k.argument(schedule.tile[-1])), where(is_fine, length, tiles_in_line)
    units = math.prod(outer, start=in_line)
    done, stop = k.variable(k.task * units // tasks), (k.task + 1) * units // tasks
    with k.forever() as leave_if:
        leave_if(done.value >= stop)
        *position, first = k.unravel(done.value, [*outer, in_line])
        taken = (stop - done.value).at_most(in_line - first)
        done.value += taken
        last = Range(first * unit, (length - first * unit).at_most(taken * unit))
        yield [*_ranges(k, schedule.domain, position, schedule.tile[:-1]), last]
