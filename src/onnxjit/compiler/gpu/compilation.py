"""From a piece of a graph to a program."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from onnxjit.compiler.gpu.kernels.product import BlasProduct
from onnxjit.compiler.gpu.language import GpuKernel, Unsupported
from onnxjit.compiler.gpu.lowering import GpuLowering
from onnxjit.compiler.lifetimes import share_blocks
from onnxjit.compiler.loops import fusion
from onnxjit.compiler.loops.jobs import Job, buffer_of
from onnxjit.graph.dims import Dim, simplify, structure
from onnxjit.graph.dtypes import UINT32, Array, DType
from onnxjit.graph.ir import Graph, Node
from onnxjit.providers.gpu.program import STATUS, Launch, Number, Program, Shader, Slot, Type
from onnxjit.providers.gpu.traits import Traits
from onnxjit.providers.interface import Buffer, DelegateCall, Failure


class _Call(NamedTuple):
    source: str | None
    groups: Dim
    writes: list[bool]
    buffers: list[Buffer]
    parameters: list[Dim]


def reason_to_decline(node: Node, used: Sequence[bool], traits: Traits, allows: Callable[[str], bool]) -> str | None:
    """Found by compiling the node alone, so that it cannot disagree with what the kernels can do."""
    if node.op not in GpuLowering.rules:
        return f"there is no GPU kernel for {node.op}"
    inputs = [value for value in dict.fromkeys(node.reads()) if not value.is_constant]
    outputs = [value for value, is_used in zip(node.outputs, used, strict=True) if is_used]
    try:
        Compilation(Graph(inputs, outputs, [node]), traits, allows).check_sizes()
    except Unsupported as reason:
        return str(reason)
    return None


class Compilation:
    def __init__(self, graph: Graph, traits: Traits, allows: Callable[[str], bool]) -> None:
        self._graph, self._traits = graph, traits
        self._inputs = [Buffer.holding(value) for value in graph.inputs]
        self._status = Buffer(UINT32, 1)
        self._failures: list[Failure] = []
        self._dims: list[Dim] = []
        self._numbers: dict[object, Number] = {}

        lowering = GpuLowering(graph, self._inputs, traits, allows)
        self._outputs = lowering.run()
        if not all(isinstance(job, Job) for job in lowering.jobs):
            raise Unsupported("there is no GPU kernel for these types and attributes")
        jobs = fusion.without_dead_work(lowering.jobs, self._outputs)
        if lowering.fuse:
            jobs = fusion.fused(jobs, self._outputs, traits.max_buffers - 1)
        self._jobs = [job for job in jobs if isinstance(job, Job)]
        self._calls = [self._call(job) for job in self._jobs]
        self._buffers = dict.fromkeys([*(buffer for call in self._calls for buffer in call.buffers), *self._outputs])

    def _call(self, job: Job) -> _Call:
        k = GpuKernel(self._traits, self._status, self._failures)
        groups = job.emit(k)
        if isinstance(job, BlasProduct):
            return _Call(None, groups, [], [*map(buffer_of, (job.left, job.right, job.result))], k.parameters)
        source, writes = k.source(groups), [binding.is_written for binding in k.bindings.values()]
        return _Call(source, groups, writes, list(k.bindings), k.parameters)

    def check_sizes(self) -> None:
        """Comparing adds guards, so a run with larger tensors is planned again."""
        limit = self._traits.max_bytes
        for buffer in self._buffers:
            # Fusion may store a narrow value in the type that it is computed in.
            itemsize = buffer.dtype.itemsize if buffer.contents is not None else max(buffer.dtype.itemsize, 4)
            if buffer.size * itemsize > limit:
                raise Unsupported(f"a tensor is too large for this device's buffers of {limit >> 20} MiB")

    def step(self, provider: str, inputs: Sequence[Buffer], build: Callable[[str], str | Array]) -> DelegateCall:
        """`build` turns a kernel's source into what the device loads."""
        weights = {buffer: buffer.contents for buffer in self._buffers if buffer.contents is not None}
        slots = {self._status: STATUS} | {buffer: slot for slot, buffer in enumerate(weights, STATUS + 1)}
        read = [position for position, buffer in enumerate(self._inputs) if buffer in self._buffers]
        sizes = self._share_slots(slots, [self._inputs[position] for position in read])
        shaders = {call.source: call.writes for call in self._calls if call.source is not None}
        shader_numbers: dict[str | None, int] = {source: number for number, source in enumerate(shaders)}
        program = Program(
            shaders=[Shader(code=build(source), writes=writes) for source, writes in shaders.items()],
            weights=[np.ascontiguousarray(contents) for contents in weights.values()],
            sizes=sizes,
            launches=[
                Launch(
                    shader=shader_numbers.get(call.source),
                    groups=self._number(call.groups),
                    slots=[slots[buffer] for buffer in call.buffers],
                    parameters=[*map(self._number, call.parameters)],
                )
                for call in self._calls
            ],
            inputs=[slots[self._inputs[position]] for position in read],
            outputs=[
                (slots[buffer], self._type(value.dtype, value.shape))
                for buffer, value in zip(self._outputs, self._graph.outputs, strict=True)
            ],
            failures=[(label, [self._type(*x) for x in operands], cause) for label, operands, cause in self._failures],
        )
        return DelegateCall(
            provider,
            "gpu",
            program,
            [inputs[position] for position in read],
            [Buffer.holding(value) for value in self._graph.outputs],
            list(dict.fromkeys(node.label for node in self._graph.nodes)),
            self._dims,
            sum(job.multiply_adds() for job in self._jobs),
        )

    def _share_slots(self, slots: dict[Buffer, Slot], inputs: list[Buffer]) -> list[Number]:
        """Give each remaining buffer a slot, and return the bytes that each of those must hold."""
        touched = [inputs, *(call.buffers for call in self._calls), self._outputs]
        steps = [[buffer for buffer in buffers if buffer not in slots] for buffers in touched]
        last_use = {buffer: index for index, buffers in enumerate(steps) for buffer in buffers}
        block_of = share_blocks(steps, last_use, lambda buffer: buffer.size * buffer.dtype.itemsize)
        slot_of = {block: slot for slot, block in enumerate(dict.fromkeys(block_of.values()), len(slots))}
        slots |= {buffer: slot_of[block] for buffer, block in block_of.items()}
        return [self._number(block.size) for block in slot_of]

    def _number(self, dim: Dim) -> Number:
        dim = simplify(dim)
        number = self._numbers.setdefault(structure(dim), len(self._dims))
        if number == len(self._dims):
            self._dims.append(dim)
        return number

    def _type(self, dtype: DType, shape: Sequence[Dim]) -> Type:
        return dtype.name, [*map(self._number, shape)]
