"""Finding the neighbouring layers that are better run as one `Chain`."""

from collections import defaultdict
from collections.abc import Sequence

from onnxjit.codegen.targets import Target
from onnxjit.compiler.cpu.kernels.chain import Chain
from onnxjit.compiler.cpu.kernels.depthwise import Depthwise
from onnxjit.compiler.cpu.kernels.product import Product
from onnxjit.compiler.loops.fusion import Work, reads_of
from onnxjit.compiler.loops.heuristics import size_hint
from onnxjit.compiler.loops.jobs import buffer_of
from onnxjit.compiler.loops.tensor import Tensor, dense_strides, index_of
from onnxjit.compiler.loops.terms import Index, Load, is_plain_load, is_static
from onnxjit.graph.dims import product, same
from onnxjit.providers.interface import Buffer

# A product this shallow is bound by its stores, and its shared rows are cheap to work out twice.
_MAX_EXPANSION_DEPTH = 48
# A smaller image stays in the cache anyway, and has too few rows to share out.
_LEAST_IMAGE_ROWS, _LEAST_PIXELS = 24, 64
# A chain is one routine, and LLVM's time grows faster than a routine's length.
_MAX_MEMBERS = 4


def chained(jobs: Sequence[Work], outputs: Sequence[Buffer], target: Target) -> list[Work]:
    finder, result, position = _Finder(jobs, outputs, target), [], 0
    while position < len(jobs):
        work, count = finder.chain_at(position) or (jobs[position], 1)
        result.append(work)
        position += count
    return result


class _Finder:
    def __init__(self, jobs: Sequence[Work], outputs: Sequence[Buffer], target: Target) -> None:
        self._jobs, self._target = jobs, target
        self._readers: defaultdict[Buffer, set[Work | None]] = defaultdict(set, {output: {None} for output in outputs})
        for work in jobs:
            for buffer in reads_of(work):
                self._readers[buffer].add(work)

    def chain_at(self, position: int) -> tuple[Work, int] | None:
        """The chain that begins here, and how many jobs it replaces."""
        expansion = self._expansion_at(position)
        first = self._jobs[position + bool(expansion)]
        if not _can_begin(first):
            return None
        assert isinstance(first, Product | Depthwise)
        members: list[Product | Depthwise] = [first]
        while follower := self._follower(members, position + bool(expansion) + len(members)):
            members.append(follower)
        passed_on = [
            (store.buffer, job.body.shape[-1])
            for job in members
            for store in job.stores
            if self._readers[store.buffer] <= {*members} and _is_whole(store.buffer, store.index, job.body)
        ]
        if not expansion and not passed_on:
            return None
        jobs = [expansion, *members] if expansion else members
        depthwise, products = (
            first if isinstance(first, Depthwise) else None,
            [x for x in members if type(x) is Product],
        )
        labels = frozenset[str]().union(*(job.labels for job in jobs))
        return Chain(expansion, depthwise, products, passed_on, labels=labels), len(jobs)

    def _expansion_at(self, position: int) -> Product | None:
        job, after = [*self._jobs[position : position + 2], None][:2]
        if not (isinstance(job, Product) and isinstance(after, Depthwise) and _can_begin(job) and _can_begin(after)):
            return None
        source, (store, *others) = buffer_of(after.source), job.stores
        if others or store.buffer is not source or self._readers[source] != {after}:
            return None
        if any(load.buffer is source for load in after.body.term.find(Load)):
            return None
        is_whole = _is_whole(source, store.index, job.body) and _is_whole(source, index_of(after.source), after.source)
        is_shallow = size_hint(job.depth()) <= _MAX_EXPANSION_DEPTH
        return job if is_whole and is_shallow and same(job.body.shape[-1], after.source.shape[-1]) else None

    def _follower(self, members: list[Product | Depthwise], position: int) -> Product | None:
        """The job here, if it is a product of the same pixels, and all the weights would stay in the cache."""
        job = self._jobs[position] if position < len(self._jobs) else None
        if len(members) == _MAX_MEMBERS or not (isinstance(job, Product) and _can_begin(job)):
            return None
        if self._expansion_at(position):
            return None
        weight_bytes = sum(size_hint(x.weight_bytes()) for x in [*members, job] if isinstance(x, Product))
        pixels = product(job.body.shape[:-1])
        if weight_bytes > self._target.l2_bytes * 3 // 8 or not same(pixels, product(members[0].body.shape[:-1])):
            return None
        stores = [(store, member.body) for member in members for store in member.stores]
        written = {store.buffer for store, _ in stores}
        whole = {store.buffer for store, body in stores if _is_whole(store.buffer, store.index, body)}
        is_pointwise = same(job.left.size, pixels * job.left.shape[-1])
        if buffer_of(job.left) not in whole or not is_pointwise or buffer_of(job.right) in written:
            return None
        loads = [(load, tensor) for tensor in (job.left, job.body) for load in tensor.term.find(Load)]
        reads_own_pixel = all(
            load.buffer in whole and is_plain_load(load) and _is_whole(load.buffer, load.index, tensor)
            for load, tensor in loads
            if load.buffer in written
        )
        return job if reads_own_pixel else None


def _can_begin(work: Work) -> bool:
    if isinstance(work, Depthwise):
        return size_hint(work.body.shape[1]) >= _LEAST_IMAGE_ROWS
    if type(work) is not Product or work.micro_kernel.expansion():
        return False
    has_no_batch = all(is_static(size, 1) for size in work.right.shape[:-2])
    # A run that is not whole groups reads a little of the next pixel, which a band's last does not have.
    has_whole_groups = is_static(work.left.shape[-1] % work.micro_kernel.group, 0)
    return has_no_batch and has_whole_groups and size_hint(product(work.body.shape[:-1])) >= _LEAST_PIXELS


def _is_whole(buffer: Buffer, index: Index, over: Tensor) -> bool:
    """Whether the index passes through all of the buffer, in the order of the tensor's axes."""
    strides = dense_strides(over.shape)
    is_dense = all(same(index.strides[axis], strides[axis]) for axis in over.long_axes)
    return is_dense and is_static(index.offset, 0) and same(buffer.size, over.size)
