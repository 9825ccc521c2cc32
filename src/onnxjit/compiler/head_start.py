"""Beginning on the routines that a new model is all but sure to need, while the rest of the compiler is imported."""

from dataclasses import replace

from onnxjit.codegen import batch, targets
from onnxjit.codegen.function import Routine
from onnxjit.compiler.cpu.kernels.tiles import float_tile
from onnxjit.compiler.plan import pool, steps
from onnxjit.graph import dtypes
from onnxjit.graph.ir import Graph, Node
from onnxjit.runtime.cores import default_count
from onnxjit.settings import Settings


def usual_routines(target: targets.Target) -> list[Routine]:
    """Those that nearly every plan needs, whatever its graph."""
    writers = pool.launch, pool.worker, steps.entry, steps.allocate, steps.transfer, steps.finish
    return [write(replace(target, checked=False)) for write in writers]


def begin(settings: Settings, graph: Graph | None = None) -> None:
    """With a graph, also on the micro-kernel that it calls for."""
    target = targets.select(settings.target, checked=settings.checked)
    routines = usual_routines(target)
    if graph and any(map(_is_float_product, graph.walk())):
        routines.append(float_tile(target, dtypes.FLOAT32).routine())
    batch.begin(routines, target.machine, settings.threads or default_count())


def _is_float_product(node: Node) -> bool:
    weights = node.optional(1) if node.op in ("Conv", "Gemm", "MatMul") else None
    return weights is not None and weights.is_constant and weights.dtype == dtypes.FLOAT32
