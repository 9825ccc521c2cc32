"""Symbolic sizes.

A `Dim` is an int or an `Expr`: an integer polynomial whose variables are symbols and
`floordiv`, `min`, `max`, `scale` and `wrap` terms. Every `Expr` knows its concrete value. Comparing
one gives the concrete answer and records it as a guard, unless it holds for all values.
`same` and `provably_at_most` ask without guarding.

A request must not compile because of its values, nor leave them in a plan. So `fix` refuses a dim that depends on
data, and such a dim is compared only to check it. Where both answers are valid, use `negative`, `minimum` or `maximum`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, Union

import numpy as np

Dim: TypeAlias = Union[int, "Expr"]
Shape: TypeAlias = tuple[Dim, ...]
Monomial: TypeAlias = tuple[int, ...]  # indices into Scope.atoms, greatest first
Terms: TypeAlias = dict[Monomial, int]
Key: TypeAlias = tuple[tuple[Monomial, int], ...]  # the terms, the leading one first
Relation: TypeAlias = Literal["==", "!=", ">="]

MAX_SIZE = 1 << 48
# Exporters write "to the end" as any huge number. Guarding against one keeps `min` terms out of shapes.
_STANDS_FOR_INFINITY = 10**6

# What task grids are judged by while a plan is made. Nothing is ever guarded on it.
_THREADS_HINT, _MAX_THREADS = 4, 256


class NeedsData(Exception):
    """A type depends on a value that is not known until the graph runs."""


@dataclass
class Atom:
    kind: Literal["symbol", "floordiv", "min", "max", "scale", "wrap"]
    # For "scale": the size, and the factor's numerator and denominator. For "wrap": the number, and its type's range.
    operands: tuple[Dim, ...]
    value: int
    low: int  # guards tighten these two
    high: int
    limits: tuple[int, int] = (0, 0)  # of a symbol, whatever the guards
    is_data: bool = False  # whether it depends on the values that were fed, and not only on their shapes
    is_unbounded: bool = False  # whether it depends on a symbol that may exceed any size


class Scope:
    """The symbols of one specialisation, and the guards under which it holds."""

    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.guards: dict[tuple[Expr, Relation], None] = {}  # each compares with zero
        self.replacements: dict[int, Dim] = {}
        # Once shapes are final, an equality is still guarded but no longer rewrites them.
        self.frozen = False
        self.refuses_data = False
        self._interned: dict[tuple[object, ...], Expr] = {}
        self._simplified: dict[Expr, Dim] = {}
        # Equal polynomials are one object, and a network's layers repeat the same arithmetic on them.
        self._polynomials: dict[Key, Expr] = {}
        self._results: dict[tuple[object, ...], Dim] = {}

    def symbol(self, value: int, low: int = 0, high: int = MAX_SIZE, *, is_data: bool = False) -> Expr:
        return self._add(Atom("symbol", (), value, low, high, (low, high), is_data, max(-low, high) > MAX_SIZE))

    @functools.cached_property
    def threads(self) -> Expr:
        """How many threads a run has. Task grids may depend on it, and results may not."""
        return self.symbol(_THREADS_HINT, 1, _MAX_THREADS)

    @contextlib.contextmanager
    def without_guards_on_data(self) -> Iterator[None]:
        """A comparison that would make the plan depend on the values that were fed raises `NeedsData` instead."""
        previous, self.refuses_data = self.refuses_data, True
        try:
            yield
        finally:
            self.refuses_data = previous

    def _guard(self, expr: Expr, relation: Relation) -> None:
        if self.refuses_data and (expr, relation) not in self.guards and depends_on_data(expr):
            raise NeedsData
        self.guards[expr, relation] = None

    def term(self, atom: Atom) -> Dim:
        if atom.low == atom.high:
            return atom.low
        key = (atom.kind, *map(structure, atom.operands))
        if key not in self._interned:
            parts = [self.atoms[index] for dim in atom.operands if isinstance(dim, Expr) for index in dim.atoms()]
            atom.is_data = any(part.is_data for part in parts)
            atom.is_unbounded = atom.kind == "wrap" or any(part.is_unbounded for part in parts)
            self._interned[key] = self._add(atom)
        return self._interned[key]

    def _add(self, atom: Atom) -> Expr:
        self.atoms.append(atom)
        return self._expr((((len(self.atoms) - 1,), 1),))

    def _expr(self, key: Key) -> Expr:
        if key not in self._polynomials:
            self._polynomials[key] = Expr(self, key)
        return self._polynomials[key]

    def polynomial(self, terms: Terms) -> Dim:
        key = tuple(sorted([term for term in terms.items() if term[1]], reverse=True))
        return self._expr(key) if key and key[0][0] else terms.get((), 0)

    def combine(self, operation: Callable[[Terms, Terms], Terms], left: Expr, right: Dim) -> Dim:
        key = operation.__name__, id(left), (id(right),) if isinstance(right, Expr) else right.__index__()
        if key not in self._results:
            self._results[key] = self.polynomial(operation(left.terms, _terms(right)))
        return self._results[key]

    def remembered(self, operation: Callable[[Dim, Dim], Dim], left: Dim, right: Dim) -> Dim:
        """Once shapes are final, an answer stays right. Equal layers ask the same questions for their task grids."""
        if not self.frozen:
            return operation(left, right)
        key = operation, structure(left), structure(right)
        if key not in self._results:
            self._results[key] = operation(left, right)
        return self._results[key]

    def simplify(self, expr: Expr) -> Dim:
        if not self.replacements:
            return expr
        if expr not in self._simplified:
            self._simplified[expr] = sum(
                math.prod(map(self._simplify_atom, monomial), start=factor) for monomial, factor in expr.terms.items()
            )
        return self._simplified[expr]

    def _simplify_atom(self, index: int) -> Dim:
        if index in self.replacements:
            return simplify(self.replacements[index])
        atom = self.atoms[index]
        operands = [simplify(operand) for operand in atom.operands]
        if list(map(structure, operands)) == list(map(structure, atom.operands)):
            return self._expr((((index,), 1),))
        if atom.kind == "scale":
            return scale(operands[0], concrete(operands[1]) / concrete(operands[2]))
        if atom.kind == "wrap":
            return wrap(operands[0], concrete(operands[1]), concrete(operands[2]))
        return simplify({"floordiv": _floordiv, "min": minimum, "max": maximum}[atom.kind](*operands))

    def is_zero(self, expr: Expr) -> bool:
        low, high = expr.bounds()
        if low > 0 or high < 0:
            return False
        if expr.value:
            self._guard(expr, "!=")
            if low == 0:
                self._tighten(expr - 1)
            return False
        self._guard(expr, "==")
        self._substitute(expr)
        return True

    def pin(self, expr: Expr) -> None:
        """Guard each atom of an expression as its concrete value. Of values that were fed, only a 1 is."""
        for index in sorted(expr.atoms()):
            atom = self.atoms[index]
            if atom.is_data and atom.value != 1:
                if self.frozen:
                    return  # no shape would change any more
                raise NeedsData
            difference = simplify(self.polynomial({(index,): 1}) - atom.value)
            if isinstance(difference, Expr):
                self.is_zero(difference)

    def is_nonnegative(self, expr: Expr) -> bool:
        low, high = expr.bounds()
        if low < 0 <= high:
            holds = expr if expr.value >= 0 else -expr - 1
            assert isinstance(holds, Expr)
            self._guard(holds, ">=")
            self._tighten(holds)
        return expr.value >= 0

    def _substitute(self, zero: Expr) -> None:
        """Solve for the newest atom that allows it. A newer term may contain an atom, which would form a cycle."""
        if self.frozen:
            return
        for index in sorted(zero.atoms(), reverse=True):
            factor = zero.terms.get((index,))
            rest = {monomial: other for monomial, other in zero.terms.items() if monomial != (index,)}
            if factor is not None and not any(index in m or other % factor for m, other in rest.items()):
                self.replacements[index] = self.polynomial({m: -other // factor for m, other in rest.items()})
                self._simplified.clear()
                return
            if self.atoms[index].kind != "symbol":
                return

    def _tighten(self, nonnegative: Dim) -> None:
        terms = dict(_terms(nonnegative))
        constant = terms.pop((), 0)
        if len(terms) != 1:
            return
        ((monomial, factor),) = terms.items()
        atoms = [self.atoms[index] for index in monomial]
        if len(atoms) == 1 and factor < 0:
            atoms[0].high = min(atoms[0].high, constant // -factor)
        elif len(atoms) == 1:
            atoms[0].low = max(atoms[0].low, -(constant // factor))
        elif factor > 0 > constant and all(atom.low >= 0 for atom in atoms):
            for atom in atoms:
                atom.low = max(atom.low, 1)


class Expr:
    """A size that is not fixed. It has no `int()`: call `fix` to guard on its concrete value."""

    __slots__ = ("key", "scope", "terms", "value")

    def __init__(self, scope: Scope, key: Key) -> None:
        self.scope, self.key, self.terms = scope, key, dict(key)
        self.value = 0
        for monomial, factor in key:
            for index in monomial:
                factor *= scope.atoms[index].value
            self.value += factor

    def atoms(self) -> set[int]:
        return {index for monomial in self.terms for index in monomial}

    @property
    def atom_index(self) -> int:
        """Of an expression that is one atom."""
        (((index,), _),) = self.key
        return index

    def bounds(self) -> tuple[int, int]:
        total_low = total_high = 0
        for monomial, factor in self.key:
            low = high = factor
            for index in monomial:
                atom = self.scope.atoms[index]
                if atom.low >= 0:  # as nearly all are, and this is far quicker
                    low, high = (
                        low * (atom.low if low >= 0 else atom.high),
                        high * (atom.high if high >= 0 else atom.low),
                    )
                else:
                    corners = low * atom.low, low * atom.high, high * atom.low, high * atom.high
                    low, high = min(corners), max(corners)
            total_low, total_high = total_low + low, total_high + high
        return total_low, total_high

    def __add__(self, other: Dim) -> Dim:
        return self if type(other) is int and other == 0 else self.scope.combine(_sum, self, other)

    def __mul__(self, other: Dim) -> Dim:
        return self if type(other) is int and other == 1 else self.scope.combine(_product, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __abs__(self) -> Dim:
        return maximum(self, -self)

    def __sub__(self, other: Dim) -> Dim:
        return self + other * -1

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        if other == 0:
            raise ZeroDivisionError("division by zero")
        return self.scope.remembered(_floordiv, simplify(self), simplify(other))

    def __rfloordiv__(self, other: Dim) -> Dim:
        if self == 0:
            raise ZeroDivisionError("division by zero")
        return self.scope.remembered(_floordiv, simplify(other), simplify(self))

    def __mod__(self, other: Dim) -> Dim:
        return simplify(self - self // other * other)

    def __rmod__(self, other: Dim) -> Dim:
        return simplify(other - other // self * self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int | np.integer | Expr):
            return NotImplemented
        if self is other:
            return True
        dim = other if isinstance(other, Expr) else int(other)
        difference = simplify(self - dim)
        is_equal = self.scope.is_zero(difference) if isinstance(difference, Expr) else difference == 0
        if is_equal and structure(dim) == 1 and isinstance(unsolved := simplify(self), Expr):
            self.scope.pin(unsolved)  # a size that broadcasts must be a plain 1, even if it was a product
        return is_equal

    def __ge__(self, other: Dim) -> bool:
        difference = simplify(self - other)
        return self.scope.is_nonnegative(difference) if isinstance(difference, Expr) else difference >= 0

    def __gt__(self, other: Dim) -> bool:
        return self >= other + 1

    def __lt__(self, other: Dim) -> bool:
        return not self >= other

    def __le__(self, other: Dim) -> bool:
        return not self > other

    def __bool__(self) -> bool:
        return self != 0

    # By identity, so that a dict never compares two, which would add a guard.
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        """Text in which atom `i` is called `d{i}`."""
        products = ("*".join([str(factor), *(f"d{i}" for i in monomial)]) for monomial, factor in self.key)
        return "+".join(text.removeprefix("1*") for text in products).replace("+-", "-")


def _sum(left: Terms, right: Terms) -> Terms:
    return left | {monomial: left.get(monomial, 0) + factor for monomial, factor in right.items()}


def _product(left: Terms, right: Terms) -> Terms:
    terms: Terms = {}
    for (first, first_factor), (second, second_factor) in itertools.product(left.items(), right.items()):
        monomial = tuple(sorted(first + second, reverse=True))
        terms[monomial] = terms.get(monomial, 0) + first_factor * second_factor
    return terms


def _terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Expr) else {(): dim.__index__()}


def structure(dim: Dim) -> object:
    """A key that is equal for equal expressions, and whose comparison records no guard."""
    return dim.key if isinstance(dim, Expr) else dim


def concrete(dim: Dim) -> int:
    """The value for the inputs at hand. Nothing is guarded, so use it for messages and estimates only."""
    return dim.value if isinstance(dim, Expr) else dim


def fix(dim: Dim) -> int:
    """The concrete value, guarded: any other value compiles another plan. One from data raises `NeedsData`."""
    low, high = bounds(dim)
    if low < high and depends_on_data(simplify(dim)):
        raise NeedsData
    return fix_structure(dim)


def fix_structure(dim: Dim) -> int:
    """The same even if it was fed, for what decides a graph's structure: an axis, a rank or the width of a head."""
    value = concrete(dim)
    is_guarded = dim == value
    assert is_guarded
    return int(value)


