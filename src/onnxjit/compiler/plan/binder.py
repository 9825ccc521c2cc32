"""Writing a plan's binder: the routine that tests arguments against its guards, and works out its frame's numbers.

    refuse unless each input has the planned element type, rank and fixed sizes
    read the symbols: open sizes, and the integers that decide a shape
    accept if they are what they were last time
    refuse unless every guard holds
    work out the numbers

Guards are what keeps kernels inside their buffers, and a fed integer can be anything, so guards are evaluated exactly.
The numbers wrap around: they follow from sizes that the guards have bounded, or are strides that nothing steps along.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import F32, I64, I128, Vector, where
from onnxjit.graph import dtypes
from onnxjit.graph.dims import Atom, Dim, Expr, Key, Monomial, Relation, Scope, bounds, concrete
from onnxjit.graph.specialise import InputSymbols, Region
from onnxjit.runtime import layout
from onnxjit.runtime.layout import Descriptor, Frame
from onnxjit.runtime.plan import Word

_REFUSED = 1
_MAX_INT64, _MAX_INT128 = (1 << 63) - 1, (1 << 127) - 1
# Coefficients above this are not sizes, but stand for infinity.
_MAX_PLAIN_COEFFICIENT = 1 << 40
# A binder that works out more than this is that of a whole network, which takes far longer to run.
_MAX_OPTIMISED_NUMBERS = 48
_RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}


def binder(
    target: Target,
    region: Region,
    unrounded: Sequence[bool],
    numbers: Mapping[Word, Expr],
    addresses: Mapping[int, Word],
    new_word: Callable[[], Word],
) -> Routine:
    """`addresses` has the word for the data of each input that kernels read."""
    f = Function("bind", target)
    frame, arguments = f.pointer_parameter(I64), f.pointer_parameter(I64)
    symbols: dict[int, Vector] = {}
    for position, planned in enumerate(region.inputs):
        if planned is not None:
            symbols |= _read_input(arguments.pointer(position, I64), planned, unrounded[position])
    for position, word in addresses.items():
        frame[word] = arguments.pointer(position, I64)[Descriptor.DATA]

    remembered = {new_word(): value for value in symbols.values()}
    is_unchanged = frame[Frame.IS_BOUND] != 0
    for word, value in remembered.items():
        is_unchanged &= frame[word] == value
    with f.when(is_unchanged):
        f.leave()

    arithmetic = _Arithmetic(f, region.scope, symbols, frame[Frame.THREADS])
    for expr, relation in _strictest(region.scope):
        f.fail_if(~_RELATIONS[relation](arithmetic.exact(expr).value, 0), _REFUSED)
    # All are worked out before any is stored, since a refusal must leave the frame as it was.
    values = {word: arithmetic.wrapped(expr) for word, expr in numbers.items()}
    for word, value in (values | remembered).items():
        frame[word] = value
    frame[Frame.IS_BOUND] = 1
    return f.finish(optimise=len(numbers) <= _MAX_OPTIMISED_NUMBERS)


def _strictest(scope: Scope) -> list[tuple[Dim, Relation]]:
    """The guards, without those that another implies. Each tensor's size is bounded, and most differ by a factor."""
    guards: list[tuple[Dim, Relation]] = [guard for guard in scope.guards if guard[1] != ">="]
    least_constants: dict[Key, int] = {}
    for expr in (expr for expr, relation in scope.guards if relation == ">="):
        divisor = math.gcd(*(factor for monomial, factor in expr.key if monomial))
        variable_part = tuple((monomial, factor // divisor) for monomial, factor in expr.key if monomial)
        constant = expr.terms.get((), 0) // divisor
        least_constants[variable_part] = min(constant, least_constants.get(variable_part, constant))
    for variable_part, constant in least_constants.items():
        guards.append((scope.polynomial(dict(variable_part)) + constant, ">="))
    return guards


def _read_input(descriptor: Pointer, planned: InputSymbols, is_unrounded: bool) -> dict[int, Vector]:
    """The values of an input's symbols, by their index among the atoms."""
    f, symbols = descriptor.function, {}
    if planned.type is None:
        f.fail_if(descriptor[Descriptor.TYPE] > layout.ABSENT, _REFUSED)
        return {}

    def read(value: Vector, dim: Dim) -> None:
        if isinstance(dim, Expr):
            symbols[dim.atom_index] = value
            low, high = dim.scope.atoms[dim.atom_index].limits
            if low > -_MAX_INT64 - 1 or high < _MAX_INT64:
                f.fail_if((value < low) | (value > min(high, _MAX_INT64)), _REFUSED)
        else:
            f.fail_if(value != dim, _REFUSED)

    dtype, shape = planned.type
    code = dtypes.element(dtype).code + (layout.UNROUNDED if is_unrounded else 0)
    f.fail_if((descriptor[Descriptor.TYPE] != code) | (descriptor[Descriptor.RANK] != len(shape)), _REFUSED)
    for axis, dim in enumerate(shape):
        read(descriptor[Descriptor.SHAPE + axis], dim)
    if planned.elements is not None:
        for axis, size in enumerate(planned.elements.shape):
            read(descriptor[Descriptor.SHAPE + axis], size)
        for index, dim in enumerate(planned.elements.flat):
            read(descriptor.pointer(Descriptor.DATA, dtype)[index].to(I64), dim)
    return symbols


class _Exact(NamedTuple):
    value: Vector  # in 64 bits, or in 128 if its magnitude asks for that
    magnitude: int  # a bound on its absolute value


class _Arithmetic:
    """Writes straight-line code for dims, each part once. What it cannot hold exactly refuses the arguments."""

    def __init__(self, f: Function, scope: Scope, symbols: Mapping[int, Vector], threads: Vector) -> None:
        self._f, self._scope = f, scope
        self._symbols = {**symbols, scope.threads.atom_index: threads}
        self._exact: dict[Monomial, _Exact] = {}
        self._wrapped: dict[Monomial, Vector] = {}
        self._polynomials: dict[Expr, Vector] = {}

    def wrapped(self, dim: Dim) -> Vector:
        if not isinstance(dim, Expr):
            return self._f.constant(dim)
        if dim not in self._polynomials:
            first, *rest = (self._wrapped_monomial(monomial) * factor for monomial, factor in dim.key)
            self._polynomials[dim] = sum(rest, first)
        return self._polynomials[dim]

    def _wrapped_monomial(self, monomial: Monomial) -> Vector:
        if monomial not in self._wrapped:
            if not monomial:
                value = self._f.constant(1)
            elif len(monomial) > 1:
                value = self._wrapped_monomial(monomial[:1]) * self._wrapped_monomial(monomial[1:])
            elif monomial in self._exact or _needs_exactness(atom := self._scope.atoms[monomial[0]]):
                value = self._exact_monomial(monomial).value.to(I64)
            else:
                value = _apply(atom, [self.wrapped(operand) for operand in atom.operands])
            self._wrapped[monomial] = value
        return self._wrapped[monomial]

    def exact(self, dim: Dim) -> _Exact:
        if not isinstance(dim, Expr):
            return self._constant(dim)
        total = None
        for monomial, factor in dim.key:
            term = self._constant(factor) if not monomial else self._exact_monomial(monomial)
            if monomial and factor != 1:
                term = self._combine(operator.mul, term, self._constant(factor))
            total = term if total is None else self._combine(operator.add, total, term)
        assert total is not None
        return total

    def _constant(self, number: int) -> _Exact:
        if abs(number) > _MAX_INT128:
            self._f.leave(_REFUSED)
        return _Exact(self._f.constant(number, I64 if abs(number) <= _MAX_INT64 else I128), abs(number))

    def _exact_monomial(self, monomial: Monomial) -> _Exact:
        if monomial not in self._exact:
            if len(monomial) > 1:
                first, rest = self._exact_monomial(monomial[:1]), self._exact_monomial(monomial[1:])
                self._exact[monomial] = self._combine(operator.mul, first, rest)
            else:
                self._exact[monomial] = self._exact_atom(monomial[0])
        return self._exact[monomial]

    def _exact_atom(self, index: int) -> _Exact:
        atom = self._scope.atoms[index]
        if atom.kind == "symbol":
            return _Exact(self._symbols[index], min(max(map(abs, atom.limits)), _MAX_INT64 + 1))
        if atom.kind == "wrap":
            number, (low, high) = self.wrapped(atom.operands[0]), map(concrete, atom.operands[1:])
            return _Exact(((number - low) & (high - low)) + low, max(-low, high))
        operands = [self.exact(operand) for operand in atom.operands]
        if atom.kind in ("min", "max"):
            magnitude = max(operand.magnitude for operand in operands)
            return _Exact(_apply(atom, [_held(operand.value, magnitude) for operand in operands]), magnitude)
        if atom.kind == "scale":
            return _Exact(_apply(atom, [self._narrowed(operands[0]).value]), _MAX_INT64 + 1)
        dividend, divisor = map(self._narrowed, operands)
        least_divisor = atom.operands[1] if isinstance(atom.operands[1], int) else 1
        return _Exact(_apply(atom, [dividend.value, divisor.value]), -(-dividend.magnitude // least_divisor))

    def _combine(self, operation: Callable[..., object], left: _Exact, right: _Exact) -> _Exact:
        bound: Callable[[int, int], int] = operation  # type: ignore[assignment]
        if bound(left.magnitude, right.magnitude) > _MAX_INT128:
            left, right = self._narrowed(left), self._narrowed(right)
        magnitude = bound(left.magnitude, right.magnitude)
        value = operation(_held(left.value, magnitude), _held(right.value, magnitude))
        assert isinstance(value, Vector)
        return _Exact(value, magnitude)

    def _narrowed(self, number: _Exact) -> _Exact:
        if number.magnitude <= _MAX_INT64:
            return number
        wide = number.value.to(I128)
        self._f.fail_if((wide > _MAX_INT64) | (wide < -_MAX_INT64), _REFUSED)
        return _Exact(wide.to(I64), _MAX_INT64)


def _held(value: Vector, magnitude: int) -> Vector:
    return value.to(I64 if magnitude <= _MAX_INT64 else I128)


def _needs_exactness(atom: Atom) -> bool:
    """Whether it may be a shape that is cut down from numbers near the ends of the range, as a Slice's is."""
    coefficients = (c for dim in atom.operands for c in (dim.terms.values() if isinstance(dim, Expr) else [dim]))
    return atom.kind == "symbol" or atom.is_unbounded or any(abs(c) > _MAX_PLAIN_COEFFICIENT for c in coefficients)


def _apply(atom: Atom, operands: list[Vector]) -> Vector:
    match atom.kind, atom.operands:
        case "min", _:
            return where(operands[0] < operands[1], *operands)
        case "max", _:
            return where(operands[0] > operands[1], *operands)
        case "scale", (_, int(numerator), int(denominator)):
            scaled = operands[0].to(F32) * (numerator / denominator)
            return scaled.clamp(-(2.0**62), 2.0**62).to(I64)
        case "floordiv", (_, int(divisor)) if divisor & divisor - 1 == 0:
            return operands[0] >> divisor.bit_length() - 1
        case "floordiv", dims if all(bounds(dim)[0] >= 0 for dim in dims):  # as a task grid's many are
            return operands[0] // operands[1].at_least(1)
    dividend, divisor_or_zero = operands
    # A zero divisor fails a guard of its own. Like it, the least integer over -1 would trap.
    by = where(divisor_or_zero == 0, 1, divisor_or_zero)
    quotient = dividend.at_least(-_MAX_INT64) // by
    remainder = dividend - quotient * by
    return quotient - ((remainder != 0) & ((remainder ^ by) < 0)).to(I64)
