"""Writing the Python function that checks a region's guards and works out its numbers."""

from collections.abc import Iterable, Sequence

from onnxjit.graph.dims import Atom, Dim, Expr
from onnxjit.graph.specialise import Region

_HALF = 1 << 63


def wrapped(number: int) -> int:
    """As a 64-bit word. The stride of an axis that is never stepped along may be of any size."""
    return (number + _HALF) % (2 * _HALF) - _HALF


def source(region: Region, numbers: Sequence[Expr]) -> str:
    guards = region.scope.guards
    needed = _atoms_needed([*numbers, *(expr for expr, _ in guards)], region.scope.atoms)
    lines, conditions = [], []
    for position, symbols in enumerate(region.inputs):
        places = [
            (f"shapes[{position}][{axis}]", dim) for axis, dim in enumerate(symbols.type.shape if symbols.type else ())
        ]
        places += [(f"elements[{position}][{index}]", symbol) for index, symbol in enumerate(symbols.elements or ())]
        lines += [f"{dim} = {place}" for place, dim in places if isinstance(dim, Expr)]
        conditions += [f"{place} == {dim}" for place, dim in places if not isinstance(dim, Expr)]
    atoms = region.scope.atoms
    lines += [f"d{index} = {_spell(atoms[index])}" for index in sorted(needed) if atoms[index].kind != "symbol"]
    conditions += [f"{expr} {relation} 0" for expr, relation in guards]
    lines += [f"if not {condition}: return None" for condition in conditions]
    lines.append(f"numbers = ({''.join(f'{number}, ' for number in numbers)})")
    lines.append(f"if numbers and max(map(abs, numbers)) >= {_HALF}:")
    lines.append(f"    return tuple((number + {_HALF}) % {2 * _HALF} - {_HALF} for number in numbers)")
    lines.append("return numbers")
    return "\n    ".join(["def bind(shapes, elements):", *lines])


def _atoms_needed(dims: Iterable[Dim], atoms: Sequence[Atom]) -> set[int]:
    needed: set[int] = set()
    waiting = list(dims)
    while waiting:
        dim = waiting.pop()
        new = dim.atoms() - needed if isinstance(dim, Expr) else set()
        needed |= new
        waiting += [operand for index in new for operand in atoms[index].operands]
    return needed


def _spell(atom: Atom) -> str:
    if atom.kind != "floordiv":
        return f"{atom.kind}({', '.join(map(str, atom.operands))})"
    dividend, divisor = atom.operands
    # A zero divisor fails a guard further down.
    return f"({dividend}) // ({divisor} or 1)" if isinstance(divisor, Expr) else f"({dividend}) // {divisor}"
