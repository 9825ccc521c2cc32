"""Lazy tensors: a term and the shape that it ranges over. Nothing here touches memory or adds a guard."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from onnxjit.compiler.loops import terms
from onnxjit.compiler.loops.heuristics import size_hint
from onnxjit.compiler.loops.terms import Apply, Check, Constant, Convert, Index, Load, Term, is_static
from onnxjit.graph.dims import Dim, Shape, concrete, exact_quotient, product, same, simplify
from onnxjit.graph.dtypes import BOOL, INT64, DType
from onnxjit.providers.interface import Buffer, Failure

# For each axis of a view: the axes of its source that it moves along, and by how much.
Moves = Sequence[Sequence[tuple[int, Dim]]]


def dense_strides(shape: Sequence[Dim], order: Sequence[int] | None = None) -> Shape:
    """For a buffer that holds the axes in this order, the outermost first."""
    strides: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


class View(NamedTuple):
    buffer: Buffer
    offset: Dim
    strides: Shape


@dataclass(frozen=True, eq=False)
class Tensor:
    term: Term
    shape: Shape
    dtype: DType
    # The strides of the memory behind it, as size hints, which decide its layout when stored. 0 where there are none.
    stride_hints: tuple[float, ...]
    # The nodes whose work it holds, until it is stored.
    labels: frozenset[str] = frozenset()

    @classmethod
    def of(cls, buffer: Buffer, shape: Sequence[Dim], order: Sequence[int] | None = None) -> Tensor:
        strides = dense_strides(shape, order)
        at = Index(0, _without_units(strides, shape))
        return cls(Load(buffer, at), tuple(shape), buffer.dtype, tuple(map(size_hint, strides)))

    @classmethod
    def filled(cls, number: float, dtype: DType, shape: Sequence[Dim] = ()) -> Tensor:
        return cls(Constant(number, terms.register_dtype(dtype)), tuple(shape), dtype, (0,) * len(shape))

    @classmethod
    def counting(cls, shape: Sequence[Dim], axis: int | None, start: Dim = 0, step: Dim = 1) -> Tensor:
        """`start + step * coordinate` along one axis."""
        strides = _without_units([step if i == axis else 0 for i in range(len(shape))], shape)
        return cls(Index(start, strides), tuple(shape), INT64, (0,) * len(shape))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def view(self) -> View | None:
        """Where it lies, if it is simply memory."""
        if not terms.is_plain_load(self.term) or self.term.buffer.dtype != self.dtype:
            return None
        return View(self.term.buffer, self.term.index.offset, self.term.index.strides)

    @property
    def number(self) -> Any:
        """The float or int that it holds throughout, or None."""
        return self.term.number if isinstance(self.term, Constant) else None

    @property
    def long_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if not is_static(size, 1)]

    def order(self, innermost: int | None = None) -> list[int]:
        """The axes in the order that suits its memory, the outermost first."""
        axes = list(range(self.rank))
        if all(self.stride_hints[axis] for axis in self.long_axes):
            ranked = iter(sorted(self.long_axes, key=lambda axis: -self.stride_hints[axis]))
            axes = [next(ranked) if axis in self.long_axes else axis for axis in axes]
        return axes if innermost is None else [*(axis for axis in axes if axis != innermost), innermost]

    def with_term(self, term: Term, dtype: DType | None = None) -> Tensor:
        return Tensor(term, self.shape, dtype or self.dtype, self.stride_hints, self.labels)

    # Views

    def reindexed(self, shape: Sequence[Dim], moves: Moves, origin: Sequence[Dim] = ()) -> Tensor:
        moves = [() if is_static(size, 1) else move for size, move in zip(shape, moves, strict=True)]

        def change(index: Index) -> Index:
            offset = sum((start * stride for start, stride in zip(origin, index.strides, strict=False)), index.offset)
            strides = (sum(step * index.strides[axis] for axis, step in move) for move in moves)
            return Index(offset, tuple(strides), index.bound)

        stride_hints = tuple(sum(size_hint(step) * self.stride_hints[axis] for axis, step in move) for move in moves)
        return Tensor(self.term.reindexed(change), tuple(map(simplify, shape)), self.dtype, stride_hints, self.labels)

    def transposed(self, order: Sequence[int]) -> Tensor:
        """Axes that are left out must have size 1."""
        return self.reindexed([self.shape[axis] for axis in order], [[(axis, 1)] for axis in order])

    def untransposed(self, order: Sequence[int]) -> Tensor:
        return self.transposed([order.index(axis) for axis in range(self.rank)])

    def narrowed(self, axis: int, start: Dim, size: Dim, step: Dim = 1) -> Tensor:
        shape = [size if i == axis else other for i, other in enumerate(self.shape)]
        moves = [[(i, step if i == axis else 1)] for i in range(self.rank)]
        return replace(
            self.reindexed(shape, moves, [start if i == axis else 0 for i in range(self.rank)]),
            stride_hints=self.stride_hints,
        )

    def broadcast(self, shape: Sequence[Dim]) -> Tensor:
        added = len(shape) - self.rank
        repeats = []
        for size, wanted in zip(self.shape, shape[added:], strict=True):
            # Such a size has been guarded as 1, even if it is not a plain 1.
            is_stretched = concrete(size) == 1 and concrete(wanted) != 1
            repeats.append(is_static(size, 1) or is_stretched)
        if not added and repeats == [is_static(wanted, 1) for wanted in shape]:
            return replace(self, shape=tuple(shape))
        kept = [[] if is_repeated else [(axis, 1)] for axis, is_repeated in enumerate(repeats)]
        return self.reindexed(shape, [[]] * added + kept)

    def looked_up(self, positions: Mapping[int, Tensor], moves: Moves) -> Tensor:
        """Read memory at computed positions along some axes, which must be in range, and along the rest by `moves`."""
        assert self.view is not None
        steps = [(at, self.view.strides[axis]) for axis, at in positions.items()]
        shifts = [at if is_static(stride, 1) else at * at.size_like(stride) for at, stride in steps]
        shift = functools.reduce(Tensor.__add__, shifts)
        spread = self.reindexed(shift.shape, moves)
        # The new axes take the place of those that are looked up, in their own order. They differ by 64ths, so
        # that even at the highest rank they stay below the next axis, whose stride is at least twice theirs.
        place = min(self.stride_hints[axis] for axis in positions)
        stride_hints = [own or place * (1 + (shift.rank - axis) / 64) for axis, own in enumerate(spread.stride_hints)]
        term = Load(self.view.buffer, index_of(spread), shift.term)
        return Tensor(term, shift.shape, self.dtype, tuple(stride_hints), self.labels | shift.labels)

    def gathered(self, axis: int, positions: Tensor) -> Tensor:
        """Memory, with one axis replaced by those of `positions`."""
        after = self.shape[axis + 1 :]
        spread = positions.split([*positions.shape, *[1] * len(after)]).broadcast(
            [*self.shape[:axis], *positions.shape, *after]
        )
        kept = [[(i, 1)] for i in range(self.rank)]
        return self.looked_up({axis: spread}, [*kept[:axis], *[[]] * positions.rank, *kept[axis + 1 :]])

    def can_merge(self, outer: int, inner: int, *others: Tensor) -> bool:
        """Whether stepping through `inner` runs on into the next step of `outer`, here and in the others."""
        indices = (index for tensor in (self, *others) for index in tensor.term.find(Index))
        return all(same(index.strides[outer], index.strides[inner] * self.shape[inner]) for index in indices)

    def reshaped(self, shape: Sequence[Dim]) -> Tensor | None:
        """None if that takes a copy."""
        moves: list[list[tuple[int, Dim]]] = [[] for _ in shape]
        wanted = [axis for axis, size in enumerate(shape) if not is_static(size, 1)]
        for sources, results in _equal_groups(self.shape, self.long_axes, shape, wanted):
            if not all(map(self.can_merge, sources, sources[1:])):
                return None
            for axis, step in zip(results, dense_strides([shape[axis] for axis in results]), strict=True):
                moves[axis] = [(source, step) for source in sources[-1:]]
        return self.reindexed(shape, moves)

    def split(self, shape: Sequence[Dim]) -> Tensor:
        """A reshape that is known to need no copy."""
        result = self.reshaped(shape)
        assert result is not None
        return result

    def runs(self, axes: Iterable[int], *others: Tensor) -> list[list[int]]:
        """These axes, with the neighbours that can merge put together. Axes of size 1 leave at most one empty run."""
        runs: list[list[int]] = []
        for axis in (axis for axis in axes if not is_static(self.shape[axis], 1)):
            if runs and self.can_merge(runs[-1][-1], axis, *others):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        return runs or [[]]

    def merged(self, runs: Sequence[Sequence[int]]) -> Tensor:
        """With one axis for each run."""
        shape = [product(self.shape[axis] for axis in run) for run in runs]
        return self.reindexed(shape, [[(axis, 1) for axis in run[-1:]] for run in runs])

    def coalesced(self, *groups: Sequence[int]) -> tuple[Tensor, list[int]]:
        """The groups' axes, in order, with neighbours in a group merged where possible; and how many each keeps."""
        by_group = [self.runs(group) for group in groups]
        return self.merged([run for runs in by_group for run in runs]), [*map(len, by_group)]

    # Arithmetic, in the registers' types

    def apply(self, function: str, *others: Tensor | float, dtype: DType | None = None) -> Tensor:
        """An elementwise function. Tensors must have this shape, and numbers take the type of the last tensor."""
        operands = [self, *(other for other in others if isinstance(other, Tensor))]
        like = operands[-1]
        args = [other.term if isinstance(other, Tensor) else Constant(other, like.term.dtype) for other in others]
        dtype = dtype or like.dtype
        term = Apply(function, (self.term, *args), terms.register_dtype(dtype))
        labels = frozenset[str]().union(*(operand.labels for operand in operands))
        return Tensor(term, self.shape, dtype, dominant(operands).stride_hints, labels)

    def __add__(self, other: Tensor | float) -> Tensor:
        return self.apply("add", other)

    def __sub__(self, other: Tensor | float) -> Tensor:
        return self.apply("sub", other)

    def __mul__(self, other: Tensor | float) -> Tensor:
        return self.apply("mul", other)

    def __truediv__(self, other: Tensor | float) -> Tensor:
        return self.apply("div", other)

    def __lt__(self, other: Tensor | float) -> Tensor:
        return self.apply("less", other, dtype=BOOL)

    def __ge__(self, other: Tensor | float) -> Tensor:
        return self.apply("greater_equal", other, dtype=BOOL)

    def __and__(self, other: Tensor) -> Tensor:
        return self.apply("and", other)

    def __or__(self, other: Tensor) -> Tensor:
        return self.apply("or", other)

    def equals(self, other: Tensor | float) -> Tensor:
        return self.apply("equal", other, dtype=BOOL)

    def select(self, chosen: Tensor | float, other: Tensor | float) -> Tensor:
        return self.apply("select", chosen, other)

    def to(self, dtype: DType) -> Tensor:
        """Convert between the types that registers hold."""
        return self.with_term(self.rounded_to(terms.register_dtype(dtype)).term, dtype)

    def widened(self) -> Tensor:
        return self.to(self.term.dtype)

    def rounded_to(self, dtype: DType) -> Tensor:
        """The inverse of `widened`."""
        return self.with_term(self.term if dtype == self.term.dtype else Convert(self.term, dtype), dtype)

    def checked(self, is_bad: Tensor, failure: Failure, culprit: Tensor | None = None) -> Tensor:
        """The run fails where `is_bad`, with a message that may show the culprit."""
        return self.with_term(Check(self.term, is_bad.term, failure, culprit.term if culprit else None))

    def size_like(self, dim: Dim) -> Tensor:
        return Tensor.counting(self.shape, None, dim)

    def masked(self, mask: Tensor) -> Tensor:
        """With no memory read where `mask` is false. The elements there are then arbitrary."""

        def guard(term: Term) -> Term:
            if not isinstance(term, Load):
                return term
            both = mask.term if term.mask is terms.TRUE else Apply("and", (term.mask, mask.term), BOOL)
            return Load(term.buffer, term.index, term.shift, both)

        return self.with_term(self.term.rewritten(guard))


