"""Terms: what a kernel computes for one element, as a function of that element's coordinates.

Coordinates enter only through `Index` terms, which are affine. A transpose, a slice or a broadcast
of any expression is therefore a change to those terms alone. Equal terms are one object.

    Constant      a number
    Parameter     a float32 whose bits are an argument of the kernel
    Index         an affine function of the coordinates
    Load          a buffer's element at `index + shift`, or zero where `mask` is false
    Apply         a function of other terms, from the table in `scalars`
    Convert       `value` as another type; a narrow float is rounded, and stays wide in its register
    Reduce        `body` combined over the variables that it binds
    Check         `value`, after failing the run where `is_bad`
    Accumulator   the value that a kernel hands to its epilogue, such as the sum of a product
    Store         writing `value` to a buffer
    Group         several terms over the same coordinates, such as the stores of a job
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeGuard, TypeVar

from onnxjit.compiler.loops.scalars import SCALARS
from onnxjit.graph import dtypes
from onnxjit.graph.dims import Dim, Expr, Shape, simplify
from onnxjit.graph.dtypes import BOOL, FLOAT32, INT64, DType
from onnxjit.providers.interface import Buffer, Failure

# Accumulators depend on this axis, which no loop binds, so that they are never hoisted.
_ACCUMULATOR_AXIS = -1000
# How many floats one accumulator may add up plainly. The error of such a sum grows with its length.
MAX_PLAIN_SUM = 256


T = TypeVar("T", bound="Term")
_interned: weakref.WeakValueDictionary[object, Term] = weakref.WeakValueDictionary()


class _Interning(type):
    """Making a term gives the equal one that exists already, if there is one."""

    def __call__(cls, *fields: Any) -> Term:
        term = super().__call__(*fields)
        fields = term.fields()  # as it keeps them
        key = cls, _identity(fields)
        if (known := _interned.get(key)) is not None:
            return known
        term.measure(fields)
        _interned[key] = term
        return term


def _identity(field: Any) -> object:
    """A key whose comparison adds no guard, and that tells 0.0 from -0.0."""
    if type(field) is tuple:
        return tuple([item if type(item) is int else _identity(item) for item in field])
    if isinstance(field, (Term, Expr, Buffer, Failure)):
        return None, id(field)
    return field.hex() if isinstance(field, float) else field


def _updated(field: Any, done: Mapping[Term, Term]) -> Any:
    if type(field) is tuple:
        return tuple([_updated(item, done) for item in field])
    return done[field] if isinstance(field, Term) else field


class Term(metaclass=_Interning):
    """Each kind is a dataclass. Terms are shared, so none is ever changed."""

    __match_args__: ClassVar[tuple[str, ...]]
    dtype: DType  # in a register; see `register_dtype`

    def fields(self) -> tuple[Any, ...]:
        return tuple([getattr(self, name) for name in self.__match_args__])

    def measure(self, fields: tuple[Any, ...]) -> None:
        items = [item for field in fields for item in (field if type(field) is tuple else [field])]
        self.operands = tuple([item for item in items if isinstance(item, Term)])
        self.axes = self._axes()  # those that it depends on
        self.size: int = 1 + sum([operand.size for operand in self.operands])  # as a tree
        self.depth: int = 1 + max([operand.depth for operand in self.operands], default=0)

    def _axes(self) -> frozenset[int]:
        return frozenset[int]().union(*[operand.axes for operand in self.operands])

    def walk(self) -> list[Term]:
        """Each distinct subterm, after those that it is made of."""
        return [*self._subterms, self]

    @functools.cached_property
    def _subterms(self) -> list[Term]:
        return list(dict.fromkeys(itertools.chain.from_iterable(map(Term.walk, self.operands))))

    def find(self, kind: type[T]) -> list[T]:
        return [term for term in self.walk() if isinstance(term, kind)]

    def rewritten(self, change: Callable[[Term], Term], known: Mapping[Term, Term] | None = None) -> Term:
        """Rebuilt from the leaves up, with `change` applied to each term that is not in `known`."""
        return self._rewritten(change, dict(known or {}))

    def _rewritten(self, change: Callable[[Term], Term], done: dict[Term, Term]) -> Term:
        if self not in done:
            is_unchanged = tuple([operand._rewritten(change, done) for operand in self.operands]) == self.operands
            done[self] = change(self if is_unchanged else type(self)(*_updated(self.fields(), done)))
        return done[self]

    def substituted(self, replacements: Mapping[Term, Term]) -> Term:
        return self.rewritten(lambda term: term, replacements)

    def reindexed(self, change: Callable[[Index], Index]) -> Term:
        return self.rewritten(lambda term: change(term) if isinstance(term, Index) else term)


@dataclass(eq=False)
class Constant(Term):
    number: Any  # a float or an int, as the type says
    dtype: DType

    def __post_init__(self) -> None:
        self.number = float(self.number) if self.dtype.kind == "f" else int(self.number)


ZERO, TRUE = Constant(0, INT64), Constant(True, BOOL)


@dataclass(eq=False)
class Parameter(Term):
    bits: Dim
    dtype = FLOAT32


@dataclass(eq=False)
class Index(Term):
    offset: Dim
    strides: Shape
    bound: Shape = ()  # the strides for the variables of the nearest enclosing `Reduce`
    dtype = INT64

    def __post_init__(self) -> None:
        self.offset, self.strides = simplify(self.offset), tuple(map(simplify, self.strides))
        self.bound = () if all(is_static(stride, 0) for stride in self.bound) else tuple(map(simplify, self.bound))

    def by_axis(self) -> dict[int, Dim]:
        """The strides that are not zero. Bound variables are the axes -1, -2 and so on."""
        numbered = [*enumerate(self.strides), *((-1 - variable, s) for variable, s in enumerate(self.bound))]
        return {axis: stride for axis, stride in numbered if not is_static(stride, 0)}

    def _axes(self) -> frozenset[int]:
        return frozenset(self.by_axis())


@dataclass(eq=False)
class Load(Term):
    buffer: Buffer
    index: Index
    shift: Term = ZERO
    mask: Term = TRUE

    def __post_init__(self) -> None:
        self.dtype = register_dtype(self.buffer.dtype)


@dataclass(eq=False)
class Apply(Term):
    function: str
    arguments: tuple[Term, ...]
    dtype: DType


@dataclass(eq=False)
class Convert(Term):
    value: Term
    to: DType

    def __post_init__(self) -> None:
        self.dtype = register_dtype(self.to)


@dataclass(eq=False)
class Reduce(Term):
    body: Term
    combine: str  # "add", "mul", "max", "min", or "at_least" for a maximum that skips NaN
    extents: Shape  # the innermost last

    def __post_init__(self) -> None:
        self.dtype = self.body.dtype

    def _axes(self) -> frozenset[int]:
        return frozenset(axis for axis in self.body.axes if axis >= 0)


@dataclass(eq=False)
class Check(Term):
    value: Term
    is_bad: Term
    failure: Failure
    culprit: Term | None  # the number that the message shows

    def __post_init__(self) -> None:
        self.dtype = self.value.dtype


@dataclass(eq=False)
class Accumulator(Term):
    dtype: DType

    def _axes(self) -> frozenset[int]:
        return frozenset([_ACCUMULATOR_AXIS])


@dataclass(eq=False)
class Store(Term):
    value: Term
    buffer: Buffer
    index: Index

    def __post_init__(self) -> None:
        self.dtype = register_dtype(self.buffer.dtype)
        assert self.value.dtype == self.dtype

    @property
    def unrounded(self) -> Term:
        """The value, without a last rounding that storing a narrow float does anyway."""
        match self.value:
            case Convert(value, to) if to == self.buffer.dtype and value.dtype == self.dtype:
                return value
        return self.value


@dataclass(eq=False)
class Group(Term):
    parts: tuple[Term, ...]
    dtype = BOOL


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


def is_plain_load(term: Term) -> TypeGuard[Load]:
    return isinstance(term, Load) and term.shift is ZERO and term.mask is TRUE


def cost(term: Term) -> int:
    """Of one evaluation, roughly in vector instructions, with each reduction's body counted once."""
    computed = [part for part in term.walk() if not isinstance(part, (Constant, Parameter, Index, Accumulator, Group))]
    return sum(SCALARS[part.function].cost if isinstance(part, Apply) else 1 for part in computed)
