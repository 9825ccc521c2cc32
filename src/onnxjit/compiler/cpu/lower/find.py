"""The first half of NonZero, Compress and Unique."""

from onnxjit.compiler.cpu.kernels.find import Find
from onnxjit.compiler.cpu.kernels.unique import Unique
from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dtypes import BOOL, INT64
from onnxjit.graph.ir import Node


@lowers("onnxjit.FindNonZero", fusible=False)
def find_non_zero(lowering: CpuLowering, node: Node) -> list[Tensor]:
    x = lowering.without_reductions(lowering.read(node.input(0)), lambda _: True).widened()
    mask = lowering.reshaped(x.to(BOOL), [x.size])
    positions, count = lowering.allocate(INT64, [x.size]), lowering.allocate(INT64, [1])
    lowering.add(Find(mask, positions, count, labels=x.labels))
    return [positions, count]


@lowers("onnxjit.FindDistinct", fusible=False)
def find_distinct(lowering: CpuLowering, node: Node) -> list[Tensor]:
    x = lowering.stored(lowering.read(node.input(0))).widened()
    firsts, count, inverse, occurrences = (lowering.allocate(INT64, value.shape) for value in node.outputs)
    lowering.add(Unique(x, firsts, count, inverse, occurrences))
    return [firsts, count, inverse, occurrences]
