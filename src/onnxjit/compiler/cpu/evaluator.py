"""Writing the code for terms, at a place in a loop nest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from onnxjit.codegen.memory import CACHE_LINE, Pointer
from onnxjit.codegen.vectors import F32, I32, I64, Index, Vector, fma, join, picked, where
from onnxjit.compiler.cpu import conversions
from onnxjit.compiler.cpu.kernel import CpuKernel, dot, overlapping_widths
from onnxjit.compiler.loops import scalars, terms
from onnxjit.compiler.loops.scalars import SCALARS
from onnxjit.compiler.loops.terms import (
    MAX_PLAIN_SUM,
    Accumulator,
    Apply,
    Check,
    Constant,
    Convert,
    Group,
    Load,
    Parameter,
    Reduce,
    Store,
    Term,
)
from onnxjit.graph.dims import Dim

# A reduction over this many elements or fewer is unrolled.
_MAX_UNROLLED = 9

# Where a bound variable starts and stops.
_Span = tuple[Index, Index]


def add_exactly(total: Vector, part: Vector) -> tuple[Vector, Vector]:
    """The rounded sum, and what it lost of `part`. Adding that to the next part is Kahan's summation."""
    rounded = total + part
    lost = part - (rounded - total)
    return rounded, where(abs(lost) < math.inf, lost, 0.0)


