"""Linear attention."""

from onnxjit.compiler.cpu.kernels.linear_attention import LinearAttention, Offsets
from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim, concrete, fix_structure
from onnxjit.graph.dtypes import FLOAT32
from onnxjit.graph.ir import Node
from onnxjit.ops.microsoft.linear_attention import BAD_OFFSETS, ragged_linear_attention


@lowers("LinearAttention", ragged_linear_attention.name, fusible=False)
def linear_attention(lowering: CpuLowering, node: Node) -> list[Tensor] | None:
    q, k, v = (lowering.read(node.input(position)).widened() for position in range(3))
    past, decay, beta, bounds = (lowering.read(x).widened() if x else None for x in map(node.optional, range(3, 7)))
    if any(x and x.dtype != FLOAT32 for x in (q, k, v, past, decay, beta)):
        return None
    query_heads, key_heads = node.attributes["q_num_heads"], node.attributes["kv_num_heads"]
    heads, tokens = node.attributes["v_num_heads"] or key_heads, q.shape[:2]
    readers, key_size, value_size = max(query_heads // heads, 1), q.shape[2] // query_heads, v.shape[2] // heads
    state_shape = [past.shape[0] if past else tokens[0], heads, key_size, value_size]

    def by_head(x: Tensor, *sizes: Dim) -> Tensor:
        return lowering.stored(x, 2).split([*tokens, *sizes])

    gates = rates = history = None
    if decay:
        # The operator's rule has guarded which of the two widths this is.
        gates = by_head(decay.apply("exp"), heads, 1 if concrete(decay.shape[2]) == heads else key_size)
    if beta:
        rates = by_head(beta, concrete(beta.shape[2]), 1).broadcast([*tokens, heads, 1])
    # A state that is kept transposed stays so.
    innermost = 2 if past and past.order()[-1] == 2 else 3
    past = None if past is None or past.number == 0 else lowering.stored(past, innermost)
    result = lowering.allocate(FLOAT32, [*tokens, heads, readers, value_size])
    present = lowering.allocate(FLOAT32, state_shape, [0, 1, 5 - innermost, innermost])
    if len(node.outputs) > 2:
        history = lowering.allocate(FLOAT32, node.outputs[2].shape)
    lowering.add(
        LinearAttention(
            by_head(q, query_heads // readers, readers, key_size),
            by_head(k, key_heads, key_size),
            by_head(v, heads, value_size),
            gates,
            rates,
            past,
            result,
            present,
            history,
            Offsets(lowering.dense(bounds), lowering.failure(node, BAD_OFFSETS)) if bounds else None,
            scale=node.attributes["scale"] or fix_structure(key_size) ** -0.5,
            sharing=(heads * readers // query_heads, heads // key_heads),
        )
    )
    results = filter(None, (result.split(node.outputs[0].shape), present, history))
    return [x.rounded_to(value.dtype) for x, value in zip(results, node.outputs, strict=False)]
