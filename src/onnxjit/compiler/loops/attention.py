"""Recognising attention: a MatMul, anything elementwise, a Softmax along the rows, and another MatMul."""

from onnxjit.compiler.loops.jobs import Attention, accumulator, buffer_of
from onnxjit.compiler.loops.lowering import Lowering
from onnxjit.compiler.loops.tensor import Sums, Tensor
from onnxjit.compiler.loops.terms import Constant, Load, Reduce
from onnxjit.graph.dims import same, same_shape
from onnxjit.graph.dtypes import FLOAT32
from onnxjit.graph.ir import Node, Value
from onnxjit.ops.common import axis_index


def remember_factors(result: Tensor, left: Tensor, right: Tensor) -> None:
    sums = buffer_of(result)
    assert isinstance(sums, Sums)
    sums.factors = left, right, result.term


def attention(lowering: Lowering, node: Node, values: Tensor, job: type[Attention]) -> Tensor | None:
    """The result of this MatMul, if it ends an attention. What it leaves unread is dropped later."""
    weights, zero_undefined_rows = _behind_nan_guard(lowering, node.input(0))
    softmax = weights.producer
    if not lowering.fuse or softmax is None or softmax.op != "Softmax" or softmax.input(0) not in lowering.uses:
        return None
    scores = lowering.unstored(softmax.input(0)).widened()
    if axis_index(softmax.attributes["axis"], scores.rank) != scores.rank - 1 or scores.dtype != FLOAT32:
        return None
    if not same_shape(node.output.shape[:-1], scores.shape[:-1]) or node.input(1).rank < 2 or scores.term.find(Reduce):
        return None
    for load in scores.term.find(Load):
        if not (isinstance(load.buffer, Sums) and load.buffer.factors):
            continue
        queries, keys, whole = load.buffer.factors
        if (
            load is whole
            and load.dtype == FLOAT32
            and same_shape(scores.shape[-2:], (queries.shape[-2], keys.shape[-1]))
            and all(same(x.shape[a], scores.shape[a]) for x in (queries, keys) for a in x.long_axes if a < x.rank - 2)
        ):
            scores = scores.with_term(scores.term.substituted({load: accumulator(scores).term}))
            return _attend(lowering, job, queries, keys, values, scores, zero_undefined_rows)
    return None


def _attend(
    lowering: Lowering,
    job: type[Attention],
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scores: Tensor,
    zero_undefined_rows: bool,
) -> Tensor:
    batch, last = scores.shape[:-2], scores.rank - 1
    keys = keys.transposed([*range(last - 1), last, last - 1])
    queries, keys, values = (lowering.stored(x).broadcast([*batch, *x.shape[-2:]]) for x in (queries, keys, values))
    # Laid out like the queries, the heads are usually side by side already when they come to be merged.
    result = lowering.allocate(FLOAT32, [*scores.shape[:-1], values.shape[-1]], queries.order(last))
    labels = scores.labels | queries.labels | keys.labels | values.labels
    lowering.add(job(queries, keys, values, scores, result, zero_undefined_rows, labels=labels))
    return result


def _behind_nan_guard(lowering: Lowering, weights: Value) -> tuple[Value, bool]:
    """PyTorch writes `Where(IsNaN(p), 0, p)` after a softmax whose rows may be masked entirely."""
    where = weights.producer
    if where is not None and where.op == "Where" and where.input(0) in lowering.uses:
        test, fill, source = where.reads()
        is_zero = lowering.read(fill).term is Constant(0, FLOAT32) and same_shape(weights.shape, source.shape)
        if is_zero and test.producer and test.producer.op == "IsNaN" and test.producer.inputs == [source]:
            return source, True
    return weights, False
