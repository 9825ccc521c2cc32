"""Code keys. A job's key says all that its code may depend on, so jobs with equal keys share their code.

That holds by construction: code is written not for the job, but for a template that is built from the key alone.
A key is nested tuples, each a function and its arguments, and has every field of the job but for these:

    labels, stride hints    left out
    buffers, failures       numbered; a buffer keeps its type and size
    most float constants    symbols, since scales differ from layer to layer
    sizes                   symbols, if the job `is_generic`; but not 0 or 1, which change the code that is
                            needed, nor fixed strides along the lanes, nor those and the extents of a reduction

The values of the symbols reach the code as arguments.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import numpy as np

from onnxjit.codegen.targets import MicroKernel, Target
from onnxjit.compiler.cpu.schedule import Schedule, TiledJob
from onnxjit.compiler.loops.jobs import Job
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import Constant, Index, Parameter, Term
from onnxjit.graph.dims import Dim, Expr, Scope, maximum, minimum, simplify
from onnxjit.graph.dtypes import FLOAT32
from onnxjit.providers.interface import Buffer, Failure, KernelCall

# The job, its shared things, and the least value of each symbol.
Key: TypeAlias = tuple[Hashable, tuple[Hashable, ...], tuple[int, ...]]

_HUGE = 1 << 63
_BY_VALUE = (int, np.integer, str, type(None), np.dtype, range, enum.Enum, MicroKernel, Target)
_OPERATIONS = {"floordiv": lambda dividend, divisor: dividend // divisor, "min": minimum, "max": maximum}


class Description:
    """A job, as its key and the things that the key only numbers."""

    def __init__(self, job: Job) -> None:
        self.sizes: list[Dim] = []  # the value of each symbol
        self.shared: list[Any] = []  # terms, buffers and failures, which are described once and then by number
        self._least_sizes: list[int] = []
        self._shared_keys: list[Hashable] = []
        self._numbers: dict[int, int] = {}  # of sizes and shared things, by identity
        self.is_generic = isinstance(job, TiledJob) and job.is_generic
        self._vector_axis = job.schedule.vector_axis if isinstance(job, TiledJob) else -1
        root = self._describe(job)
        self.key = root, tuple(self._shared_keys), tuple(self._least_sizes)

    def _describe(self, item: Any) -> Hashable:
        if isinstance(item, (Term, Buffer, Failure)):
            return self._share(item)
        if isinstance(item, _BY_VALUE):
            return item
        if isinstance(item, Expr):
            return self._size(item)
        if isinstance(item, float):
            return float.fromhex, item.hex()  # which tells 0.0 from -0.0
        if isinstance(item, Tensor):
            shape = _tuple, *(self._size(size, least=0) for size in item.shape)
            return _tensor, self._share(item.term), shape, item.dtype
        if isinstance(item, Schedule) and self.is_generic:
            domain = _tuple, *(self._symbol(size, least=0) for size in item.domain)
            tile = _tuple, *(self._symbol(size, least=1) for size in item.tile)
            per_task = self._symbol(item.tiles_per_task, least=1)
            tasks = None if item.tasks is None else self._symbol(item.tasks, least=0)
            return self._record(item, domain=domain, tile=tile, tiles_per_task=per_task, tasks=tasks)
        if isinstance(item, (tuple, list)):
            return {tuple: _tuple, list: _list}.get(type(item), type(item)), *map(self._describe, item)
        if isinstance(item, Job):
            return self._record(item, labels=(frozenset,))
        if dataclasses.is_dataclass(item):
            return self._record(item)
        raise TypeError(f"a job's code key cannot hold a {type(item).__name__}")

    def _record(self, item: Any, **described: Hashable) -> Any:
        names = [field.name for field in dataclasses.fields(item)]
        values = (described[name] if name in described else self._describe(getattr(item, name)) for name in names)
        return _dataclass, type(item), *values

    def _share(self, item: Term | Buffer | Failure) -> Hashable:
        if id(item) not in self._numbers:
            self._shared_keys.append(self._describe_shared(item))
            self._numbers[id(item)] = len(self.shared)
            self.shared.append(item)
        return "shared", self._numbers[id(item)]

    def _describe_shared(self, item: Term | Buffer | Failure) -> Hashable:
        match item:
            case Buffer():
                return Buffer, item.dtype, self._size(item.size, least=0)
            case Failure():
                return Failure, "", (_list,), ""
            case Constant() if item.dtype == FLOAT32 and not _is_common(item.number):
                return Parameter, self._symbol(int(np.float32(item.number).view(np.int32)))
            case Index():
                lanes = len(item.strides) + self._vector_axis
                strides = (self._describe(s) if axis == lanes else self._size(s) for axis, s in enumerate(item.strides))
                return Index, self._size(item.offset), (_tuple, *strides), self._describe(item.bound)
        return type(item), *map(self._describe, item.fields())

    def _size(self, dim: Dim, least: int = -_HUGE) -> Hashable:
        dim = simplify(dim)
        return dim if not self.is_generic or (isinstance(dim, int) and dim in (0, 1)) else self._symbol(dim, least)

    def _symbol(self, dim: Dim, least: int = -_HUGE) -> Hashable:
        """Equal open sizes are one symbol. Equal fixed ones are not, since that is often chance."""
        number = self._numbers.setdefault(id(dim), len(self.sizes)) if isinstance(dim, Expr) else len(self.sizes)
        if number == len(self.sizes):
            self.sizes.append(dim)
            self._least_sizes.append(least)
        self._least_sizes[number] = max(self._least_sizes[number], least)
        return "symbol", number


def _is_common(number: float) -> bool:
    return not math.isfinite(number) or (abs(number) <= 8 and (number * 2).is_integer())


class Template:
    """The job that a key stands for. Its symbols have a scope of their own."""

    def __init__(self, key: Key) -> None:
        root, shared_keys, least_sizes = key
        self.scope = Scope()
        self.scope.frozen = True
        self._symbols = [self.scope.symbol(1, least, _HUGE) for least in least_sizes]
        self.shared: list[Any] = []
        for shared_key in shared_keys:
            self.shared.append(self._build(shared_key))
        self.job: Job = self._build(root)

    def _build(self, key: Any) -> Any:
        if type(key) is not tuple:
            return key
        match key:
            case "symbol", number:
                return self._symbols[number]
            case "shared", number:
                return self.shared[number]
        return key[0](*map(self._build, key[1:]))

    def instantiated(self, call: KernelCall, job: Description) -> KernelCall:
        """This template's call, with a job's own sizes, buffers and failures."""
        value = self._evaluator(job.sizes)
        # By identity, since the template's failures are all equal.
        own = dict(zip(map(id, self.shared), job.shared, strict=True))
        return dataclasses.replace(
            call,
            tasks=value(call.tasks),
            scratch_bytes=value(call.scratch_bytes),
            arguments=[own[id(item)] if isinstance(item, Buffer) else value(item) for item in call.arguments],
            failures=[own[id(failure)] for failure in call.failures],
        )

    def _evaluator(self, sizes: list[Dim]) -> Callable[[Dim], Dim]:
        """What gives a dim with these values for the symbols."""
        atoms = list(sizes)

        def value(dim: Dim) -> Dim:
            if not isinstance(dim, Expr) or dim.scope is not self.scope:
                return dim
            return sum(math.prod([atoms[index] for index in monomial], start=factor) for monomial, factor in dim.key)

        for atom in self.scope.atoms[len(sizes) :]:
            atoms.append(_OPERATIONS[atom.kind](*map(value, atom.operands)))
        return value


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _list(*items: Any) -> list[Any]:
    return list(items)


def _dataclass(kind: Any, *values: Any) -> Any:
    return kind(**{field.name: value for field, value in zip(dataclasses.fields(kind), values, strict=True)})


def _tensor(term: Term, shape: tuple[Dim, ...], dtype: Any) -> Tensor:
    return Tensor(term, shape, dtype, (0,) * len(shape))
