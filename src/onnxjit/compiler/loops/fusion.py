"""Joining a loop to the job that produces what it reads, and dropping work that nothing reads.

This is how a bias, a residual and an activation end up in a product's epilogue.
"""

from collections import defaultdict
from collections.abc import Sequence

from onnxjit.compiler.loops import terms
from onnxjit.compiler.loops.jobs import Host, Job, Loop
from onnxjit.compiler.loops.lowering import MAX_TERM_DEPTH, MAX_TERM_SIZE
from onnxjit.compiler.loops.tensor import Tensor, typical
from onnxjit.compiler.loops.terms import Term, is_static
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
        if isinstance(work, Host):
            work.body = work.body.with_term(terms.together(*(s for s in work.body.term.args if s.data in needed)))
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
        for host in reversed(sources[-4:]) if isinstance(work, Loop) else ():
            is_latest = host is sources[-1]
            if not isinstance(host, Host) or not (is_latest or all(readers[b] <= {host} for b in host.writes())):
                continue
            if max_buffers and len({*host.reads(), *host.writes(), *reads, *_writes(work)}) > max_buffers:
                continue
            is_overwritten = any(not isinstance(other, Host) for b in host.writes() for other in writers[b])
            assert isinstance(work, Loop)
            if not is_overwritten and _join(host, work):
                owner, position = host, positions[host] if is_latest else position
                break
        positions[owner] = position
        for buffer in reads:
            readers[buffer].add(owner)
        for buffer in _writes(work):
            writers[buffer].append(owner)
    return without_dead_work(sorted(positions, key=positions.__getitem__), outputs)


def _join(host: Host, loop: Loop) -> bool:
    """Add the loop's stores to the host's, if it reads each of the host's results just where that is written."""
    stores, axis = host.body.term.args, host.vector_axis()
    if loop.body.term.find("reduce") or len(stores) > _MAX_STORES or not same(loop.body.size, host.body.size):
        return False
    written = {terms.load(store.data, store.args[1]): store.args[0] for store in stores}
    buffers = set(host.writes())
    first = next(load for load in loop.body.term.find("load") if load.data in buffers)
    for store in (store for store in stores if store.data is first.data):
        body = _aligned(loop.body, first.args[0], host.body, store.args[1])
        if body is None or any(load.data in buffers and load not in written for load in body.term.find("load")):
            continue
        added = body.term.substituted(written).args
        is_contiguous = axis not in host.body.long_axes or all(
            is_static(s.args[1].data.strides[axis], 1) for s in added
        )
        if is_contiguous and all(s.size <= 2 * MAX_TERM_SIZE and s.depth <= MAX_TERM_DEPTH for s in added):
            host.body = host.body.with_term(terms.together(*stores, *added))
            host.labels |= loop.labels
            return True
    return False


def _aligned(body: Tensor, read_at: Term, host: Tensor, written_at: Term) -> Tensor | None:
    """The body over the host's axes, supposing that the two pass through memory in the same order."""

    def order(tensor: Tensor, index: Term) -> list[int]:
        return sorted(range(tensor.rank), key=lambda axis: -typical(index.data.strides[axis]))

    host_order = order(host, written_at)
    reshaped = body.transposed(order(body, read_at)).reshaped([host.shape[axis] for axis in host_order])
    return reshaped and reshaped.untransposed(host_order)
