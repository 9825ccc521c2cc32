"""Lowering for the CPU: the shared lowerings, and those of `lower/`."""

import math
from collections.abc import Callable, Sequence

import onnxjit.compiler.loops.lower  # noqa: F401 (registers the lowerings)
from onnxjit.codegen.batch import Batch
from onnxjit.codegen.function import Routine
from onnxjit.codegen.targets import Target
from onnxjit.compiler.cpu.kernels.loop import Loop
from onnxjit.compiler.loops.lowering import SHARED, Lowering, Table
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Graph
from onnxjit.providers.interface import Buffer
from onnxjit.runtime.weights import Weights

_TABLE: Table["CpuLowering"] = Table(SHARED)
LOWERINGS, lowers = _TABLE.rules, _TABLE.lowers


class CpuLowering(Lowering):
    rules, loop = LOWERINGS, Loop

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Buffer],
        target: Target,
        allows: Callable[[str], bool],
        weights: Weights,
        batch: Batch | None = None,
    ) -> None:
        super().__init__(graph, inputs, allows)
        self._weights, self._batch = weights, batch
        self.target, self.has_fma = target, target.has("fma") or target.has("neon")

    def expect(self, routine: Routine) -> None:
        """Have a long routine compiled while the lowering goes on."""
        if self._batch:
            self._batch.start(routine)

    def packed(self, source: Array, method: str, pack: Callable[[], Array], *, is_rarely_read: bool = False) -> Tensor:
        """Weights in the form that `method` names. They go to the store at once, and no later plan packs them again."""
        key, dtype, shape = self._weights.derive(source, method, pack, is_rarely_read=is_rarely_read)
        return Tensor.of(Buffer(dtypes.from_name(dtype), math.prod(shape), key=key), shape)
