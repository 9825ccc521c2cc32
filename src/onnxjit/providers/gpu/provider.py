"""The provider, for either kind of device. The compiler is imported only when a plan is not in the cache."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from onnxjit.errors import InvalidArgument
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Graph, Node
from onnxjit.providers.gpu.device import Gpu, GpuArray, Handle
from onnxjit.providers.gpu.execution import Execution
from onnxjit.providers.gpu.program import Program, Shader
from onnxjit.providers.interface import Buffer, Provider, Step


@dataclass(eq=False)
class _Weight(GpuArray):
    source: Array  # held so that its address, which identifies it, is not used again


class GpuProvider(Provider):
    device: Gpu
    primitives = frozenset({"onnxjit.Attend"})

    def __init__(self, gpu: Gpu) -> None:
        self.device, self.identity = gpu, f"{gpu.compiler} {gpu.traits}"
        # Both are shared by all the plans of a session.
        self._kernels: dict[str | bytes, Handle] = {}
        self._weights: weakref.WeakValueDictionary[tuple[int, int], _Weight] = weakref.WeakValueDictionary()

    def declined(self, graph: Graph) -> Mapping[Node, str]:
        from onnxjit.compiler.gpu.compilation import reason_to_decline

        uses, traits = graph.uses(), self.device.traits
        reasons = {
            node: reason_to_decline(node, [v in uses for v in node.outputs], traits, self.allows)
            for node in graph.nodes
        }
        return {node: reason for node, reason in reasons.items() if reason}

    def lower(self, graph: Graph, inputs: Sequence[Buffer]) -> tuple[list[Step], list[Buffer]]:
        from onnxjit.compiler.gpu.compilation import Compilation

        step = Compilation(graph, self.device.traits, self.allows).step(self.name, inputs, self.device.build)
        return [step], step.outputs

    def load(self, attributes: dict[str, Any]) -> Execution:
        program = cast(Program, attributes)
        with self.device.using():
            kernels, weights = [*map(self._kernel, program["shaders"])], [*map(self._weight, program["weights"])]
            return Execution(self.device, program, kernels, weights)

    def _kernel(self, shader: Shader) -> Handle:
        key = shader["code"] if isinstance(shader["code"], str) else shader["code"].tobytes()
        if key not in self._kernels:
            self._kernels[key] = self.device.load(shader)
        return self._kernels[key]

    def _weight(self, array: Array) -> GpuArray:
        key = array.ctypes.data, array.nbytes
        if (weight := self._weights.get(key)) is None:
            weight = _Weight(self.device, self.device.allocate(array.nbytes), array.shape, array.dtype, array)
            weight.update(array)
            self._weights[key] = weight
        return weight


def device_index(options: Mapping[str, str]) -> int:
    """onnxruntime's other options tune its own kernels and allocators, and are ignored."""
    text = options.get("device_id", "0")
    if not text.isdecimal():
        raise InvalidArgument(f"device_id must be a whole number, not {text!r}")
    return int(text)
