"""Turning jobs into kernel calls. A network repeats its layers, so code is written once for each code key."""

from collections.abc import Hashable

from onnxjit.codegen.targets import Target
from onnxjit.compiler.cpu.kernel import CpuKernel
from onnxjit.compiler.cpu.keys import Description, Template
from onnxjit.compiler.cpu.schedule import TiledJob
from onnxjit.compiler.loops.jobs import Job
from onnxjit.graph.dims import Dim
from onnxjit.providers.interface import Buffer, KernelCall


class CallWriter:
    def __init__(self, target: Target, threads: Dim) -> None:
        self._target, self._threads = target, threads
        self._written: dict[Hashable, tuple[Template, KernelCall]] = {}

    def call(self, job: Job, labels: list[str]) -> KernelCall:
        ours = Description(job.scheduled(self._target, self._threads) if isinstance(job, TiledJob) else job)
        if (written := self._written.get(ours.key)) is None:
            written = self._written[ours.key] = self._write(Template(ours.key))
        template, call = written
        stood_for = dict(zip(map(id, template.shared), ours.shared, strict=True))
        numbers = [argument for argument in call.arguments if not isinstance(argument, Buffer)]
        tasks, scratch_bytes, *numbers = template.evaluated([call.tasks, call.scratch_bytes, *numbers], ours.sizes)
        arguments = [stood_for[id(item)] if isinstance(item, Buffer) else numbers.pop(0) for item in call.arguments]
        failures = [stood_for[id(failure)] for failure in call.failures]
        return KernelCall(
            call.routine, tasks, arguments, scratch_bytes, labels, failures, job.multiply_adds(), job.work()
        )

    def _write(self, template: Template) -> tuple[Template, KernelCall]:
        k = CpuKernel(type(template.job).__name__.lower(), self._target, self._threads)
        tasks = template.job.emit(k)
        assert not template.scope.guards, "a kernel compared a size that is an argument"
        return template, KernelCall(k.finish(), tasks, k.arguments, k.scratch_bytes, [], k.failures, 0)
