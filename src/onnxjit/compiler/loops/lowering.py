"""Lowering a graph to jobs.

Each value becomes a lazy tensor, and stays one until something needs it in memory. A chain of
elementwise operators, views, gathers and reductions thus ends up as the term of a single loop.
Every buffer takes the layout of the memory that it is computed from, so a transpose moves nothing.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

from onnxjit.compiler.loops import terms
from onnxjit.compiler.loops.heuristics import CHEAP, FEW_ROWS, LARGE_LOOP, MAX_TERM_DEPTH, MAX_TERM_SIZE, size_hint
from onnxjit.compiler.loops.jobs import Job, Loop, assignment, buffer_of
from onnxjit.compiler.loops.tensor import Sums, Tensor, dense_strides, reads_sums
from onnxjit.compiler.loops.terms import Load, Reduce, Term, is_static
from onnxjit.graph import constants, dtypes, precision
from onnxjit.graph.constants import Constants
from onnxjit.graph.dims import Dim, product, same, same_shape, structure
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import Graph, NeedsData, Node, Value
from onnxjit.graph.operator import OPERATORS
from onnxjit.providers.interface import Buffer, Failure, NodeCall

L = TypeVar("L", bound="Lowering")
# Gives the node's outputs, or None to leave it to NumPy.
Lower: TypeAlias = Callable[[L, Node], Tensor | Sequence[Tensor] | None]

# Some types are only bits in a register. Besides these, elementwise lowerings and plain moves allow for that.
_TAKE_BITS = frozenset({"Pad", "QuantizeLinear", "DequantizeLinear"})


class Rule(NamedTuple):
    lower: Lower[Any]
    fusible: bool


class Table(Generic[L]):
    """A provider's lowerings, over those of the table that it extends."""

    def __init__(self, base: Table[Lowering] | None = None) -> None:
        self.rules: ChainMap[str, Rule] = base.rules.new_child() if base else ChainMap()

    def lowers(self, *ops: str, fusible: bool = True) -> Callable[[Lower[L]], Lower[L]]:
        """Register how these operators are lowered. One that is not fusible needs its operands in memory."""

        def register(lower: Lower[L]) -> Lower[L]:
            self.rules.update(dict.fromkeys(ops, Rule(lower, fusible)))
            return lower

        return register


SHARED: Table[Lowering] = Table()
lowers = SHARED.lowers


