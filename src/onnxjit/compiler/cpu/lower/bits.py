"""BitCast."""

from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import register_dtype
from onnxjit.graph.dtypes import UINT32, UINT64
from onnxjit.graph.ir import Node


@lowers("BitCast")
def bit_cast(lowering: CpuLowering, node: Node) -> Tensor | None:
    x, dtype = lowering.read(node.input(0)), node.output.dtype
    if register_dtype(x.dtype) != x.dtype or register_dtype(dtype) != dtype:
        return None
    if x.dtype.kind == "f":
        x = x.apply("to_bits", dtype=UINT64 if dtype.itemsize == 8 else UINT32)
    return x.apply("from_bits", dtype=dtype) if dtype.kind == "f" else x.to(dtype)