def index_of(tensor: Tensor) -> Index:
    """Where the elements of a tensor that is in memory lie."""
    assert terms.is_plain_load(tensor.term)
    return tensor.term.index


class Sums(Buffer):
    """The bare result of a product. Whatever is done to it next is best done before it is written."""


def reads_sums(tensor: Tensor) -> bool:
    return any(isinstance(load.buffer, Sums) for load in tensor.term.find(Load))


def dominant(tensors: Iterable[Tensor]) -> Tensor:
    """The operand whose layout a result should follow."""

    def weight(tensor: Tensor) -> tuple[int, int]:
        buffers = [load.buffer for load in tensor.term.find(Load)]
        preference = max((isinstance(buffer, Sums) + (not buffer.is_constant) for buffer in buffers), default=0)
        return sum(bool(tensor.stride_hints[axis]) for axis in tensor.long_axes), preference

    candidates = [tensor for tensor in tensors if any(tensor.stride_hints)] or list(tensors)
    return candidates[0] if len(candidates) == 1 else max(candidates, key=weight)


def all_of(conditions: Iterable[Tensor]) -> Tensor:
    return functools.reduce(Tensor.__and__, conditions)


def _without_units(strides: Sequence[Dim], shape: Sequence[Dim]) -> Shape:
    return tuple(0 if is_static(size, 1) else stride for stride, size in zip(strides, shape, strict=True))


