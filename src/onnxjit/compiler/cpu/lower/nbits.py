"""Products with weights that are quantised in blocks."""

import numpy as np

from onnxjit.compiler.cpu.kernels.nbits import PackedTile, QuantisedTile, QuantiseRows, narrowest_format
from onnxjit.compiler.cpu.lower.products import multiply_packed
from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops.lower.movement import padded
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import fix
from onnxjit.graph.dtypes import FLOAT32, INT8, UINT8, Array
from onnxjit.graph.ir import Node
from onnxjit.mapped import fingerprint
from onnxjit.ops.microsoft.nbits import by_block, unpack_fields

_INT8_ACTIVATIONS = 4  # the accuracy_level that allows them
_CODES_AT_ONCE = 1 << 18


@lowers("com.microsoft.MatMulNBits", fusible=False)
def matmul_nbits(lowering: CpuLowering, node: Node) -> Tensor | None:
    x, zero_points = lowering.read(node.input(0)), node.optional(3)
    packed, stored_scales = lowering.constant(node.input(1)), lowering.constant(node.input(2))
    stored_zeros = lowering.constant(zero_points) if zero_points else None
    if packed is None or stored_scales is None or (zero_points and stored_zeros is None):
        return None
    if node.optional(4) or x.dtype != FLOAT32:
        return None
    layout = {name: node.attributes[name] for name in ("K", "N", "bits", "block_size")}
    scales, zeros = by_block(stored_scales.astype(np.float32), stored_zeros, **layout)
    is_symmetric = (zeros == 1 << layout["bits"] - 1).all()
    zero_format = None if is_symmetric else "uint8" if zeros.dtype == UINT8 else "float32"
    tile, left = packed_operand(lowering, node, x, layout["block_size"], scales, zero_format)
    method = f"{tile.packing} {layout} {fingerprint(scales)} {fingerprint(zeros)}"
    right = lowering.packed(packed, method, lambda: _panels(tile, packed, layout["bits"], scales, zeros))
    left = left.split([*left.shape[:-1], 1, left.shape[-1]])
    return multiply_packed(lowering, tile, left, right, layout["N"], range(x.rank))


def _panels(tile: PackedTile, packed: Array, bits: int, scales: Array, zeros: Array) -> Array:
    """A few at a time, so that the unpacked codes stay in the processor's cache."""
    columns, blocks = scales.shape
    codes = packed.reshape(columns, blocks, tile.block * bits // 8)
    step = max(_CODES_AT_ONCE // (blocks * tile.block * tile.columns), 1) * tile.columns
    parts = (slice(first, first + step) for first in range(0, columns, step))
    panels = [tile.pack_blocks(np.ascontiguousarray(unpack_fields(codes[p], bits)), scales[p], zeros[p]) for p in parts]
    return np.concatenate(panels)


def packed_operand(
    lowering: CpuLowering, node: Node, x: Tensor, block: int, scales: Array, zero_format: str | None
) -> tuple[PackedTile, Tensor]:
    """The tile for a node's weights, and the left operand in the form that it reads."""
    target, floats = lowering.target, lowering.target.micro_kernel(FLOAT32)
    formats = {
        "bits": 1 << (node.attributes["bits"] - 1).bit_length(),  # codes of 3 bits are kept in 4
        "block": block,
        "scale_format": narrowest_format(scales),
        "zero_format": zero_format,
    }
    x = padded(lowering, x, [(0, 0)] * (x.rank - 1) + [(0, -fix(x.shape[-1]) % block)], Tensor.filled(0, FLOAT32))
    if node.attributes["accuracy_level"] != _INT8_ACTIVATIONS:
        return PackedTile.of(target, floats, right=UINT8, **formats), lowering.stored(x, x.rank - 1)
    # Unpacking needs registers too.
    tile = QuantisedTile.of(target, floats, left=INT8, right=UINT8, rows=floats.rows - 2, **formats)
    return tile, _quantised(lowering, lowering.dense(x), tile)


def _quantised(lowering: CpuLowering, x: Tensor, tile: QuantisedTile) -> Tensor:
    """Products that share an operand share this too."""

    def quantise() -> Tensor:
        assert isinstance(x.shape[-1], int)
        result = lowering.allocate(INT8, [*x.shape[:-1], tile.run_for(x.shape[-1])])
        lowering.add(QuantiseRows(x, result, tile.chunk))
        return result

    return lowering.derived(x, ("chunks", tile.chunk), quantise)
