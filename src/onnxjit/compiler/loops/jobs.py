"""Jobs: the units of work that lowering produces. Each becomes one kernel call."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from onnxjit.compiler.loops import terms
from onnxjit.compiler.loops.heuristics import size_hint
from onnxjit.compiler.loops.tensor import Tensor, index_of
from onnxjit.compiler.loops.terms import Accumulator, Group, Load, Reduce, Store, is_static
from onnxjit.graph.dims import Dim, same
from onnxjit.providers.interface import Buffer


@dataclass(eq=False)
class Job(ABC):
    labels: frozenset[str] = field(default=frozenset(), kw_only=True)

    @abstractmethod
    def inputs(self) -> list[Tensor]: ...

    @abstractmethod
    def writes(self) -> list[Buffer]: ...

    @abstractmethod
    def emit(self, k: Any) -> Dim:
        """Write the code for one task into the provider's own kind of kernel, and return the number of tasks."""

    def multiply_adds(self) -> Dim:
        return 0

    def work(self) -> Dim:
        """About how many operations it takes, where those can far outnumber the elements that it touches."""
        return self.multiply_adds()

    def overwrites(self) -> tuple[Buffer, Buffer] | None:
        """An operand and a result of its size and type, if the job still works when they are one buffer."""
        return None

    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(load.buffer for tensor in self.inputs() for load in tensor.term.find(Load)))


@dataclass(eq=False)
class EpilogueJob(Job):
    """A job that ends with an epilogue, `body`: a group of stores for each element. Later loops can join it."""

    body: Tensor

    @property
    def stores(self) -> list[Store]:
        return self.body.term.find(Store)

    def inputs(self) -> list[Tensor]:
        return [self.body]

    def writes(self) -> list[Buffer]:
        return [store.buffer for store in self.stores]

    @abstractmethod
    def vector_axis(self) -> int | None:
        """The axis of `body` along which stores should be contiguous."""


@dataclass(eq=False)
class Loop(EpilogueJob):
    """Elementwise work, copies, gathers and reductions, in any combination."""

    def vector_axis(self) -> int | None:
        strides = self.stores[0].index.by_axis()
        return next((axis for axis, stride in strides.items() if is_static(stride, 1)), None)

    def copies(self) -> tuple[Buffer, Buffer] | None:
        """The source and the target, if this only copies the whole of one buffer to the same places in another."""
        store, *others = self.stores
        value = store.value
        if others or not terms.is_plain_load(value) or value.index is not store.index:
            return None
        source, target = value.buffer, store.buffer
        is_whole = same(source.size, self.body.size) and same(target.size, self.body.size)
        return (source, target) if is_whole and source.dtype == target.dtype else None

    def written_order(self) -> list[int]:
        """The axes that are longer than 1, in the order of the first store's memory."""
        written = self.stores[0].index.strides
        return sorted(self.body.long_axes, key=lambda axis: -size_hint(written[axis]))


def contiguous_axis(reduction: Reduce) -> int | None:
    """The axis, visible or bound, along which a reduction's largest operands lie closest together."""
    loads = [load.index.by_axis() for load in reduction.find(Load)]
    largest = [strides for strides in loads if len(strides) == max(map(len, loads))]
    gaps = {axis: max(size_hint(strides.get(axis, 0)) for strides in largest) for load in largest for axis in load}
    # Of equals, a long visible axis is better than a short window, and a long reduced axis is better still.
    is_short = size_hint(reduction.extents[-1]) < 8
    return min(gaps, key=lambda axis: (gaps[axis], (axis < 0) == is_short), default=None)


def assignment(destination: Tensor, source: Tensor) -> Tensor:
    """A body that writes `source` to the memory that `destination` views."""
    return destination.with_term(Group((Store(source.term, buffer_of(destination), index_of(destination)),)))


def accumulator(like: Tensor) -> Tensor:
    """The value that a job hands to its epilogue for each element."""
    return like.with_term(Accumulator(like.term.dtype))


def buffer_of(tensor: Tensor) -> Buffer:
    assert tensor.view is not None
    return tensor.view.buffer
