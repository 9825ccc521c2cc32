"""Det and Inverse."""

from onnxjit.compiler.cpu.kernels.elimination import Elimination
from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import product
from onnxjit.graph.ir import Node

# Larger matrices are LAPACK's.
_MAX_SIZE = 32


@lowers("Det", "com.microsoft.Inverse", fusible=False)
def eliminate(lowering: CpuLowering, node: Node) -> Tensor | None:
    *batch, size, _ = node.input(0).shape
    if size > _MAX_SIZE:
        return None
    x = lowering.dense(lowering.read(node.input(0)).widened()).split([product(batch), size, size])
    result = lowering.allocate(x.dtype, node.output.shape)
    singular = None if node.op == "Det" else lowering.failure(node, "a matrix is singular")
    lowering.add(Elimination(x, result, singular))
    return result.rounded_to(node.output.dtype)
