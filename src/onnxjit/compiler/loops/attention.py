"""Making the attention job: from the primitive, or from a MatMul, anything elementwise, a Softmax and a MatMul."""

import math
from collections.abc import Iterator

from onnxjit.compiler.loops import terms
from onnxjit.compiler.loops.attention_job import Attention, ZeroRows
from onnxjit.compiler.loops.jobs import accumulator
from onnxjit.compiler.loops.lower.elementwise import is_computable
from onnxjit.compiler.loops.lowering import Lowering
from onnxjit.compiler.loops.products import as_matrices
from onnxjit.compiler.loops.tensor import Moves, Sums, Tensor, all_of
from onnxjit.compiler.loops.terms import Constant, Convert, Group, Load, Reduce, is_static
from onnxjit.graph import precision
from onnxjit.graph.dims import Dim, same, same_shape
from onnxjit.graph.dtypes import BOOL, FLOAT32, INT8
from onnxjit.graph.ir import Node, Value
from onnxjit.ops.common import axis_index


def lower_primitive(lowering: Lowering, node: Node, job: type[Attention]) -> Tensor | None:
    operands = {value: lowering.read(value) for value in node.reads()}
    if not is_computable(*operands.values()) or any(operands[x].term.dtype != FLOAT32 for x in [*node.reads()][:3]):
        return None
    q, k, v = (operands[node.input(position)].widened() for position in range(3))
    starts, stops, sinks, *masks = _restrictions(lowering, node)
    (batch, heads, queries, _), (_, kv_heads, keys, _) = q.shape, k.shape
    group = heads // kv_heads

    def grouped(x: Tensor, rows: Dim, columns: Dim) -> Tensor:
        moves: Moves = [[(0, 1)], [(1, group)], [(1, 1)], [(2, 1)], [(3, 1)]]
        return x.broadcast([batch, heads, rows, columns]).reindexed([batch, kv_heads, group, rows, columns], moves)

    def shared(x: Tensor) -> Tensor:
        return x.reindexed([batch, kv_heads, group, *x.shape[2:]], [[(0, 1)], [(1, 1)], [], [(2, 1)], [(3, 1)]])

    def clamped(bound: Tensor) -> Tensor:
        return grouped(bound.apply("max", 0).apply("min", bound.size_like(keys)), queries, 1)

    products = accumulator(Tensor.filled(0, FLOAT32, [batch, heads, queries, keys]))
    q = lowering.stored(q)
    result = lowering.allocate(FLOAT32, node.output.shape, q.order(3))
    job(
        grouped(q, *q.shape[2:]),
        shared(_as_stored(lowering, job, k)),
        shared(_as_stored(lowering, job, v)),
        grouped(_scores(lowering, node, products, [*filter(None, masks)]), queries, keys),
        grouped(result, *result.shape[2:]),
        ZeroRows.MASKED if node.attributes["zero_masked_rows"] else ZeroRows.NONE,
        starts and clamped(starts),
        stops and clamped(stops),
        sinks and grouped(sinks.to(FLOAT32).split([heads, 1, 1]), 1, 1),
    ).add_to(lowering)
    return result


def _restrictions(lowering: Lowering, node: Node) -> list[Tensor | None]:
    """The starts, the stops, the sinks and any masks, as terms that the kernel can work out where it needs them."""
    values = map(node.optional, range(3, max(len(node.inputs), 6)))
    tensors = [lowering.without_reductions(lowering.read(v), lambda _: True) if v else None for v in values]
    if lowering.is_too_large(Group(tuple(x.term for x in tensors if x))):
        tensors = [x and lowering.stored(x) for x in tensors]
    return [x and x.widened() for x in tensors]


def _scores(lowering: Lowering, node: Node, products: Tensor, masks: list[Tensor]) -> Tensor:
    scores = products * node.attributes["scale"]
    if (softcap := node.attributes["softcap"]) > 0:
        scores = (scores / softcap).apply("tanh") * softcap
    masks = [lowering.broadcast(mask, scores.shape) for mask in masks]
    biases, filters = [mask.to(FLOAT32) for mask in masks if mask.dtype != BOOL], [m for m in masks if m.dtype == BOOL]
    for bias in biases:
        scores += bias
    if node.attributes["zero_masked_rows"]:
        filters += [bias.equals(-math.inf).apply("not") for bias in biases]
    return all_of(filters).select(scores, -math.inf) if filters else scores


