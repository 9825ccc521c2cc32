"""What a provider is asked, and the steps that it answers with.

A session makes each of its providers once, through the registry. To compile a region it asks what the
provider has `declined`, and has it `lower` each piece that it gets. Every time that a plan is loaded,
which on a warm start is all that happens, it has the provider `load` the plan's delegate steps.
"""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from onnxjit.errors import EPFail, Error, InvalidArgument
from onnxjit.graph.dims import Dim, Shape, product
from onnxjit.graph.dtypes import STRING, Array, DType
from onnxjit.graph.ir import Graph, Node, TensorType, Value

if TYPE_CHECKING:
    from onnxjit.codegen.function import Routine


@dataclass(eq=False, repr=False)
class Buffer:
    """Memory that steps exchange. The planner decides where it lives."""

    dtype: DType
    size: Dim  # in elements
    contents: Array | None = None  # of a constant
    # Set once the buffer crosses to Python, where it is a C-ordered array of this shape.
    shape: Shape | None = None
    key: str | None = None  # of a constant that is in the weight store already, and so has no contents
    stands_for: DType | None = None  # as for a `Value`

    @property
    def is_constant(self) -> bool:
        return self.contents is not None or self.key is not None

    @classmethod
    def holding(cls, value: Value) -> Buffer:
        if value.type is None:
            return cls(STRING, 0, shape=())  # any Python object
        return cls(value.dtype, product(value.shape), value.constant, value.shape, stands_for=value.stands_for)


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
    copies: tuple[Buffer, Buffer] | None = None  # if all that it does is copy the whole of one buffer to another
    overwrites: tuple[Buffer, Buffer] | None = None  # an operand, and a result that may take its memory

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
    reason: str = ""  # why it has no kernel

    def buffers(self) -> list[Buffer]:
        return [buffer for buffer in (*self.inputs, *self.captures, *self.outputs) if buffer is not None]


@dataclass(eq=False)
class DelegateCall:
    """Work that a provider does by its own means, through the `Delegate` that it loads from `attributes`."""

    provider: str
    kernel: str  # what profiles call the step
    # Numbers, strings, None, NumPy arrays, and lists and string-keyed dicts of these. They are cached with the
    # plan. Tuples come back as lists, and arrays as read-only ones that all of a model's plans share.
    attributes: Mapping[str, Any]
    inputs: list[Buffer]
    outputs: list[Buffer]  # new ones, as from `Buffer.holding`
    labels: list[str]
    dims: list[Dim] = field(default_factory=list)  # whose concrete values the delegate is given
    multiply_adds: Dim = 0

    def buffers(self) -> list[Buffer]:
        return [*self.inputs, *self.outputs]


Step: TypeAlias = KernelCall | NodeCall | DelegateCall


class DeviceArray(ABC):
    """A C-ordered tensor in a device's memory, which is freed with this object.

    A subclass that has `__dlpack__` and `__dlpack_device__` lends them to its `OrtValue`.
    """

    device: Device
    dtype: DType
    shape: tuple[int, ...]

    @abstractmethod
    def numpy(self) -> Array:
        """A copy in host memory."""

    @abstractmethod
    def update(self, source: Array | DeviceArray) -> None:
        """Overwrite the elements from an array of this dtype and shape, on the host or on this device."""

    def address(self) -> int:
        raise InvalidArgument(f"{self.device.kind} memory has no addresses")


