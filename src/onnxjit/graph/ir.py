"""The one graph type. A loaded graph has no types on its values; a specialised one has."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntFlag
from typing import Any, NamedTuple

import numpy as np

from onnxjit import collector, mapped
from onnxjit.graph import dtypes
from onnxjit.graph.dims import Dim, Shape, concrete, fix, product
from onnxjit.graph.dims import NeedsData as NeedsData
from onnxjit.graph.dtypes import Array, DType


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape


class Declared(NamedTuple):
    """What is promised about a tensor. `None` stands for whatever is left open."""

    dtype: DType | None = None
    shape: tuple[int | None, ...] | None = None


_OPEN = Declared()


class Origin(IntFlag):
    """What is known about a size or an integer that one region hands to another."""

    SHAPES = 0  # it follows from the shapes that were fed
    FIXED = 1  # it is a constant
    DATA = 2  # it depends on the values that were fed
    SIZE = 4  # it is not negative, nor above any size


class Origins(NamedTuple):
    axes: Sequence[Origin]
    elements: Sequence[Origin] | None = None  # if they are known as dims


@dataclass(eq=False, repr=False, slots=True)
class Value:
    name: str = ""
    # None in a loaded graph, and for what only NumPy handles: strings, sequences, maps and results of unknown shape.
    type: TensorType | None = None
    producer: Node | None = None
    # The elements, if they are known before the run. Those that are symbolic make an object array of dims.
    contents: Array | None = None
    # Works the contents out on demand, which may add guards.
    derive: Callable[[], Array] | None = None
    is_constant: bool = False
    declared: Declared = _OPEN
    # Of a float32 value that passes between regions: the narrow type that the model gives it.
    stands_for: DType | None = None

    @classmethod
    def of(cls, array: Array, name: str = "") -> Value:
        """A constant."""
        if not mapped.views_a_file(array):
            collector.expect_garbage(array.nbytes)
        return cls(name, TensorType(array.dtype, array.shape), contents=array, is_constant=True)

    @property
    def dtype(self) -> DType:
        if self.type is None:
            raise NeedsData
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        if self.type is None:
            raise NeedsData
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def constant(self) -> Array | None:
        return self.contents if self.is_constant else None

    def known(self) -> Array:
        """The contents, perhaps symbolic. Raises `NeedsData` if they come from data."""
        if self.contents is None:
            if self.derive is None:
                raise NeedsData
            self.contents = self.derive()
        return self.contents

    def ints(self) -> list[Dim]:
        """The elements of a shape operand, flattened."""
        if not dtypes.is_integer(self.dtype) and self.dtype != dtypes.BOOL:
            raise ValueError(f"expected integers, not {self.dtype}")
        return list(self.known().ravel().tolist())

    def array(self) -> Array:
        """The contents as plain numbers. Symbolic ones are fixed by guards."""
        contents = self.known()
        if contents.dtype == self.dtype:
            return contents
        return np.array([fix(dim) for dim in contents.flat], self.dtype).reshape(contents.shape)

    def __repr__(self) -> str:
        return f"{self.name!r}: {describe(self)}"


@dataclass(eq=False, repr=False, slots=True)
class Node:
    op: str  # "Add" in the default domain, "com.microsoft.Gelu" elsewhere
    inputs: list[Value | None]  # None where an optional input is left out
    outputs: list[Value]
    attributes: dict[str, Any] = field(default_factory=dict)
    # How errors refer to the model's own node, also from the nodes that it was rewritten into.
    label: str = ""
    # The values of enclosing graphs that this node's subgraphs read.
    captures: list[Value] = field(default_factory=list)

    def __post_init__(self) -> None:
        for output in self.outputs:
            output.producer = self

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def input(self, index: int) -> Value:
        value = self.inputs[index]
        assert value is not None
        return value

    def optional(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def reads(self) -> Iterator[Value]:
        return (value for value in (*self.inputs, *self.captures) if value is not None)

    def subgraphs(self) -> dict[str, Graph]:
        return {name: value for name, value in self.attributes.items() if isinstance(value, Graph)}

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(describe, self.inputs))}) -> {', '.join(map(describe, self.outputs))}"


@dataclass(eq=False, repr=False)
class Graph:
    inputs: list[Value]
    outputs: list[Value]
    nodes: list[Node]  # each after those it reads from
    # Values that stand for a constant in this graph alone, as an overridable initializer does when it is not fed.
    bound: dict[Value, Value] = field(default_factory=dict)
    # Whether its inputs are the user's, and must be as they are declared. Otherwise another region hands them over.
    is_fed: bool = True
    # Of the inputs that are handed over, but for those of which only the run can tell.
    origins: dict[Value, Origins] = field(default_factory=dict)
    # Of a loop's body: how many values it carries. They follow the iteration number and the condition.
    carried: int | None = None
    # The positions of the outputs that may leave as float32 in place of narrow floats, as a branch's do.
    unrounded: frozenset[int] = frozenset()

    def uses(self) -> dict[Value, list[Node | None]]:
        """Each value's readers, once for each reading. `None` stands for being an output."""
        uses: dict[Value, list[Node | None]] = {}
        for node in self.nodes:
            for value in node.reads():
                uses.setdefault(value, []).append(node)
        for value in self.outputs:
            uses.setdefault(value, []).append(None)
        return uses

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs included."""
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs().values():
                yield from subgraph.walk()


def free_values(graphs: Iterable[Graph]) -> list[Value]:
    """What subgraphs read from outside, other than constants: the captures of their node."""
    free: dict[Value, None] = {}
    for graph in graphs:
        own = {*graph.inputs, *(output for node in graph.nodes for output in node.outputs)}
        read = (*(value for node in graph.nodes for value in node.reads()), *graph.outputs)
        free |= {value: None for value in read if value not in own and not value.is_constant}
    return list(free)


def describe(operand: object) -> str:
    """An operand's type for a message, as in `float32[2,3]`."""
    if isinstance(operand, Value) and operand.type is None:
        return "?"
    if isinstance(operand, Value | np.ndarray | np.generic):
        return f"{operand.dtype}[{','.join(str(concrete(dim)) for dim in operand.shape)}]"
    return "none" if operand is None else type(operand).__name__


def failure(node_label: str, operands: Sequence[object], cause: object) -> str:
    return f"{node_label} cannot run on ({', '.join(map(describe, operands))}): {cause}"
