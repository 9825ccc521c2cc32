"""Jobs: the units of work that lowering produces. Each becomes one kernel call."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from onnxjit.graph.dims import Dim
from onnxjit.providers.cpu import terms
from onnxjit.providers.cpu.kernel import Kernel
from onnxjit.providers.cpu.tensor import Tensor
from onnxjit.providers.interface import Buffer


@dataclass(eq=False)
class Job(ABC):
    labels: frozenset[str] = field(default=frozenset(), kw_only=True)

    @abstractmethod
    def inputs(self) -> list[Tensor]: ...

    @abstractmethod
    def writes(self) -> list[Buffer]: ...

    @abstractmethod
    def emit(self, k: Kernel) -> Dim:
        """Write the code for one task, and return the number of tasks."""

    def multiply_adds(self) -> Dim:
        return 0

    def work(self) -> Dim:
        """About how many operations it takes, where those can far outnumber the elements that it touches."""
        return self.multiply_adds()

    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(load.data for tensor in self.inputs() for load in tensor.term.find("load")))


@dataclass(eq=False)
class Host(Job):
    """A job that ends by running `body`, a set of stores, for each element. Later loops can join it there."""

    body: Tensor

    def inputs(self) -> list[Tensor]:
        return [self.body]

    def writes(self) -> list[Buffer]:
        return [store.data for store in self.body.term.args]

    @abstractmethod
    def vector_axis(self) -> int | None:
        """The axis of `body` along which stores should be contiguous."""


def assignment(destination: Tensor, source: Tensor) -> Tensor:
    """A body that writes `source` to the memory that `destination` views."""
    load = destination.term
    assert destination.view is not None
    return destination.with_term(terms.together(terms.store(load.data, load.args[0], source.term)))


def given(like: Tensor) -> Tensor:
    """The value that a host works out for each element."""
    return like.with_term(terms.make("given", like.term.dtype))


def buffer_of(tensor: Tensor) -> Buffer:
    assert tensor.view is not None
    return tensor.view.buffer
