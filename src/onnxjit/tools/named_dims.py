"""Symbolic sizes that hold for every input, and their text in a model file."""

import contextlib
import itertools
from collections.abc import Collection, Iterator

from onnx import TensorShapeProto

from onnxjit.graph.dims import Dim, Expr, NeedsData, Relation, Scope, simplify

UNKNOWN = "unk__"  # how the names of sizes that have no formula begin

# Rules need an example of each size. These suit five halvings and a table of 512 positions, and are rare in weights.
_EXAMPLES = (96, 160, 224, 352, 416)


class NamedDims(Scope):
    """A plan may assume whatever its example shows, and a file may not. Such a guard raises `NeedsData` here.

    With `merges`, two sizes that an operator compares become one.
    """

    def __init__(self, taken: Collection[str], largest: int, merges: bool) -> None:
        super().__init__()
        self._largest, self._merges = largest, merges
        self._examples = itertools.cycle(_EXAMPLES[:1] if merges else _EXAMPLES)
        self._new_names: Iterator[str] = (name for n in itertools.count() if (name := f"{UNKNOWN}{n}") not in taken)
        self._by_text: dict[str, Expr] = {}
        self._names: dict[Expr, str] = {}

    def read(self, dim: TensorShapeProto.Dimension, least: int = 0) -> Dim:
        """A size that is not stated is a new one."""
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        if dim.dim_param in ("", "?"):
            return self.new_size(least=least)
        return self._by_text[dim.dim_param] if dim.dim_param in self._by_text else self.new_size(dim.dim_param, least)

    def new_size(self, name: str = "", least: int = 0) -> Expr:
        # Rules never fix a symbol that is marked as data, nor branch on it.
        size = self.symbol(next(self._examples), least, self._largest, is_data=True)
        self._names[size] = name or next(self._new_names)
        self._by_text[self._names[size]] = size
        return size

    def write(self, dim: Dim) -> int | str:
        """A size that depends on integers which only a run can tell gets a name, and no formula."""
        dim = simplify(dim)
        if not isinstance(dim, Expr):
            return dim
        if dim not in self._names:
            self._names[dim] = self._formula(dim) if self._has_formula(dim) else next(self._new_names)
            self._by_text[self._names[dim]] = dim
        return self._names[dim]

    @contextlib.contextmanager
    def conditionally(self) -> Iterator[None]:
        """What a subgraph demands of sizes need not hold outside it, since it may never run."""
        previous, self.frozen = self.frozen, not self._merges
        try:
            yield
        finally:
            self.frozen = previous

    def _tighten(self, nonnegative: Dim) -> None:
        """That the example passed a comparison says nothing of other sizes."""

    def _guard(self, expr: Expr, relation: Relation) -> None:
        if relation == "==":
            fixes_a_size = len({factor > 0 for monomial, factor in expr.key if monomial}) == 1
            if fixes_a_size or (not self._merges and all(self.atoms[i].kind == "symbol" for i in expr.atoms())):
                raise NeedsData
        super()._guard(expr, relation)

    def _substitute(self, zero: Expr) -> None:
        if self._merges or self.atoms[max(zero.atoms())].kind != "symbol":
            super()._substitute(zero)

    def _has_formula(self, dim: Dim) -> bool:
        return not isinstance(dim, Expr) or all(map(self._has_text, dim.atoms()))

    def _has_text(self, index: int) -> bool:
        atom = self.atoms[index]
        if atom.kind == "symbol":
            return self.polynomial({(index,): 1}) in self._names
        # A formula would miss how Resize rounds its product to float32, and how a size overflows a byte or two.
        is_exact = atom.kind != "scale" and (atom.kind != "wrap" or atom.high >= 2**31 - 1)
        return is_exact and all(map(self._has_formula, atom.operands))

    def _formula(self, dim: Dim) -> str:
        """In SymPy's syntax, in which other tools read sizes."""
        if not isinstance(dim, Expr):
            return str(dim)
        products = sorted((not monomial, sorted(map(self._atom, monomial)), factor) for monomial, factor in dim.key)
        text = ""
        for _, names, factor in products:
            coefficient = [] if names and abs(factor) == 1 else [str(abs(factor))]
            text += (" - " if factor < 0 else " + ") + "*".join([*coefficient, *names])
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

    def _atom(self, index: int) -> str:
        atom, alone = self.atoms[index], self.polynomial({(index,): 1})
        operands = [self._formula(operand) for operand in atom.operands]
        match atom.kind:
            case "symbol":
                assert isinstance(alone, Expr)
                return _bracketed(self._names[alone])
            case "floordiv":
                return f"floor({_bracketed(operands[0])}/{_bracketed(operands[1])})"
            case "wrap":
                return operands[0]
            case _:
                return f"{atom.kind.title()}({', '.join(sorted(operands))})"


def _bracketed(text: str) -> str:
    return f"({text})" if set(text) & set("+-*/") else text
