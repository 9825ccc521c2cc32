"""CumSum and CumProd."""

from onnxjit.compiler.cpu.kernels.scan import Scan
from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops.jobs import accumulator, assignment
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dtypes import FLOAT32, FLOAT64
from onnxjit.graph.ir import Node
from onnxjit.ops.common import axis_index

_COMBINATIONS = {"CumSum": "add", "CumProd": "mul"}


@lowers(*_COMBINATIONS, fusible=False)
def running_total(lowering: CpuLowering, node: Node) -> Tensor:
    x = lowering.without_reductions(lowering.read(node.input(0)), lambda _: True)
    order = x.order()
    axis = order.index(axis_index(node.input(1).ints()[0], x.rank))
    source = x.transposed(order)
    if node.op == "CumSum" and source.dtype == FLOAT32:
        source = source.to(FLOAT64)  # keeps long sums accurate and, unlike compensation, makes no step wait longer
    result = lowering.allocate(x.dtype, source.shape)
    body = assignment(result, accumulator(source).to(x.dtype))
    exclusive, reverse = (bool(node.attributes[name]) for name in ("exclusive", "reverse"))
    lowering.add(Scan(body, source, axis, _COMBINATIONS[node.op], exclusive, reverse, labels=x.labels))
    return result.untransposed(order)
