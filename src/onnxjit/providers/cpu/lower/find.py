"""The first half of NonZero and Compress."""

from onnxjit.graph.dtypes import BOOL, INT64
from onnxjit.graph.ir import Node
from onnxjit.providers.cpu.kernels.find import Find
from onnxjit.providers.cpu.lowering import CpuLowering, lowers
from onnxjit.providers.lazy.tensor import Tensor


@lowers("onnxjit.FindNonZero", fusible=False)
def find_non_zero(lowering: CpuLowering, node: Node) -> list[Tensor]:
    x = lowering.without_reductions(lowering.read(node.input(0)), lambda _: True).widened()
    mask = lowering.reshaped(x.to(BOOL), [x.size])
    positions, count = lowering.allocate(INT64, [x.size]), lowering.allocate(INT64, [1])
    lowering.add(Find(mask, positions, count, labels=x.labels))
    return [positions, count]