def simplify(dim: Dim) -> Dim:
    return dim.scope.simplify(dim) if isinstance(dim, Expr) else int(dim)


def bounds(dim: Dim) -> tuple[int, int]:
    dim = simplify(dim)
    return dim.bounds() if isinstance(dim, Expr) else (dim, dim)


def same(left: Dim, right: Dim) -> bool:
    """Whether two dims are equal for all inputs that pass the guards so far."""
    if structure(left) == structure(right):
        return True
    return concrete(left) == concrete(right) and structure(simplify(left - right)) == 0


def same_shape(left: Sequence[Dim], right: Sequence[Dim]) -> bool:
    return len(left) == len(right) and all(map(same, left, right))


def provably_at_most(left: Dim, right: Dim) -> bool:
    return bounds(right - left)[0] >= 0


def depends_on_data(dim: Dim) -> bool:
    return isinstance(dim, Expr) and any(dim.scope.atoms[index].is_data for index in dim.atoms())


def is_fed_integer(dim: Dim) -> bool:
    """Whether it depends on data that is not known to be a size, and so may be anything that its type holds."""
    atoms = [dim.scope.atoms[index] for index in dim.atoms()] if isinstance(dim, Expr) else []
    return any(atom.is_data and (atom.low < 0 or atom.high > MAX_SIZE) for atom in atoms)


