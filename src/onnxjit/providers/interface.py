"""What a provider is asked, and the steps that it answers with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias

from onnxjit.codegen.function import Routine
from onnxjit.graph.dims import Dim, Shape, product
from onnxjit.graph.dtypes import STRING, Array, DType
from onnxjit.graph.ir import Graph, Node, TensorType, Value


@dataclass(eq=False, repr=False)
class Buffer:
    """Memory that steps exchange. The planner decides where it lives."""

    dtype: DType
    size: Dim  # in elements
    contents: Array | None = None  # of a constant
    # Set once the buffer crosses to Python, where it is a C-ordered array of this shape.
    shape: Shape | None = None

    @classmethod
    def holding(cls, value: Value) -> "Buffer":
        if value.type is None:
            return cls(STRING, 0, shape=())  # any Python object
        return cls(value.dtype, product(value.shape), value.constant, value.shape)


class Failure(NamedTuple):
    """Something that generated code checks, and the node to blame."""

    label: str
    operands: list[TensorType]
    cause: str


@dataclass
class KernelCall:
    """A generated kernel, run once for each task."""

    routine: Routine
    tasks: Dim
    arguments: list[Dim | Buffer]  # a buffer takes two words: an address and an offset in bytes
    scratch_bytes: Dim  # for each thread
    labels: list[str]
    failures: list[Failure]
    multiply_adds: Dim
    work: Dim = 0  # in operations, by which the runner judges when to look out for Ctrl-C

    def buffers(self) -> list[Buffer]:
        return [argument for argument in self.arguments if isinstance(argument, Buffer)]


@dataclass(eq=False)
class NodeCall:
    """A node that is evaluated from Python."""

    node: Node
    inputs: list[Buffer | None]
    outputs: list[Buffer]
    captures: list[Buffer] = field(default_factory=list)
    provider: str = "CPUExecutionProvider"

    def buffers(self) -> list[Buffer]:
        return [buffer for buffer in (*self.inputs, *self.captures, *self.outputs) if buffer is not None]


Step: TypeAlias = KernelCall | NodeCall


class Provider(Protocol):
    name: str

    def declines(self, node: Node) -> str | None:
        """Why this provider cannot run the node, or None if it can."""

    def lower(self, graph: Graph, inputs: Sequence[Buffer]) -> tuple[list[Step], list[Buffer]]:
        """The steps that compute a graph of accepted nodes, and the buffers that then hold its outputs."""
