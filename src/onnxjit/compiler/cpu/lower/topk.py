"""TopK: a kernel finds the positions, and the values are gathered from there."""

from onnxjit.compiler.cpu.kernels.topk import TopK
from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dtypes import INT64
from onnxjit.graph.ir import Node
from onnxjit.ops.common import axis_index


@lowers("TopK", fusible=False)
def top_k(lowering: CpuLowering, node: Node) -> list[Tensor]:
    x = lowering.stored(lowering.read(node.input(0)))
    axis = axis_index(node.attributes["axis"], x.rank)
    order = x.order(axis)
    positions = lowering.allocate(INT64, node.output.shape, order)
    largest = bool(node.attributes["largest"])
    lowering.add(TopK(x.transposed(order), positions.transposed(order), largest, labels=x.labels))
    values = x.looked_up({axis: positions}, [[] if other == axis else [(other, 1)] for other in range(x.rank)])
    return [values, positions]


@lowers("onnxjit.ArgSort", fusible=False)
def arg_sort(lowering: CpuLowering, node: Node) -> Tensor:
    x = lowering.stored(lowering.read(node.input(0)))
    positions = lowering.allocate(INT64, x.shape)
    lowering.add(TopK(x, positions, largest=False))
    return positions