class Evaluator:
    """Knows the coordinates of the loops around it, and the values that have been worked out in them.

    At most one axis runs along the lanes. A term that does not depend on it stays a scalar.
    """

    def __init__(self, k: CpuKernel) -> None:
        self.k = k
        self._coordinates: dict[int, Index] = {}
        self.known = dict(k.invariants)
        # What the enclosing loops contribute to each index, and which axes that covers.
        self._partial: dict[terms.Index, tuple[Index, frozenset[int]]] = {}
        self._lane_axis: int | None = None
        self._lanes = 1

    def at(self, coordinates: Mapping[int, Index], lanes: int = 1) -> Evaluator:
        """Inside more loops. With `lanes`, the last of their axes is vectorised from its coordinate on."""
        inner = Evaluator(self.k)
        inner._coordinates, inner.known = {**self._coordinates, **coordinates}, dict(self.known)
        if self._coordinates.keys().isdisjoint(coordinates):
            inner._partial = dict(self._partial)
        inner._lane_axis, inner._lanes = (list(coordinates)[-1], lanes) if lanes > 1 else (self._lane_axis, self._lanes)
        return inner

    def with_accumulator(self, value: Vector) -> Evaluator:
        self.known[Accumulator(value.dtype)] = value
        return self

    def hoist(self, term: Term) -> Evaluator:
        """Work out the parts of a term that the loops still to be entered do not affect."""
        waiting, seen = [term], {term}
        while waiting:
            part = waiting.pop()
            if isinstance(part, terms.Index) and len(covered := part.axes.intersection(self._coordinates)) > 0:
                # Short of registers, LLVM would multiply it out again in the innermost loop.
                self._partial[part] = self._sum_over(part, covered), covered
            if isinstance(part, (terms.Index, Constant, Parameter)) or part in self.known:
                continue
            if not isinstance(part, (Store, Group)) and part.axes <= self._coordinates.keys():
                self.value(part)
            elif not isinstance(part, Reduce):
                waiting += [arg for arg in part.operands if arg not in seen]
                seen.update(part.operands)
        return self

    def run(self, body: Term) -> None:
        # All loads come first: LLVM cannot know that the stores leave them alone.
        stores = body.find(Store)
        values = [*map(self.storable, stores)]
        for store, value in zip(stores, values, strict=True):
            at = store.index
            pointer = self.k.buffer(store.buffer) + self._first(at)
            stride, value = self._lane_stride(at), value.splat(self._lanes)
            if self._lanes == 1 or (isinstance(stride, int) and stride == 1):
                pointer[0] = value
            else:
                for lane in range(self._lanes):
                    pointer[stride * lane] = value[lane]

    def run_interleaved(self, body: Term, axis: int, count: int) -> None:
        """For each position of a short axis, which lies between one lane and the next in the stores' memory."""
        places, lanes = [self.at({axis: position}) for position in range(count)], self._lanes
        stores = body.find(Store)
        values = [[place.storable(store).splat(lanes) for place in places] for store in stores]
        order = [position * lanes + lane for lane in range(lanes) for position in range(count)]
        for store, parts in zip(stores, values, strict=True):
            pointer = self.k.buffer(store.buffer) + places[0]._first(store.index)
            for start in range(0, len(order), lanes):
                pointer[start] = parts[start] if lanes == 1 else picked(parts, order[start : start + lanes])

    def prefetch(self, body: Term, axis: int, start: Index, size: Index) -> None:
        """Ask for the memory that a stretch of the innermost axis streams through."""
        accesses: list[Store | Load] = [*body.find(Store), *filter(terms.is_plain_load, body.find(Load))]
        for access in accesses:
            if len(access.index.axes) > 1 and terms.is_static(access.index.strides[axis], 1):
                pointer = self.k.buffer(access.buffer) + self.at({axis: start})._first(access.index)
                for offset in self.k.range(0, size, CACHE_LINE // pointer.dtype.itemsize):
                    pointer.prefetch(offset)

    def rows_written(self, body: Term, axis: int) -> list[Pointer]:
        """Where the stores begin that are contiguous along the innermost axis."""
        stores = (store for store in body.find(Store) if terms.is_static(store.index.strides[axis], 1))
        return [self.k.buffer(store.buffer) + self.at({axis: 0})._first(store.index) for store in stores]

    def storable(self, store: Store) -> Vector:
        narrow = conversions.NARROW.get(store.buffer.dtype.name)
        return narrow(self.value(store.unrounded)) if narrow else self.value(store.value)

    def value(self, term: Term) -> Vector:
        if term not in self.known:
            self.known[term] = self._compute(term)
        return self.known[term]

    def _compute(self, term: Term) -> Vector:
        match term:
            case Constant():
                return self.k.constant(term.number, term.dtype)
            case Parameter():
                bits = self.k.argument(term.bits)
                with self.k.at_entry():
                    return bits.to(I32).view(F32)
            case terms.Index():
                first, stride = self.k.index(self._first(term)), self._lane_stride(term)
                if self._lane_axis not in term.axes:
                    return first
                return first + self.k.constants(range(self._lanes), I64) * stride
            case Load():
                loaded, widen = self._load(term), conversions.WIDEN.get(term.buffer.dtype.name)
                return widen(loaded) if widen else loaded
            case Convert():
                return conversions.convert(self.value(term.value), term.to)
            case Reduce():
                return self._reduce(term)
            case Check():
                self.k.require(
                    term.failure, self.value(term.is_bad), self.value(term.culprit) if term.culprit else None
                )
                return self.value(term.value)
        assert isinstance(term, Apply), "an accumulator is missing"
        return SCALARS[term.function].code(*map(self.value, term.arguments))

    def _first(self, index: terms.Index) -> Index:
        """The value of an index term in the first lane."""
        assert index.axes <= self._coordinates.keys(), "a coordinate is missing"
        return self._sum_over(index, index.axes)

    def _sum_over(self, index: terms.Index, wanted: frozenset[int]) -> Index:
        k, strides = self.k, index.by_axis()
        start, covered = self._partial.get(index) or (k.count(index.offset, index), frozenset())
        axes = [axis for axis in self._coordinates if axis in wanted and axis not in covered]
        steps = [k.size(strides[axis]) if axis < 0 else k.count(strides[axis], (index, axis)) for axis in axes]
        return dot([1, *(self._coordinates[axis] for axis in axes)], [start, *steps])

    def _lane_stride(self, index: terms.Index) -> Index:
        return 0 if self._lane_axis is None else self.k.size(index.by_axis().get(self._lane_axis, 0))

    def _is_listed(self, term: Load) -> bool:
        """Whether each lane's shift lies in memory."""
        shift = term.shift
        is_in_memory = terms.is_plain_load(shift) and shift not in self.known
        return is_in_memory and self._lane_axis in shift.axes and term.mask is terms.TRUE

    def _load(self, term: Load) -> Vector:
        at, shift_term, mask_term = term.index, term.shift, term.mask
        pointer = self.k.buffer(term.buffer)
        first = self.k.index(self._first(at))
        if self._is_listed(term):
            # Reading each position by itself is quicker than taking a vector of them apart.
            assert isinstance(shift_term, Load)
            listed, start = self.k.buffer(shift_term.buffer) + self._first(shift_term.index), pointer + first
            step, stride = self._lane_stride(shift_term.index), self._lane_stride(at)
            return join([start[listed[step * lane] + stride * lane] for lane in range(self._lanes)])
        if shift_term is not terms.ZERO:
            first += self.value(shift_term)
        mask = None if mask_term is terms.TRUE else self.value(mask_term)
        stride = self._lane_stride(at)
        if first.lanes == 1 and isinstance(stride, int):
            if stride == 1:
                return pointer.load(first, self._lanes, mask)
            if stride == 0 and (mask is None or mask.lanes == 1):
                return pointer.load(first, 1, mask)
            if stride == -1 and mask is None:
                return pointer.load(first - (self._lanes - 1), self._lanes).shuffle(range(self._lanes)[::-1])
        if first.lanes == 1 and mask is None:
            return (pointer + first).strided(stride, self._lanes)
        if self._lane_axis in at.axes:
            first += self.k.constants(range(self._lanes), I64) * stride
        return pointer.gather(first.splat(max(first.lanes, mask.lanes if mask is not None else 1)), mask)

    def _reduce(self, term: Reduce) -> Vector:
        """A long sum of floats is taken in blocks, whose totals are added with compensation."""
        k, body, name, extents = self.k, term.body, term.combine, term.extents
        outside = self.at({}).hoist(body)
        self.known |= outside.known
        if self._lane_axis in term.axes:
            widths: Sequence[int] = [1]
        else:
            outside._lane_axis, outside._lanes = None, 1
            widths = _widths_along(term, k.target.lanes)
        spans: list[_Span] = [(0, k.size(extent)) for extent in extents]
        cut = _cut(extents, MAX_PLAIN_SUM * widths[0]) if name == "add" and term.dtype.kind == "f" else None
        if cut is None:
            return outside._reduce_over(term, spans, widths)

        variable, step = cut
        zero = k.constant(0, term.dtype, outside._lanes)
        total, lost, stop = k.variable(zero), k.variable(zero), spans[variable][1]
        for coordinates in self._nest(spans[:variable]):
            for start in k.range(0, stop, step):
                block = [(start, (start + step).at_most(stop)), *spans[variable + 1 :]]
                part = outside.at(coordinates)._reduce_over(term, block, widths)
                total.value, lost.value = add_exactly(total.value, part + lost.value)
        return total.value

    def _reduce_over(self, term: Reduce, spans: Sequence[_Span], widths: Sequence[int]) -> Vector:
        """Over some values of the last bound variables. The lanes run along the very last, at these widths."""
        k, body, name, extents = self.k, term.body, term.combine, term.extents
        combine, neutral = SCALARS[name].code, scalars.neutral(name, term.dtype)
        first = len(extents) - len(spans)

        def accumulate(total: Vector, inside: Evaluator) -> Vector:
            if term in k.kept_bodies:
                k.kept_bodies[term][inside._coordinates[-1]] = inside.value(body)
                for row in k.upcoming:
                    for lane in range(0, total.lanes, CACHE_LINE // row.dtype.itemsize):
                        row.prefetch(inside._coordinates[-1] + lane)
            if name == "add" and isinstance(body, Apply) and body.function == "mul":
                left, right = map(inside.value, body.arguments)
                return fma(left, right, total)
            return combine(total, inside.value(body))

        if self._lane_axis is not None:
            total = k.variable(k.constant(neutral, term.dtype, self._lanes))
            for coordinates in self._nest(spans, first):
                total.value = accumulate(total.value, self.at(coordinates))
            return total.value

        totals = {width: k.variable(k.constant(neutral, term.dtype, width)) for width in widths}
        (start, stop), narrowest = spans[-1], widths[-1]
        has_remainder = isinstance(extents[-1], int) and extents[-1] % narrowest > 0
        whole = stop - (stop - start) % narrowest if has_remainder else stop
        for coordinates in self._nest(spans[:-1], first):
            for position, width in k.strips(start, whole, widths):
                inside = self.at({**coordinates, -len(extents): position}, width)
                totals[width].value = accumulate(totals[width].value, inside)
            if has_remainder:
                # One more vector, which ends where the variable does. Its first lanes have been counted already.
                inside = self.at({**coordinates, -len(extents): stop - narrowest}, narrowest)
                is_new = k.constants(range(narrowest), I32) >= k.index(whole - stop + narrowest).to(I32)
                totals[narrowest].update_if(is_new, accumulate(totals[narrowest].value, inside))
        result = totals[widths[0]].value
        while result.lanes > 1:
            result = combine(*result.split(2))
            if result.lanes in totals:
                result = combine(result, totals[result.lanes].value)
        return result

    def _nest(self, spans: Sequence[_Span], first: int = 0) -> Iterator[dict[int, Index]]:
        """Loops over the bound variables from `first` on."""
        fixed = [range(start, stop) for start, stop in spans if isinstance(start, int) and isinstance(stop, int)]
        if len(fixed) == len(spans) and math.prod(map(len, fixed)) <= _MAX_UNROLLED:
            for coordinates in itertools.product(*fixed):
                yield {-1 - variable: coordinate for variable, coordinate in enumerate(coordinates, first)}
            return
        for coordinate in self.k.range(*spans[0]):
            for inner in self._nest(spans[1:], first + 1):
                yield {-1 - first: coordinate, **inner}


def _widths_along(reduction: Reduce, lanes: int) -> Sequence[int]:
    """The vectors that cover a reduction's last variable."""
    extent = reduction.extents[-1]
    widest = lanes * (4 if terms.cost(reduction.body) < 16 else 2)
    widths = overlapping_widths(extent, lanes, widest)
    if widths[0] == lanes and not (isinstance(extent, int) and extent < 2 * widest):
        return [widest, *widths]  # one accumulator would wait on itself
    return widths


def _cut(extents: Sequence[Dim], most: int) -> tuple[int, int] | None:
    """For blocks of at most so many elements: the variable to cut, and how many of its values a block has.

    None if one block is sure to hold everything.
    """
    for variable, extent in reversed(list(enumerate(extents))):
        if not isinstance(extent, int) or extent > most:
            return variable, most
        most //= max(extent, 1)
    return None
