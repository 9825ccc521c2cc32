"""Sharing out work that must go in order along some axes, and is independent along the rest."""

from collections.abc import Sequence

from onnxjit.codegen.vectors import Index
from onnxjit.compiler.cpu.schedule import Range, Schedule
from onnxjit.compiler.loops.tensor import Tensor

# Neighbouring lines are divided at multiples of this, which every vector width divides.
GRANULE = 512


def along_lines(tensors: Sequence[Tensor], ordered: range) -> tuple[list[Tensor], range]:
    """Tensors of one shape as [*outer, *ordered, width] over as few axes as possible, and their ordered axes."""
    first, *others = tensors
    groups = range(ordered.start), ordered, range(ordered.stop, first.rank)
    before, along, (*after, width) = (first.runs(group, *others) for group in groups)
    runs = [*before, *after, *along, width]
    return [tensor.merged(runs) for tensor in tensors], range(len(before) + len(after), len(runs) - 1)


def neighbours(schedule: Schedule, piece: Range) -> tuple[Index, Index]:
    """Where a tile's lines start, and how many there are. Few are never divided, and so are compiled in."""
    width = schedule.domain[-1]
    return (0, width) if isinstance(width, int) and width <= GRANULE else piece