class Device(ABC):
    """Memory apart from the host's. There is one object for each device in a process."""

    kind: str  # as `OrtValue` names it: its provider's name in lower case, without "ExecutionProvider"
    index: int = 0

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray: ...

    def upload(self, array: Array) -> DeviceArray:
        result = self.zeros(array.shape, array.dtype)
        result.update(array)
        return result

    def at_address(self, address: int, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        """A view of memory that the caller owns."""
        raise InvalidArgument(f"{self.kind} memory has no addresses")

    def from_dlpack(self, source: Any) -> DeviceArray:
        """A view of an object with `__dlpack__`."""
        raise InvalidArgument(f"{self.kind} memory cannot be shared through DLPack")

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all the work that the device was given."""


class Delegate(Protocol):
    def __call__(
        self, inputs: Sequence[Array | DeviceArray], dims: Sequence[int], keep: Sequence[bool]
    ) -> Sequence[Array | DeviceArray]:
        """The outputs, of the planned types, in memory that nothing else refers to or will write.

        Inputs are C-ordered and must not be written. Only a provider that has a `device` is given device
        arrays, and only that device's. `keep` says which outputs are wanted there; either kind will do for any.
        Raise `Fail`, naming the node, for bad data. Anything that is not an onnxjit error becomes `EPFail`.
        """


class Form(NamedTuple):
    """How a value is held at the edge of a piece: cast to `dtype`, and transposed by `axes`."""

    dtype: DType | None = None
    axes: tuple[int, ...] | None = None

    def type_of(self, value: Value) -> TensorType:
        shape = value.shape if self.axes is None else tuple(value.shape[axis] for axis in self.axes)
        return TensorType(value.dtype if self.dtype is None else self.dtype, shape)


class Provider(ABC):
    """Its methods, other than delegates, are called by one thread at a time."""

    name: str
    # Whatever besides the options decides what it compiles, such as a library's version and the device.
    identity: str = ""
    # Rewrites that are switched off in its sessions. See `passes.optimise.rule_names`.
    disabled_rules: frozenset[str] = frozenset()
    # Those of "onnxjit.Attend" and "onnxjit.UpdateCache" that it takes. Its sessions spell out the others.
    primitives: frozenset[str] = frozenset()
    # Whether the session lets it use an optional method, such as "fuse". The engine sets this before it compiles.
    allows: Callable[[str], bool] = staticmethod(lambda _: True)
    device: Device | None = None
    # Whether one delegate may be called by several threads at once. If not, the engine makes them take turns.
    is_reentrant: bool = False

    @abstractmethod
    def declined(self, graph: Graph) -> Mapping[Node, str]:
        """The nodes of a typed graph that it cannot run, each with the reason. The graph must stay as it is.

        Nodes with subgraphs or with untyped values stay on the CPU whatever the answer. Every piece gets its
        own copy of the `onnxjit.Dims` nodes, and of the nodes that read constants alone, that it needs. If
        those are declined, the first kind arrives as an input and the second as a constant.
        """

    @abstractmethod
    def lower(self, graph: Graph, inputs: Sequence[Buffer]) -> tuple[list[Step], list[Buffer]]:
        """The steps that compute a piece, and the buffers that then hold its outputs.

        The piece is the provider's to change: its nodes and values are copies. Its inputs have no producers,
        but `Value.ints` works on those that are shape operands. No input or output is listed twice.
        """

    def form(self, value: Value, piece: Graph) -> Form:
        """How the buffer of one of a piece's inputs or outputs holds it. The CPU converts, once for each value."""
        return Form()

    def load(self, attributes: dict[str, Any]) -> Delegate:
        """Called once for each delegate step of a plan. The delegate is dropped with the plan."""
        raise EPFail(f"{self.name} has no delegates")


@contextlib.contextmanager
def failures_of(provider: str, *, exempt: bool = False) -> Iterator[None]:
    """Turns whatever a provider raises, other than onnxjit's own errors, into `EPFail`."""
    try:
        yield
    except Exception as error:
        if exempt or isinstance(error, Error):
            raise
        raise EPFail(f"{provider} failed with {type(error).__name__}: {error}") from error


class Unusable(EPFail):
    """A provider cannot work on this machine. The message names the missing driver, library or extra."""


class Factory(Protocol):
    """What the registry holds for a provider: usually a module, which must be quick to import.

    One whose provider has a device also has `device(index: int) -> Device`, which may raise `Unusable`.
    """

    def is_available(self) -> bool:
        """Whether `get_available_providers` lists it. This must be cheap. It can be asked for by name anyway."""

    def create(self, options: Mapping[str, str]) -> Provider:
        """Raises `Unusable` if it cannot work here, and `InvalidArgument` for a bad option."""
