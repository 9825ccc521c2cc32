"""Turning jobs into kernel calls. A network repeats its layers, so code is written once for each kind of job."""

import io
import pickle
from dataclasses import replace
from typing import Any

from onnxjit.codegen.targets import Target
from onnxjit.compiler.cpu.kernel import CpuKernel
from onnxjit.compiler.loops.jobs import Job
from onnxjit.compiler.loops.terms import Term
from onnxjit.graph.dims import Expr
from onnxjit.providers.interface import Buffer, Failure, KernelCall


class _Signature(pickle.Pickler):
    """A job's structure as bytes, in which buffers and failures are only numbered. Nothing unpickles it."""

    def __init__(self, job: Job) -> None:
        stream = io.BytesIO()
        super().__init__(stream)
        # Whether equal tuples happen to be one object must not matter. Only terms are worth recognising again.
        self.fast = True
        self._terms: dict[Term, int] = {}
        self._numbers: dict[int, int] = {}
        self.particulars: list[Any] = []
        self.dump(job)
        self.key = stream.getvalue()

    def persistent_id(self, item: Any) -> str | None:
        if isinstance(item, Buffer | Failure):
            if (number := self._numbers.setdefault(id(item), len(self._numbers))) == len(self.particulars):
                self.particulars.append(item)
            return f"{number} {item.dtype.num} {item.size}" if isinstance(item, Buffer) else str(number)
        if isinstance(item, Term):
            if item in self._terms:
                return f"term {self._terms[item]}"
            self._terms[item] = len(self._terms)
        if isinstance(item, Expr):
            return str(item)
        return "labels" if isinstance(item, frozenset) else None

    def reducer_override(self, item: Any) -> Any:
        return (type(item), item.fields()) if isinstance(item, Term) else NotImplemented


class CallWriter:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._written: dict[bytes, tuple[KernelCall, list[Any]]] = {}

    def call(self, job: Job, labels: list[str]) -> KernelCall:
        signature = _Signature(job)
        if signature.key not in self._written:
            k = CpuKernel(type(job).__name__.lower(), self._target)
            tasks = job.emit(k)
            counts = job.multiply_adds(), job.work()
            call = KernelCall(k.finish(), tasks, k.arguments, k.scratch_bytes, [], k.failures, *counts)
            self._written[signature.key] = call, signature.particulars
        call, theirs = self._written[signature.key]
        ours = dict(zip(map(id, theirs), signature.particulars, strict=True))
        arguments = [ours[id(item)] if isinstance(item, Buffer) else item for item in call.arguments]
        return replace(call, arguments=arguments, failures=[ours[id(item)] for item in call.failures], labels=labels)
