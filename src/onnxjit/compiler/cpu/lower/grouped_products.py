"""Products in which data picks a matrix for each row."""

import numpy as np

from onnxjit.compiler.cpu.kernels.grouped_product import SPAN_SIZE, GroupedProduct, SortByGroup
from onnxjit.compiler.cpu.kernels.tiles import Tile, float_tile
from onnxjit.compiler.cpu.lower.nbits import packed_operand
from onnxjit.compiler.cpu.lower.products import FEW_COLUMNS, for_depth, packed
from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops.jobs import accumulator, assignment
from onnxjit.compiler.loops.lower.elementwise import is_computable
from onnxjit.compiler.loops.products import dot_products
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim, minimum
from onnxjit.graph.dtypes import FLOAT32, INT64, Array
from onnxjit.graph.ir import Node
from onnxjit.mapped import fingerprint
from onnxjit.ops.microsoft.experts import grouped_matmul_nbits, unpack_expert

_LEAST_BLOCK = 16


def _choices(lowering: CpuLowering, node: Node) -> Tensor:
    """Each row's group, checked and in memory."""
    indices, groups = lowering.read(node.input(2)).to(INT64), node.input(1).shape[0]
    is_outside = (indices < 0) | (indices >= indices.size_like(groups))
    checked = indices.checked(is_outside, lowering.failure(node, "the group index {} is out of range"), indices)
    return lowering.derived(indices, ("choices", groups), lambda: lowering.dense(checked))


def _multiply(lowering: CpuLowering, node: Node, tile: Tile, left: Tensor, panels: Tensor) -> Tensor:
    """`left` is [rows, run], and `panels` [groups, panels, a panel's elements]."""
    choices, groups = _choices(lowering, node), panels.shape[0]
    rows = lowering.allocate(INT64, [choices.size])
    spans = lowering.allocate(INT64, [minimum(groups, choices.size), SPAN_SIZE])
    lowering.add(SortByGroup(choices, groups, rows, spans))

    run: Dim = left.shape[1]
    left = left.split([left.shape[0], 1, 1, run]).broadcast([*choices.shape, 1, run])
    sums = lowering.allocate_sums(tile.sums, node.output.shape)
    body = assignment(sums, accumulator(sums))
    lowering.add(GroupedProduct(body, left, panels, tile, rows, spans, labels=left.labels))
    return sums


@lowers("GroupedMatMul", fusible=False)
def grouped_matmul(lowering: CpuLowering, node: Node) -> Tensor | None:
    x, known = lowering.read(node.input(0)).widened(), lowering.constant(node.input(1))
    if not is_computable(x):
        return None
    (rows, depth), columns = x.shape, node.output.shape[2]
    order = [0, 2, 1] if node.attributes["transB"] else [0, 1, 2]
    x = lowering.stored(x, 1)
    if known is None or not known.size or columns <= FEW_COLUMNS:
        # Packing at run time would read every group's weights.
        weights = lowering.stored(lowering.read(node.input(1))).transposed(order)
        chosen = weights.gathered(0, _choices(lowering, node)).widened()
        sums = dot_products(lowering, x.split([rows, 1, 1, depth]), chosen).split(node.output.shape)
    else:
        tile = for_depth(float_tile(lowering.target, x.dtype, columns).for_weights(known.dtype), depth)
        sums = _multiply(lowering, node, tile, x, packed(lowering, tile, known.transpose(order)[:, None], 1))
    if bias := node.optional(3):
        sums += lowering.stored(lowering.read(bias)).gathered(0, _choices(lowering, node)).widened()
    return sums.rounded_to(node.output.dtype)


@lowers(grouped_matmul_nbits.name, fusible=False)
def quantised_grouped_matmul(lowering: CpuLowering, node: Node) -> Tensor | None:
    x, zero_points, bits = lowering.read(node.input(0)), node.optional(4), node.attributes["bits"]
    weights, scales = lowering.constant(node.input(1)), lowering.constant(node.input(3))
    zeros = lowering.constant(zero_points) if zero_points else None
    if weights is None or scales is None or (zero_points and zeros is None) or x.dtype != FLOAT32:
        return None
    depth, blocks = weights.shape[2] * 8 // bits, scales[0, 0].size
    padding = -(depth // blocks) % _LEAST_BLOCK  # only a whole column can be so odd a block
    block = depth // blocks + padding
    zero_format = None if zeros is None and bits != 3 else "uint8"
    tile, left = packed_operand(lowering, node, x, block, scales.astype(np.float32), zero_format)

    def pack_expert(expert: int) -> Array:
        codes, own_scales, own_zeros = unpack_expert(weights, scales, zeros, expert, bits)
        codes = np.pad(codes, [(0, 0), (0, 0), (0, padding)]) if padding else codes
        return tile.pack_blocks(codes, own_scales.astype(np.float32), own_zeros)

    method = f"{tile.packing} experts {bits} {fingerprint(scales)} {zeros is None or fingerprint(zeros)}"
    panels = lowering.packed(weights, method, lambda: np.stack([*map(pack_expert, range(len(weights)))]))
    return _multiply(lowering, node, tile, left, panels)
