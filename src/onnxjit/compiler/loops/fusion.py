"""Joining a loop to the job that produces what it reads, and dropping work that nothing reads.

This is how a bias, a residual and an activation end up in a product's epilogue.
"""

from collections import defaultdict
from collections.abc import Sequence

from onnxjit.compiler.loops.heuristics import MAX_STORES, MAX_TERM_DEPTH, MAX_TERM_SIZE, size_hint
from onnxjit.compiler.loops.jobs import EpilogueJob, Job, Loop
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import Group, Index, Load, Reduce, Store, Term, is_static
from onnxjit.graph.dims import same
from onnxjit.graph.operator import OPERATORS
from onnxjit.providers.interface import Buffer, NodeCall

Work = Job | NodeCall
# How many of the jobs that a loop reads from are tried, the latest first.
_MAX_CANDIDATES = 4


def reads_of(work: Work) -> list[Buffer]:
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
        needed.update(reads_of(work))
        kept.append(work)
    return kept[::-1]


def fused(jobs: Sequence[Work], outputs: Sequence[Buffer], max_buffers: int | None = None) -> list[Work]:
    """`max_buffers` limits how many one job may touch."""
    fuser = _Fuser(max_buffers)
    for position, work in enumerate(jobs):
        fuser.add(work, position)
    return without_dead_work(sorted(fuser.positions, key=fuser.positions.__getitem__), outputs)


class _Fuser:
    """The work so far: where each piece is to run, and who reads and writes each buffer."""

    def __init__(self, max_buffers: int | None) -> None:
        self.positions: dict[Work, int] = {}
        self._max_buffers = max_buffers
        self._writers: defaultdict[Buffer, list[Work]] = defaultdict(list)
        self._readers: defaultdict[Buffer, set[Work]] = defaultdict(set)

    def add(self, work: Work, position: int) -> None:
        owner = self._fuse(work, position) if isinstance(work, Loop) else None
        if owner is None:
            self.positions[work] = position
        for buffer in reads_of(work):
            self._readers[buffer].add(owner or work)
        for buffer in _writes(work):
            self._writers[buffer].append(owner or work)

    def _fuse(self, loop: Loop, position: int) -> Work | None:
        """The producer that the loop has joined, if any."""
        writers = dict.fromkeys(writer for buffer in loop.reads() for writer in self._writers[buffer])
        producers = sorted(writers, key=self.positions.__getitem__)
        for producer in reversed(producers[-_MAX_CANDIDATES:]):
            # Any but the latest must move down to the loop, which needs the later ones' results.
            must_move = producer is not producers[-1]
            if (
                isinstance(producer, EpilogueJob)
                and self._may_join(producer, loop, must_move)
                and _join(producer, loop)
            ):
                if must_move:
                    self.positions[producer] = position
                return producer
        return None

    def _may_join(self, producer: EpilogueJob, loop: Loop, must_move: bool) -> bool:
        results = producer.writes()
        if must_move and any(self._readers[buffer] - {producer} for buffer in results):
            return False
        is_updated_in_place = any(not isinstance(w, EpilogueJob) for buffer in results for w in self._writers[buffer])
        if is_updated_in_place:
            return False
        return (
            not self._max_buffers
            or len({*producer.reads(), *results, *loop.reads(), *loop.writes()}) <= self._max_buffers
        )


def _join(producer: EpilogueJob, loop: Loop) -> bool:
    """Add the loop's stores to the producer's, if it reads each result just where that is written."""
    stores, axis = producer.stores, producer.vector_axis()
    if loop.body.term.find(Reduce) or len(stores) > MAX_STORES or not same(loop.body.size, producer.body.size):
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
