"""Joining a loop to the job that produces what it reads, and dropping work that nothing reads.

This is how a bias, a residual and an activation end up in a product's epilogue.
"""

from collections import defaultdict
from collections.abc import Sequence

from onnxjit.compiler.loops.jobs import EpilogueJob, Job, Loop
from onnxjit.compiler.loops.lowering import MAX_TERM_DEPTH, MAX_TERM_SIZE
from onnxjit.compiler.loops.tensor import Tensor, size_hint
from onnxjit.compiler.loops.terms import Group, Index, Load, Reduce, Store, Term, is_static
from onnxjit.graph.dims import same
from onnxjit.graph.operator import OPERATORS
from onnxjit.providers.interface import Buffer, NodeCall

Work = Job | NodeCall
# Each store is a stream of writes, and a core has few buffers to combine them in.
_MAX_STORES = 4


def _reads(work: Work) -> list[Buffer]:
    return work.reads() if isinstance(work, Job) else [b for b in (*work.inputs, *work.captures) if b is not None]


def _writes(work: Work) -> list[Buffer]:
    return work.writes() if isinstance(work, Job) else work.outputs


def without_dead_work(jobs: Sequence[Work], outputs: Sequence[Buffer]) -> list[Work]:
    needed, kept = set(outputs), []
    for work in reversed(jobs):
        # A random operator advances its generator even when nothing reads the result.
        if needed.isdisjoint(_writes(work)) and (isinstance(work, Job) or OPERATORS[work.node.op].pure):
            continue
        if isinstance(work, EpilogueJob):
            work.body = work.body.with_term(Group(tuple(store for store in work.stores if store.buffer in needed)))
        needed.update(_reads(work))
        kept.append(work)
    return kept[::-1]


def fused(jobs: Sequence[Work], outputs: Sequence[Buffer], max_buffers: int | None = None) -> list[Work]:
    """`max_buffers` limits how many one job may touch."""
    positions: dict[Work, int] = {}
    writers: defaultdict[Buffer, list[Work]] = defaultdict(list)
    readers: defaultdict[Buffer, set[Work]] = defaultdict(set)
    for position, work in enumerate(jobs):
        reads, owner = _reads(work), work
        sources = sorted({writer: None for buffer in reads for writer in writers[buffer]}, key=positions.__getitem__)
        # The latest source needs no reordering. An earlier one moves down to the loop if nothing else has read it.
        for producer in reversed(sources[-4:]) if isinstance(work, Loop) else ():
            is_latest = producer is sources[-1]
            if not isinstance(producer, EpilogueJob) or not (
                is_latest or all(readers[b] <= {producer} for b in producer.writes())
            ):
                continue
            if max_buffers and len({*producer.reads(), *producer.writes(), *reads, *_writes(work)}) > max_buffers:
                continue
            is_overwritten = any(not isinstance(other, EpilogueJob) for b in producer.writes() for other in writers[b])
            assert isinstance(work, Loop)
            if not is_overwritten and _join(producer, work):
                owner, position = producer, positions[producer] if is_latest else position
                break
        positions[owner] = position
        for buffer in reads:
            readers[buffer].add(owner)
        for buffer in _writes(work):
            writers[buffer].append(owner)
    return without_dead_work(sorted(positions, key=positions.__getitem__), outputs)


def _join(producer: EpilogueJob, loop: Loop) -> bool:
    """Add the loop's stores to the producer's, if it reads each result just where that is written."""
    stores, axis = producer.stores, producer.vector_axis()
    if loop.body.term.find(Reduce) or len(stores) > _MAX_STORES or not same(loop.body.size, producer.body.size):
        return False
    written: dict[Term, Term] = {Load(store.buffer, store.index): store.value for store in stores}
    buffers = set(producer.writes())
    first = next(load for load in loop.body.term.find(Load) if load.buffer in buffers)
    for store in (store for store in stores if store.buffer is first.buffer):
        body = _aligned(loop.body, first.index, producer.body, store.index)
        if body is None or any(load.buffer in buffers and load not in written for load in body.term.find(Load)):
            continue
        added = body.term.substituted(written).find(Store)
        is_contiguous = (
            axis is None
            or axis not in producer.body.long_axes
            or all(is_static(s.index.strides[axis], 1) for s in added)
        )
        if is_contiguous and all(s.size <= 2 * MAX_TERM_SIZE and s.depth <= MAX_TERM_DEPTH for s in added):
            producer.body = producer.body.with_term(Group((*stores, *added)))
            producer.labels |= loop.labels
            return True
    return False


def _aligned(body: Tensor, read_at: Index, producer: Tensor, written_at: Index) -> Tensor | None:
    """The body over the producer's axes, supposing that the two pass through memory in the same order."""

    def order(tensor: Tensor, index: Index) -> list[int]:
        return sorted(range(tensor.rank), key=lambda axis: -size_hint(index.strides[axis]))

    producer_order = order(producer, written_at)
    reshaped = body.transposed(order(body, read_at)).reshaped([producer.shape[axis] for axis in producer_order])
    return reshaped and reshaped.untransposed(producer_order)