def is_divided(dim: Dim) -> bool:
    """Whether a quotient of symbols has a part in it, as after a strided convolution."""
    dim = simplify(dim)
    return isinstance(dim, Expr) and any(dim.scope.atoms[i].kind == "floordiv" for term in dim.terms for i in term)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def ceil_div(dividend: Dim, divisor: Dim) -> Dim:
    return (dividend + divisor - 1) // divisor


def round_up(size: Dim, multiple: int) -> Dim:
    return ceil_div(size, multiple) * multiple


def minimum(left: Dim, right: Dim) -> Dim:
    return _of_either(_lesser, simplify(left), simplify(right))


def maximum(left: Dim, right: Dim) -> Dim:
    return _of_either(_greater, simplify(left), simplify(right))


def _of_either(operation: Callable[[Dim, Dim], Dim], left: Dim, right: Dim) -> Dim:
    either = left if isinstance(left, Expr) else right
    return either.scope.remembered(operation, left, right) if isinstance(either, Expr) else operation(left, right)


def negative(dim: Dim) -> Dim:
    """1 below zero, and otherwise 0. The sign of data stays open, and any other is guarded."""
    return minimum(maximum(-dim, 0), 1) if depends_on_data(simplify(dim)) else int(dim < 0)


def is_at_most(dim: Dim, limit: Dim) -> Dim:
    """1 or 0, as arithmetic that adds no guard."""
    return minimum(maximum(limit + 1 - dim, 0), 1)