def lower_spelt_out(lowering: Lowering, node: Node, job: type[Attention]) -> Tensor | None:
    """The result of this MatMul, if it ends an attention. What it leaves unread is dropped later."""
    weights, zero_rows = _behind_nan_guard(lowering, node.input(0))
    softmax = weights.producer
    if not lowering.fuse or softmax is None or softmax.op != "Softmax" or softmax.input(0) not in lowering.uses:
        return None
    scores = lowering.unstored(softmax.input(0)).widened()
    if axis_index(softmax.attributes["axis"], scores.rank) != scores.rank - 1 or scores.dtype != FLOAT32:
        return None
    if not same_shape(node.output.shape[:-1], scores.shape[:-1]) or node.input(1).rank < 2 or scores.term.find(Reduce):
        return None
    for matmul in _products_behind(lowering, softmax.input(0)):
        queries, keys = as_matrices(*(lowering.read(value).widened() for value in matmul.reads()))
        if load := _whole_product(scores, lowering.unstored(matmul.output), queries, keys):
            scores = scores.with_term(scores.term.substituted({load: accumulator(scores).term}))
            last = keys.rank - 1
            keys = keys.transposed([*range(last - 1), last, last - 1])
            values = lowering.read(node.input(1)).widened()
            return _attend(lowering, job, queries, keys, values, scores, zero_rows)
    return None


def _behind_nan_guard(lowering: Lowering, weights: Value) -> tuple[Value, ZeroRows]:
    """PyTorch writes `Where(IsNaN(p), 0, p)` after a softmax whose rows may be masked entirely."""
    where = weights.producer
    if where is not None and where.op == "Where" and where.input(0) in lowering.uses:
        test, fill, source = where.reads()
        is_zero = lowering.read(fill).term is Constant(0, FLOAT32) and same_shape(weights.shape, source.shape)
        if is_zero and test.producer and test.producer.op == "IsNaN" and test.producer.inputs == [source]:
            return source, ZeroRows.UNDEFINED
    return weights, ZeroRows.NONE


def _products_behind(lowering: Lowering, value: Value) -> Iterator[Node]:
    """The MatMuls from which only fusible nodes lead to this value."""
    waiting, seen = [value], set[Node]()
    while waiting:
        node = waiting.pop(0).producer
        if node is None or node in seen or node.op not in lowering.rules:
            continue
        seen.add(node)
        if node.op == "MatMul" and all(operand.rank >= 2 for operand in node.reads()):
            yield node
        elif lowering.rules[node.op].fusible:
            waiting += node.reads()


def _whole_product(scores: Tensor, product: Tensor, queries: Tensor, keys: Tensor) -> Load | None:
    """The term by which each score reads its own element of the product, if there is one."""
    loads = [load for load in product.term.find(Load) if isinstance(load.buffer, Sums) and load.dtype == FLOAT32]
    if len(loads) != 1 or loads[0] not in scores.term.find(Load):
        return None
    batches = ((x.shape[a], scores.shape[a]) for x in (queries, keys) for a in x.long_axes if a < x.rank - 2)
    is_whole = same_shape(scores.shape[-2:], product.shape[-2:]) and all(same(*sizes) for sizes in batches)
    return loads[0] if is_whole else None


def _attend(
    lowering: Lowering,
    job: type[Attention],
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scores: Tensor,
    zero_rows: ZeroRows,
) -> Tensor:
    batch, last = scores.shape[:-2], scores.rank - 1
    operands = lowering.stored(queries), _as_stored(lowering, job, keys), _as_stored(lowering, job, values)
    queries, keys, values = (x.broadcast([*batch, *x.shape[-2:]]) for x in operands)
    # Laid out like the queries, the heads are usually side by side already when they come to be merged.
    result = lowering.allocate(FLOAT32, [*scores.shape[:-1], values.shape[-1]], queries.order(last))
    is_last_axis_a_group = bool(batch) and last - 2 not in keys.term.axes | values.term.axes

    def grouped(x: Tensor) -> Tensor:
        return x if is_last_axis_a_group else x.split([*batch, 1, *x.shape[-2:]])

    job(grouped(queries), grouped(keys), grouped(values), grouped(scores), grouped(result), zero_rows).add_to(lowering)
    return result


def _as_stored(lowering: Lowering, job: type[Attention], x: Tensor) -> Tensor:
    """Keys or values in memory. Narrow ones are left for the kernel to widen."""
    term = x.term
    if job.reads_int8 and isinstance(term, Convert) and term.to == FLOAT32 and term.value.dtype == INT8:
        term = term.value
    if terms.is_plain_load(term) and is_static(term.index.strides[-1], 1):
        dtype = term.buffer.dtype
        if precision.is_narrow(dtype) or dtype == INT8:
            return x.with_term(term, dtype)
    return lowering.stored(x)
