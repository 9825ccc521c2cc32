"""Writing the code for terms, at one thread's coordinates."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from onnxjit.compiler.gpu import maths, storage
from onnxjit.compiler.gpu.language import Cells, GpuKernel, Unsupported, Value, Variable
from onnxjit.compiler.loops import terms
from onnxjit.compiler.loops.scalars import SCALARS, neutral
from onnxjit.compiler.loops.terms import Accumulator, Apply, Check, Constant, Convert, Index, Load, Reduce, Store, Term
from onnxjit.graph.dims import Dim, maximum, product
from onnxjit.graph.dtypes import BOOL, FLOAT32, INT32, INT64, UINT32
from onnxjit.providers.gpu.traits import THREADS

# The magnitude of these is at most the sum of their int64 operands' magnitudes.
_BOUNDED_BY_SUM = {"add", "sub", "neg", "abs", "min", "max", "at_least", "at_most", "select", "div", "remainder"}


class Evaluator:
    """Knows the coordinates so far, and the values that have been worked out from them.

    Neighbouring threads make teams, which share the work of each reduction. With teams of more than
    one, all threads of a workgroup must evaluate a reduction together.
    """

    def __init__(self, k: GpuKernel, shape: Sequence[Dim], team: int = 1) -> None:
        self.k, self._team = k, team
        self._extents = dict(enumerate(shape))
        self._coordinates: dict[int, Value] = {}
        self._known: dict[Term, Value] = {}
        self._magnitudes: dict[Term, Dim | None] = {}
        self._exchanges: dict[object, Cells] = {}

    def at(self, coordinates: Mapping[int, Value]) -> Evaluator:
        inner = copy.copy(self)
        inner._coordinates, inner._known = {**self._coordinates, **coordinates}, dict(self._known)
        return inner

    def along(self, axes: Sequence[int], position: Value) -> Evaluator:
        """At a position among these axes, counted in C order."""
        return self.at(dict(zip(axes, self.k.unravel(position, [self._extents[a] for a in axes]), strict=True)))

    def with_accumulator(self, value: Value, term: Term) -> Evaluator:
        """With this value for the accumulator in a term."""
        self._known |= dict.fromkeys(term.find(Accumulator), value)
        return self

    def hoist(self, term: Term) -> Evaluator:
        """Work out the reductions in a term now, before any loop or condition is entered."""
        for reduction in term.find(Reduce):
            self.value(reduction)
        return self

    def run(self, body: Term) -> None:
        for store in body.find(Store):
            storage.store(self.k, store.buffer, self._position(store.index), self.value(store.unrounded))

    def value(self, term: Term) -> Value:
        return self._held(term).to(storage.held_as(term.dtype))

    def _held(self, term: Term) -> Value:
        """Like `value`, but an int64 that is known to fit is an int32. Masks and positions then need no 64 bits."""
        if term not in self._known:
            self._known[term] = self._compute(term)
        return self._known[term]

    def _compute(self, term: Term) -> Value:
        k, is_small = self.k, self._is_small(term)
        match term:
            case Constant():
                # Scales differ from layer to layer. As parameters, they do not make each layer's kernel a new one.
                if term.dtype == FLOAT32:
                    return k.opaque(term.number)
                return k.constant(term.number, INT32 if is_small else storage.held_as(term.dtype))
            case Index():
                return self._position(term) if is_small else self._wide_position(term)
            case Load():
                return self._load(term, is_small)
            case Reduce():
                return self._reduce(term)
            case Check():
                k.fail_if(self.value(term.is_bad), term.failure)
                return self._held(term.value)
            case Convert() if is_small:
                return self._held(term.value).to(INT32)
        wide = [operand for operand in term.operands if operand.dtype == INT64]
        stays_small = is_small or (term.dtype != INT64 and all(map(self._is_small, wide)))
        operands = [*map(self._held if stays_small else self.value, term.operands)]
        if isinstance(term, Convert):
            return storage.convert(operands[0], term.to)
        assert isinstance(term, Apply), "an accumulator is missing"
        return storage.in_range(_apply(term.function, *operands), term.dtype)

    def _is_small(self, term: Term) -> bool:
        return term.dtype == INT64 and self._magnitude(term) is not None

    def _magnitude(self, term: Term) -> Dim | None:
        """A bound on an int64 term, if it and its operands fit 32 bits. A symbolic one is guarded."""
        if term not in self._magnitudes:
            bound = self._bound(term)
            self._magnitudes[term] = bound if bound is not None and bound < 1 << 31 else None
        return self._magnitudes[term]

    def _bound(self, term: Term) -> Dim | None:
        match term:
            case Constant():
                return abs(term.number)
            case Index():
                spans = (abs(stride) * self._extents[axis] for axis, stride in term.by_axis().items())
                return sum(spans, abs(term.offset))
            case Load(buffer) if buffer.contents is not None:
                return max(-int(np.min(buffer.contents, initial=0)), int(np.max(buffer.contents, initial=0)))
            case Convert(operand) if operand.dtype.itemsize <= 2:
                return 1 << 16
            case Apply("mul"):
                return self._combined_bound(term, product)
            case Apply(function) if function in _BOUNDED_BY_SUM:
                return self._combined_bound(term, sum)
            case Check():
                return self._combined_bound(term, sum)
        return None

    def _combined_bound(self, term: Term, combine: Callable[[list[Dim]], Dim]) -> Dim | None:
        bounds = [self._magnitude(operand) for operand in term.operands if operand.dtype == INT64]
        known = [bound for bound in bounds if bound is not None]
        return combine(known) if len(known) == len(bounds) else None

    def _position(self, index: Index) -> Value:
        result = self.k.index(index.offset)
        for axis, stride in index.by_axis().items():
            result += self._coordinates[axis] * self.k.size(stride)
        return result

    def _wide_position(self, index: Index) -> Value:
        result = self.k.wide_index(index.offset)
        for axis, stride in index.by_axis().items():
            result += self._coordinates[axis].to(INT64) * self.k.wide_index(stride)
        return result

    def _load(self, term: Load, is_small: bool) -> Value:
        at, shift, mask = term.index, term.shift, term.mask
        position = self._position(at)
        if shift is not terms.ZERO:
            position += self._held(shift).to(INT32)
        if not terms.is_plain_load(term):
            # Threads carry on after a failed check, and read before they apply a mask.
            position = position.to(UINT32).at_most(self.k.parameter(maximum(term.buffer.size - 1, 0)).to(UINT32))
        loaded = storage.load(self.k, term.buffer, position, low_half=is_small)
        return loaded if mask is terms.TRUE else self.value(mask).select(loaded, 0)

    def _reduce(self, term: Reduce) -> Value:
        k, body, name, extents = self.k, term.body, term.combine, term.extents
        dtype = storage.held_as(term.dtype)
        if product(extents) >= 1 << 30:
            raise Unsupported("a reduction is too long for 32-bit positions")
        inner = self.hoist(body).at({})
        variables = [-1 - variable for variable in range(len(extents))]
        inner._extents = self._extents | dict(zip(variables, extents, strict=True))
        inner._magnitudes = {part: bound for part, bound in self._magnitudes.items() if part in self._known}
        total = Variable(k.constant(neutral(name, term.dtype), dtype))
        length = product(extents)
        is_short = isinstance(length, int) and length <= terms.MAX_PLAIN_SUM * self._team
        lost = Variable(k.constant(0, dtype)) if name == "add" and dtype == FLOAT32 and not is_short else None
        for position in k.range(k.thread % self._team, k.size(length), self._team):
            part = inner.along(variables, position).value(body)
            if lost is None:
                total.value = _apply(name, total.value, part)
            else:
                _add_compensated(total, lost, part)
        result = total.value if self._team == 1 else self._across_team(total.value, name)
        return storage.in_range(result, term.dtype)

    def _across_team(self, part: Value, name: str) -> Value:
        k, dtype = self.k, UINT32 if part.dtype == BOOL else part.dtype
        if dtype not in self._exchanges:
            self._exchanges[dtype] = k.array(dtype, THREADS, is_shared=True)
        cells, member = self._exchanges[dtype], k.thread % self._team
        cells[k.thread] = part.to(dtype)
        k.barrier()
        for distance in (self._team >> level for level in range(1, self._team.bit_length())):
            with k.when(member < distance):
                cells[k.thread] = _apply(name, cells[k.thread], cells[k.thread + distance])
            k.barrier()
        result = cells[k.thread - member].to(part.dtype)
        k.barrier()
        return result


def _add_compensated(total: Variable, lost: Variable, part: Value) -> None:
    """One step of Kahan's summation."""
    owed = part + lost.value
    rounded = total.value + owed
    # A compiler that may reorder floats would otherwise see that nothing is left.
    left = owed - (rounded * part.k.opaque(1.0) - total.value)
    lost.value = (abs(left) <= float(np.finfo(FLOAT32).max)).select(left, 0.0)
    total.value = rounded


def _apply(function: str, *operands: Value) -> Value:
    code = SCALARS[function].gpu or SCALARS[function].code
    return maths.function(code, *operands) if isinstance(code, str) else code(*operands)
