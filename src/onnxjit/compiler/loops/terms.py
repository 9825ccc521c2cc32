"""Terms: what a kernel computes for one element, as a function of that element's coordinates.

Coordinates enter only through `index` terms, which are affine. A transpose, a slice or a broadcast
of any expression is therefore a change to those terms alone. Equal terms are one object.

    constant                     a number
    index                        an `Affine`
    load(index, shift, mask)     a buffer's element at `index + shift`, or zero where `mask` is false
    reduce(body)                 `body` combined over the variables that it binds
    check(value, is_bad, shown)  `value`, after failing the run where `is_bad`; the last is optional
    given                        a value that the kernel supplies, such as the sum of a product
    store(value, index), all(...)   what a job does
    anything else                an elementwise function, which each provider's `scalars` defines
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnxjit.graph import dtypes
from onnxjit.graph.dims import Dim, Expr, simplify
from onnxjit.graph.dtypes import BOOL, INT64, DType
from onnxjit.providers.interface import Buffer, Failure

# `given` terms depend on this axis, which no loop binds, so that they are never hoisted.
GIVEN_AXIS = -1000
# How many floats one accumulator may add up plainly. The error of such a sum grows with its length.
MAX_PLAIN_SUM = 256


class Affine(NamedTuple):
    offset: Dim
    strides: tuple[Dim, ...]
    bound: tuple[Dim, ...] = ()  # for the variables of the nearest enclosing `reduce`

    def by_axis(self) -> dict[int, Dim]:
        """The strides that are not zero. Bound variables are the axes -1, -2 and so on."""
        numbered = [*enumerate(self.strides), *((-1 - variable, s) for variable, s in enumerate(self.bound))]
        return {axis: stride for axis, stride in numbered if not is_static(stride, 0)}


class Reduction(NamedTuple):
    combine: str  # "add", "mul", "max" or "min"
    extents: tuple[Dim, ...]  # the innermost last


@dataclass(frozen=True, eq=False)
class Term:
    op: str
    dtype: DType  # in a register; see `register_dtype`
    args: tuple[Term, ...]
    data: Any
    axes: frozenset[int]  # those that it depends on
    size: int  # as a tree
    depth: int

    def walk(self) -> list[Term]:
        """Each distinct subterm, after those that it is made of."""
        return [*self._parts, self]

    @functools.cached_property
    def _parts(self) -> list[Term]:
        return list(dict.fromkeys(part for arg in self.args for part in arg.walk()))

    def find(self, *ops: str) -> list[Term]:
        return [term for term in self.walk() if term.op in ops]

    def rewritten(self, change: Callable[[Term], Term], known: Mapping[Term, Term] | None = None) -> Term:
        """Rebuilt from the leaves up, with `change` applied to each term that is not in `known`."""
        done = dict(known or {})

        def visit(term: Term) -> Term:
            if term not in done:
                args = tuple(map(visit, term.args))
                done[term] = change(term if args == term.args else make(term.op, term.dtype, args, term.data))
            return done[term]

        return visit(self)

    def substituted(self, replacements: Mapping[Term, Term]) -> Term:
        return self.rewritten(lambda term: term, replacements)

    def reindexed(self, change: Callable[[Affine], Affine]) -> Term:
        return self.rewritten(lambda term: index(change(term.data)) if term.op == "index" else term)


_interned: weakref.WeakValueDictionary[object, Term] = weakref.WeakValueDictionary()


def make(op: str, dtype: DType, args: tuple[Term, ...] = (), data: Any = None) -> Term:
    key = (op, dtype, tuple(map(id, args)), _identity(data))
    if (term := _interned.get(key)) is None:
        axes = frozenset[int]().union(*(arg.axes for arg in args))
        if op == "index":
            axes = frozenset(data.by_axis())
        elif op == "reduce":
            axes = frozenset(axis for axis in axes if axis >= 0)
        elif op == "given":
            axes = frozenset([GIVEN_AXIS])
        size, depth = 1 + sum(arg.size for arg in args), 1 + max((arg.depth for arg in args), default=0)
        term = _interned[key] = Term(op, dtype, args, data, axes, size, depth)
    return term


def _identity(data: Any) -> object:
    """A key whose comparison adds no guard, and that tells 0.0 from -0.0."""
    if isinstance(data, Buffer | Failure):
        return id(data)
    if isinstance(data, tuple):
        return tuple(map(_identity, data))
    if isinstance(data, Expr):
        return "dim", id(data)
    return data.hex() if isinstance(data, float) else data


def is_static(dim: Dim, number: int) -> bool:
    return isinstance(dim, int) and dim == number


@functools.cache
def register_dtype(dtype: DType) -> DType:
    """Narrow floats are widened. Types that no kernel computes with are moved as their bits."""
    element = dtypes.element(dtype)
    if element.kind == "complex":
        return dtypes.UINT64
    if element.bits < 8 or (element.kind == "float" and element.bits == 8):
        return dtypes.UINT8
    return dtypes.widened(dtype)


def constant(number: float, dtype: DType) -> Term:
    return make("constant", dtype, (), float(number) if dtype.kind == "f" else int(number))


ZERO, TRUE = constant(0, INT64), constant(True, BOOL)


def index(affine: Affine) -> Term:
    offset, strides, bound = affine
    if all(is_static(stride, 0) for stride in bound):
        bound = ()
    return make(
        "index", INT64, (), Affine(simplify(offset), tuple(map(simplify, strides)), tuple(map(simplify, bound)))
    )


def load(buffer: Buffer, at: Term, shift: Term = ZERO, mask: Term = TRUE) -> Term:
    return make("load", register_dtype(buffer.dtype), (at, shift, mask), buffer)


def is_plain_load(term: Term) -> bool:
    return term.op == "load" and term.args[1:] == (ZERO, TRUE)


def store(buffer: Buffer, at: Term, value: Term) -> Term:
    assert value.dtype == register_dtype(buffer.dtype)
    return make("store", value.dtype, (value, at), buffer)


def together(*parts: Term) -> Term:
    return make("all", BOOL, parts)


# Roughly, in vector instructions. What is not listed costs one.
_COSTS = dict.fromkeys(["constant", "index", "given", "all"], 0) | {
    "div": 8,
    "sqrt": 8,
    "remainder": 16,
    "library": 200,
}
_COSTS |= dict.fromkeys(["exp", "softmax_exp", "log", "log1p", "tanh", "erf", "sigmoid", "sin", "cos"], 18)


def cost(term: Term) -> int:
    """Of one evaluation, with each reduction's body counted once."""
    return sum(_COSTS.get(part.op, 1) for part in term.walk())
