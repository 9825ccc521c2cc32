"""The provider itself."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from onnxjit.codegen.batch import Batch
from onnxjit.codegen.targets import Target
from onnxjit.compiler.cpu import lower
from onnxjit.compiler.cpu.calls import CallWriter
from onnxjit.compiler.cpu.chaining import chained
from onnxjit.compiler.cpu.kernels.loop import Loop
from onnxjit.compiler.cpu.kernels.transposition import as_transposition
from onnxjit.compiler.cpu.lowering import CpuLowering
from onnxjit.compiler.loops import fusion
from onnxjit.compiler.loops.jobs import Job
from onnxjit.graph.dims import Dim
from onnxjit.graph.ir import Graph, Node
from onnxjit.passes.widening import widen_narrow_floats
from onnxjit.providers.interface import Buffer, NodeCall, Provider, Step
from onnxjit.providers.registry import CPU
from onnxjit.runtime.weights import Weights

_LARGE_TABLE_BYTES = 1 << 20


class CpuProvider(Provider):
    name = CPU

    def __init__(
        self, target: Target, allows: Callable[[str], bool], weights: Weights, threads: Dim, batch: Batch | None = None
    ) -> None:
        """`allows` says whether an optional method, such as "fuse" or "winograd", is switched on.

        `batch` is given each routine as soon as it is written.
        """
        self._target, self.allows = target, allows
        self._weights, self._threads, self._batch = weights, threads, batch

    def declined(self, graph: Graph) -> dict[Node, str]:
        return {}  # what has no kernel is evaluated by NumPy

    def lower(self, graph: Graph, inputs: Sequence[Buffer]) -> tuple[list[Step], list[Buffer]]:
        return self.lower_widened(widen_narrow_floats(graph, fold=self.allows("fold_constants")), inputs)

    def lower_widened(self, graph: Graph, inputs: Sequence[Buffer]) -> tuple[list[Step], list[Buffer]]:
        lower.register(node.op for node in graph.nodes if all(value.type for value in node.outputs))
        lowering = CpuLowering(graph, inputs, self._target, self.allows, self._weights, self._batch)
        outputs = lowering.run()
        jobs = fusion.without_dead_work(lowering.jobs, outputs)
        if lowering.fuse:
            jobs = fusion.fused(jobs, outputs)
        if lowering.fuse and self.allows("chain"):
            jobs = chained(jobs, outputs, self._target)
        self._begin_storing(jobs)
        order = {node.label: position for position, node in enumerate(graph.nodes)}
        writer = CallWriter(self._target, self._threads)

        def call(job: Job) -> Step:
            if isinstance(job, Loop):
                job = as_transposition(job, self._target) or job
            written = writer.call(job, sorted(job.labels & order.keys(), key=order.__getitem__))
            if self._batch:
                self._batch.start(written.routine)
            return replace(written, copies=job.copies() if isinstance(job, Loop) else None, overwrites=job.overwrites())

        return [call(job) if isinstance(job, Job) else job for job in jobs], outputs

    def _begin_storing(self, jobs: Sequence[Job | NodeCall]) -> None:
        """So that the weights are written while the code is. Large tables would otherwise wait for the planner."""
        for buffer in (buffer for job in jobs if isinstance(job, Job) for buffer in fusion.reads_of(job)):
            if buffer.contents is not None and buffer.contents.nbytes >= _LARGE_TABLE_BYTES:
                self._weights.put(buffer.contents)
        self._weights.begin_writing()