def _extreme(kind: Literal["min", "max"], left: Dim, right: Dim) -> Dim:
    if isinstance(left, int) and isinstance(right, int):
        return min(left, right) if kind == "min" else max(left, right)
    difference = left - right
    low, high = bounds(difference)
    is_far = any(isinstance(dim, int) and abs(dim) >= _STANDS_FOR_INFINITY for dim in (left, right))
    may_guard = isinstance(difference, Expr) and not difference.scope.frozen and not is_fed_integer(difference)
    if low >= 0 or high <= 0 or (is_far and may_guard):
        left_is_less = high <= 0 or difference < 0
        return left if left_is_less == (kind == "min") else right
    assert isinstance(difference, Expr)
    pick = min if kind == "min" else max
    (left_low, left_high), (right_low, right_high) = bounds(left), bounds(right)
    operands = tuple(sorted((left, right), key=repr))
    value = pick(concrete(left), concrete(right))
    return difference.scope.term(Atom(kind, operands, value, pick(left_low, right_low), pick(left_high, right_high)))


_lesser, _greater = functools.partial(_extreme, "min"), functools.partial(_extreme, "max")


def scale(size: Dim, factor: float) -> Dim:
    """`floor(size * factor)`, with the product rounded to float32 as Resize's is. Simple factors stay exact."""
    numerator, denominator = factor.as_integer_ratio()
    if denominator <= 64:
        return size * numerator // denominator
    value = int(np.float32(concrete(size)) * np.float32(factor))
    if not isinstance(size, Expr):
        return value
    return size.scope.term(Atom("scale", (size, numerator, denominator), value, 0, MAX_SIZE * math.ceil(factor)))