def unmatched_sizes(left: Sequence[Dim], right: Sequence[Dim]) -> tuple[Dim, Dim]:
    """What is left of two shapes after the leading axes that provably match. A reshape takes these to be equal."""
    long = [[axis for axis, size in enumerate(shape) if not is_static(size, 1)] for shape in (left, right)]
    left_axes, right_axes = _equal_groups(left, long[0], right, long[1])[-1]
    return product(left[axis] for axis in left_axes), product(right[axis] for axis in right_axes)


def _equal_groups(
    left: Sequence[Dim], left_axes: list[int], right: Sequence[Dim], right_axes: list[int]
) -> list[tuple[list[int], list[int]]]:
    """The axes of two shapes of one size, cut wherever the sizes so far are provably equal."""
    groups = []
    i = j = 0
    taken_left = taken_right = 1
    while i + taken_left <= len(left_axes) and j + taken_right <= len(right_axes):
        sources, results = left_axes[i : i + taken_left], right_axes[j : j + taken_right]
        source_size, result_size = product(left[a] for a in sources), product(right[a] for a in results)
        if same(source_size, result_size):
            groups.append((sources, results))
            i, j, taken_left, taken_right = i + taken_left, j + taken_right, 1, 1
        elif exact_quotient(source_size, result_size) is None:
            taken_left += 1
        else:
            taken_right += 1
    return [*groups, (left_axes[i:], right_axes[j:])]