class Lowering:
    """Each provider subclasses this, to name its lowerings and its kernel for loops."""

    rules: ClassVar[Mapping[str, Rule]]
    loop: ClassVar[type[Loop]]
    has_fma = False  # whether the provider has the term `mul_by_sum`, which needs a fused multiply-add

    def __init__(self, graph: Graph, inputs: Sequence[Buffer], allows: Callable[[str], bool]) -> None:
        self.graph, self.allows, self.fuse = graph, allows, allows("fuse")
        self.jobs: list[Job | NodeCall] = []
        self.uses = graph.uses()
        self._objects = dict(zip(graph.inputs, inputs, strict=True))  # values that Python holds
        self._tensors: dict[Value, Tensor] = {}
        self._stored: dict[object, Tensor] = {}
        self._constants = Constants(graph, _keeping_floats_narrow)
        self._label = ""

    def run(self) -> list[Buffer]:
        shared = self._shared_values()
        for node in self.graph.nodes:
            self._label = node.label
            results = self._lower(node)
            if results is None:
                self._evaluate(node)
                continue
            for value, result in zip(node.outputs, results, strict=False):
                assert result.dtype == value.dtype, f"{node} was lowered to {result.dtype}"
                tensor = replace(result.broadcast(value.shape), labels=result.labels | {node.label})
                if not self.fuse or self.is_too_large(tensor.term) or (value in shared and not _is_cheap(tensor)):
                    tensor = self.stored(tensor)
                self._tensors[value] = tensor
        return [self._exposed(value) for value in self.graph.outputs]

    def is_too_large(self, term: Term) -> bool:
        return term.size > MAX_TERM_SIZE or term.depth > MAX_TERM_DEPTH

    def _lower(self, node: Node) -> Sequence[Tensor] | None:
        values = [*node.reads(), *node.outputs]
        if node.op not in self.rules or any(value.type is None or value.dtype.itemsize > 8 for value in values):
            return None
        if all(is_static(value.size, 0) for value in node.outputs):
            return [Tensor.filled(0, value.dtype, value.shape) for value in node.outputs]
        holds_bits = any(terms.register_dtype(value.dtype) != dtypes.widened(value.dtype) for value in values)
        if holds_bits and not (node.op in _TAKE_BITS or OPERATORS[node.op].moves or OPERATORS[node.op].elementwise):
            return None
        try:
            results = self.rules[node.op].lower(self, node)
        except NeedsData:  # the kernel wants a fixed size, and this one comes from data
            return None
        return [results] if isinstance(results, Tensor) else results

    def _shared_values(self) -> set[Value]:
        """Those that more than one kernel would otherwise compute."""
        fusible = {op for op, rule in self.rules.items() if rule.fusible}
        kernel_of: dict[Node | None, object] = {}
        shared: set[Value] = set()
        for node in reversed(self.graph.nodes):
            readers = [reader for value in node.outputs for reader in self.uses.get(value, ())]
            kernels = {kernel_of[r] if r is not None and r.op in fusible else object() for r in readers}
            if len(kernels) > 1:
                shared.update(node.outputs)
            kernel_of[node] = kernels.pop() if len(kernels) == 1 else node
        return shared

    def _evaluate(self, node: Node) -> None:
        inputs = [None if value is None else self._exposed(value) for value in node.inputs]
        captures = [self._exposed(value) for value in node.captures]
        outputs = [Buffer.holding(value) for value in node.outputs]
        self._objects.update(zip(node.outputs, outputs, strict=True))
        self.jobs.append(NodeCall(node, inputs, outputs, captures, reason=self._reason(node)))

    def _reason(self, node: Node) -> str:
        """Why a node has no kernel."""
        if any(value.type is None for value in node.reads()):
            return "it works on strings, sequences or maps"
        if node.op not in self.rules:
            return "the operator has no kernel"
        if any(value.type is None for value in node.outputs):
            return "the shape of its result depends on data"
        return "there is no kernel for these types and attributes"

    def _exposed(self, value: Value) -> Buffer:
        """A buffer that Python can see as this value."""
        if value not in self._objects:
            if value.is_constant:
                return Buffer.holding(value)
            tensor = self.dense(self.read(value))
            assert tensor.view is not None
            buffer = tensor.view.buffer
            is_whole = same(buffer.size, tensor.size) and same(tensor.view.offset, 0) and not buffer.is_constant
            is_alike = buffer.shape is None or (
                same_shape(buffer.shape, value.shape) and buffer.stands_for is value.stands_for
            )
            if not (is_whole and is_alike):
                copy = self.allocate(value.dtype, value.shape)
                self.assign(copy, tensor)
                buffer = buffer_of(copy)
            buffer.shape, buffer.stands_for = value.shape, value.stands_for
            self._objects[value] = buffer
        return self._objects[value]

    # What the lowering of an operator uses

    def read(self, value: Value) -> Tensor:
        tensor = self.unstored(value)
        return self._stored.get(_key(tensor), tensor)

    def unstored(self, value: Value) -> Tensor:
        """The value as it was lowered, even if a reader has stored it since."""
        if value not in self._tensors:
            known = value.constant
            self._tensors[value] = Tensor.of(self._objects[value], value.shape) if known is None else self.table(known)
        return self._tensors[value]

    def table(self, contents: Array) -> Tensor:
        register = terms.register_dtype(contents.dtype)
        if contents.size == 1:
            number = contents.view(register) if register.kind == "u" else contents.astype(register)
            return Tensor.filled(number.item(), contents.dtype, contents.shape)
        return Tensor.of(Buffer(contents.dtype, contents.size, contents), contents.shape)

    def constant(self, value: Value) -> Array | None:
        """The contents of a value that constants alone decide, even if it was not worth folding.

        Narrow floats that are only widened and moved are given as they are, so that they can stay narrow in memory.
        """
        is_unfolded = value.producer in self._constants.nodes and all(isinstance(dim, int) for dim in value.shape)
        return self._constants.contents(value) if is_unfolded else value.constant

    def failure(self, node: Node, cause: str) -> Failure:
        return Failure(node.label, [value.type for value in node.reads() if value.type], cause)

    def add(self, job: Job) -> None:
        job.labels |= {self._label}
        self.jobs.append(job)

    def allocate(
        self, dtype: DType, shape: Sequence[Dim], order: Sequence[int] | None = None, *, slack: int = 0
    ) -> Tensor:
        """`slack` is for kernels that read, and ignore, a few elements past the end."""
        return Tensor.of(Buffer(dtype, product(shape) + slack), shape, order)

    def allocate_sums(self, dtype: DType, shape: Sequence[Dim], order: Sequence[int] | None = None) -> Tensor:
        return Tensor.of(Sums(dtype, product(shape)), shape, order)

    def assign(self, destination: Tensor, source: Tensor) -> None:
        """Compute `source` into the memory that `destination` views."""
        if not is_static(destination.size, 0):
            source = self._with_one_loop_nest(source)
            self.jobs.append(
                self.loop(assignment(destination, source), labels=source.labels or frozenset([self._label]))
            )

    def stored(self, tensor: Tensor, innermost: int | None = None) -> Tensor:
        """The tensor in memory, contiguous along `innermost` if that is given."""

        def suits(candidate: Tensor) -> bool:
            view = candidate.view
            is_free = innermost is None or innermost not in candidate.long_axes
            return view is not None and (is_free or is_static(view.strides[innermost or 0], 1))

        return self._stored_as(tensor, tensor.order(innermost), suits)

    def dense(self, tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """The tensor in memory without gaps, with its axes in this order or else in C order."""
        strides = dense_strides(tensor.shape, order)

        def suits(candidate: Tensor) -> bool:
            view = candidate.view
            return view is not None and all(same(view.strides[axis], strides[axis]) for axis in candidate.long_axes)

        return self._stored_as(tensor, order, suits)

    def _stored_as(self, tensor: Tensor, order: Sequence[int] | None, suits: Callable[[Tensor], bool]) -> Tensor:
        source = self._stored.get(_key(tensor), tensor)
        for candidate in (tensor, source):
            if suits(candidate):
                return candidate
        result = self.allocate(tensor.dtype, tensor.shape, order)
        self.assign(result, source)
        if tensor.view is None:
            self._stored[_key(tensor)] = result
        return result

    def derived(self, tensor: Tensor, form: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """Another form of a tensor, made once however many readers want it."""
        key = _key(tensor), form
        if key not in self._stored:
            self._stored[key] = make()
        return self._stored[key]

    def broadcast(self, tensor: Tensor, shape: Sequence[Dim]) -> Tensor:
        """Broadcast, storing first what would otherwise be worked out again for every copy."""
        repeats = len(tensor.long_axes) < sum(not is_static(size, 1) for size in shape)
        term = tensor.term
        if repeats and term.axes and not term.find(Reduce) and (term.find(Load) or terms.cost(term) > CHEAP):
            compact = tensor.reindexed(_spanned(term, tensor.shape), [[(axis, 1)] for axis in range(tensor.rank)])
            tensor = tensor if terms.is_plain_load(term) else self.stored(compact)
        return tensor.broadcast(shape)

    def operands(self, node: Node) -> list[Tensor]:
        """The inputs of an elementwise node, broadcast to its result."""
        return [self.broadcast(self.read(value), node.output.shape) for value in node.reads()]

    def reshaped(self, tensor: Tensor, shape: Sequence[Dim]) -> Tensor:
        return tensor.reshaped(shape) or self.dense(tensor).split(shape)

    def without_reductions(self, tensor: Tensor, unwanted: Callable[[Term], bool]) -> Tensor:
        """With these reductions worked out by loops of their own."""
        while found := [term for term in tensor.term.find(Reduce) if unwanted(term)]:
            reduction = found[-1]
            part = replace(tensor, term=reduction, shape=_spanned(reduction, tensor.shape), dtype=reduction.dtype)
            tensor = tensor.with_term(tensor.term.substituted({reduction: self.stored(part).term}))
        return tensor

    def _with_one_loop_nest(self, tensor: Tensor) -> Tensor:
        """A loop works its reductions out once for each position of the axes that they share, and shares those out."""
        reductions = tensor.term.find(Reduce)
        if not reductions:
            return tensor
        shared = max((reduction.axes for reduction in reductions), key=len)
        positions = size_hint(product(tensor.shape[axis] for axis in shared))
        if positions < FEW_ROWS and size_hint(tensor.size) > max(LARGE_LOOP, positions):
            return self.without_reductions(tensor, lambda _: True)
        return self.without_reductions(tensor, lambda reduction: reduction.axes != shared)


def _keeping_floats_narrow(node: Node, operands: list[Any]) -> list[Array]:
    """A node's results. The arrays of float32 values may still be narrow, both here and among the operands."""
    if node.op == "Cast" and node.output.dtype == dtypes.FLOAT32 and precision.holds_narrow(operands[0]):
        return operands
    if OPERATORS[node.op].moves != "first":
        pairs = zip(node.inputs, operands, strict=True)
        operands = [value and array.astype(value.dtype, copy=False) for value, array in pairs]
    return constants.evaluate(node, operands)


def _key(tensor: Tensor) -> object:
    return tensor.term, tensor.dtype, tuple(map(structure, tensor.shape))


def _spanned(term: Term, shape: Sequence[Dim]) -> tuple[Dim, ...]:
    return tuple(size if axis in term.axes else 1 for axis, size in enumerate(shape))


def _is_cheap(tensor: Tensor) -> bool:
    if terms.is_plain_load(tensor.term):
        return True
    loads = [load for load in tensor.term.find(Load) if load.axes]
    return (
        len(loads) <= 1 and terms.cost(tensor.term) <= CHEAP and not tensor.term.find(Reduce) and not reads_sums(tensor)
    )
