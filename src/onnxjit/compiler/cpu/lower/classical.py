"""What look-ups, hashing and support vector machines need, besides ordinary operators."""

from onnxjit.compiler.cpu.kernels.coupling import Coupling
from onnxjit.compiler.cpu.kernels.murmur import Murmur
from onnxjit.compiler.cpu.kernels.search import Search
from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dtypes import INT64
from onnxjit.graph.ir import Node
from onnxjit.ops.ml.categories import UNKNOWN_CATEGORY


@lowers("onnxjit.Search", fusible=False)
def search(lowering: CpuLowering, node: Node) -> Tensor:
    x, keys = (lowering.dense(lowering.read(value)) for value in node.reads())
    positions = lowering.allocate(INT64, x.shape)
    lowering.add(Search(x, keys, positions))
    return positions


@lowers("onnxjit.KnownCategory")
def known_category(lowering: CpuLowering, node: Node) -> Tensor:
    positions = lowering.read(node.input(0))
    return positions.checked(positions < 0, lowering.failure(node, UNKNOWN_CATEGORY), positions.to(INT64))


@lowers("com.microsoft.MurmurHash3", "onnxjit.HashBytes", fusible=False)
def murmur_hash3(lowering: CpuLowering, node: Node) -> Tensor:
    data, *ends = (lowering.dense(lowering.read(value)) for value in node.reads())
    result = lowering.allocate(node.output.dtype, node.output.shape)
    lowering.add(Murmur(data, ends[0] if ends else None, node.attributes["seed"], result))
    return result


@lowers("onnxjit.CouplePairs", fusible=False)
def couple_pairs(lowering: CpuLowering, node: Node) -> Tensor:
    first_wins = lowering.dense(lowering.read(node.input(0)))
    result = lowering.allocate(first_wins.dtype, node.output.shape)
    lowering.add(Coupling(first_wins, result))
    return result
