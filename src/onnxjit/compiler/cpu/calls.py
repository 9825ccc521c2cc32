"""Turning jobs into kernel calls. A network repeats its layers, so code is written once for each code key."""

import functools
from dataclasses import replace

from onnxjit.codegen.targets import Target
from onnxjit.compiler.cpu.kernel import CpuKernel
from onnxjit.compiler.cpu.keys import Description, Key, Template
from onnxjit.compiler.cpu.schedule import TiledJob
from onnxjit.compiler.loops.jobs import Job
from onnxjit.graph.dims import Dim
from onnxjit.providers.interface import KernelCall


def _write(key: Key, target: Target, threads: Dim = 1) -> tuple[Template, KernelCall]:
    template = Template(key)
    k = CpuKernel(type(template.job).__name__.lower(), target, threads)
    tasks = template.job.emit(k)
    assert not template.scope.guards, "a kernel compared a size that is an argument"
    return template, KernelCall(k.finish(), tasks, k.arguments, k.scratch_bytes, [], k.failures, 0)


# A generic job's key holds nothing of one plan, so all plans share its code.
_write_generic = functools.lru_cache(256)(_write)


class CallWriter:
    def __init__(self, target: Target, threads: Dim) -> None:
        self._target, self._threads = target, threads
        self._write = functools.cache(functools.partial(_write, threads=threads))

    def call(self, job: Job, labels: list[str]) -> KernelCall:
        ours = Description(job.scheduled(self._target, self._threads) if isinstance(job, TiledJob) else job)
        template, call = (_write_generic if ours.is_generic else self._write)(ours.key, self._target)
        call = template.instantiated(call, ours)
        return replace(call, labels=labels, multiply_adds=job.multiply_adds(), work=job.work())