def wrap(dim: Dim, low: int, high: int) -> Dim:
    """What an integer type with this range holds of a number."""
    dim = simplify(dim)
    value = (concrete(dim) - low) % (high - low + 1) + low
    if not isinstance(dim, Expr):
        return value
    if provably_at_most(low, dim) and provably_at_most(dim, high):
        return dim
    # Sizes do not overflow an int32 in practice, and guarding against that keeps them polynomials.
    if low <= -(1 << 31) and value == dim.value and not is_fed_integer(dim) and low <= dim <= high:
        return dim
    if high >= 1 << 63:
        raise NeedsData  # a plan's numbers are signed
    return dim.scope.term(Atom("wrap", (dim, low, high), value, low, high))


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The polynomial that gives `dividend` when multiplied by `divisor`, if there is one."""
    dividend, divisor = simplify(dividend), simplify(divisor)
    if structure(divisor) == 0:
        return None
    if not isinstance(dividend, Expr):
        if isinstance(divisor, Expr):
            return None if dividend else 0
        return None if dividend % divisor else dividend // divisor
    lead, lead_factor = max(_terms(divisor).items())
    quotient: Dim = 0
    remainder: Dim = dividend
    while structure(remainder) != 0:
        monomial, factor = max(_terms(remainder).items())
        left = list(monomial)
        if factor % lead_factor or any(lead.count(index) > left.count(index) for index in lead):
            return None
        for index in lead:
            left.remove(index)
        part = dividend.scope.polynomial({tuple(left): factor // lead_factor})
        quotient, remainder = quotient + part, remainder - part * divisor
    return quotient


def _floordiv(dividend: Dim, divisor: Dim) -> Dim:
    if (quotient := exact_quotient(dividend, divisor)) is not None:
        return quotient
    if isinstance(divisor, Expr):
        low, high = bounds(dividend)
        reach = max(-low, high)
        least = 0 if low >= 0 and bounds(divisor)[0] >= 0 else -reach
        value = concrete(dividend) // divisor.value
        return divisor.scope.term(Atom("floordiv", (dividend, divisor), value, least, reach))
    if not isinstance(dividend, Expr):
        return dividend // divisor
    if divisor < 0:
        return _floordiv(-dividend, -divisor)
    scope = dividend.scope
    whole = scope.polynomial({monomial: factor // divisor for monomial, factor in dividend.key})
    rest = dividend - whole * divisor
    if not isinstance(rest, Expr):
        return whole
    common = math.gcd(divisor, *(factor for monomial, factor in rest.key if monomial))
    if common > 1:
        return whole + _floordiv(scope.polynomial({m: f // common for m, f in rest.key}), divisor // common)
    if (nested := _merged_quotients(rest, divisor)) is not None:
        return whole + nested
    low, high = rest.bounds()
    return whole + scope.term(Atom("floordiv", (rest, divisor), rest.value // divisor, low // divisor, high // divisor))


def _merged_quotients(dividend: Expr, divisor: int) -> Dim | None:
    """`(a // b + c) // d` is `(a + b * c) // (b * d)`, which keeps a series of strided layers to one quotient."""
    constant = dividend.terms.get((), 0)
    variable = [(monomial, factor) for monomial, factor in dividend.key if monomial]
    (monomial, factor), *others = variable
    if others or factor != 1 or len(monomial) != 1:
        return None
    inner = dividend.scope.atoms[monomial[0]]
    if inner.kind != "floordiv" or isinstance(inner.operands[1], Expr):
        return None
    inner_dividend, inner_divisor = inner.operands
    if inner_divisor * divisor > MAX_SIZE:
        return None
    return _floordiv(inner_dividend + inner_divisor * constant, inner_divisor * divisor)
