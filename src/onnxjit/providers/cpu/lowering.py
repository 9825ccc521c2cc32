"""Lowering for the CPU: the shared lowerings, and those of `lower/`."""

from collections.abc import Callable, Sequence

import onnxjit.providers.lazy.lower  # noqa: F401 (registers the lowerings)
from onnxjit.codegen.targets import Target
from onnxjit.graph.ir import Graph
from onnxjit.providers.cpu.kernels.loop import Loop
from onnxjit.providers.interface import Buffer
from onnxjit.providers.lazy.lowering import SHARED, Lowering, Table

_TABLE: Table["CpuLowering"] = Table(SHARED)
LOWERINGS, lowers = _TABLE.rules, _TABLE.lowers


class CpuLowering(Lowering):
    rules, loop = LOWERINGS, Loop

    def __init__(self, graph: Graph, inputs: Sequence[Buffer], target: Target, allows: Callable[[str], bool]) -> None:
        super().__init__(graph, inputs, allows)
        self.target, self.has_fma = target, target.has("fma") or target.has("neon")
