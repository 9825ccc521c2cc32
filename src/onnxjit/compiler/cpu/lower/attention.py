"""Attention, and updating its cache."""

from dataclasses import dataclass

from onnxjit.compiler.cpu.kernels.attention import Attention
from onnxjit.compiler.cpu.kernels.eviction import Eviction
from onnxjit.compiler.cpu.kernels.loop import Loop
from onnxjit.compiler.cpu.kernels.scatter import Scatter
from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops.attention import lower_primitive
from onnxjit.compiler.loops.jobs import assignment
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import same
from onnxjit.graph.ir import Node
from onnxjit.ops.attention_cache import UPDATE_CACHE
from onnxjit.ops.attention_primitive import ATTEND
from onnxjit.providers.interface import Buffer


@lowers(ATTEND, fusible=False)
def attend(lowering: CpuLowering, node: Node) -> Tensor | None:
    return lower_primitive(lowering, node, Attention)


@dataclass(eq=False)
class CacheCopy(Loop):
    """Copies the rows that are in use. The others do not matter, so a plan may skip it as it would a whole copy."""

    buffers: tuple[Buffer, Buffer] | None

    def copies(self) -> tuple[Buffer, Buffer] | None:
        return self.buffers


@lowers(UPDATE_CACHE, fusible=False)
def update_cache(lowering: CpuLowering, node: Node) -> Tensor:
    """A copy and then a scatter. The plan skips the copy if the past and the present are one buffer."""
    past = lowering.stored(lowering.read(node.input(0)))
    new, starts = (lowering.without_reductions(lowering.read(node.input(i)), lambda _: True) for i in (1, 2))
    shape = batch, _, capacity, size = node.output.shape
    per_entry = [batch, 1, 1, 1]
    starts = starts.apply("min", starts.size_like(capacity - 1)).apply("max", 0)
    result = lowering.allocate(past.dtype, shape)

    evicted, kept_end = None, starts
    if counts := node.optional(4):
        evicted = lowering.without_reductions(lowering.read(counts), lambda _: True).broadcast(per_entry)
        starts = starts.broadcast(per_entry)
        evicted = evicted.apply("min", starts.size_like(capacity) - starts).apply("max", 0)
        kept_end = starts + evicted

    rows = Tensor.counting(shape, 2)
    is_copied = rows < rows.size_like(past.shape[2])
    if node.attributes["clears"]:
        is_copied &= rows < kept_end.broadcast(shape)
    lengthened = past.reindexed(shape, [[(axis, 1)] for axis in range(4)])
    buffers = Loop(assignment(result, past)).copies() if same(capacity, past.shape[2]) else None
    lowering.add(CacheCopy(assignment(result, lengthened.masked(is_copied)), buffers, labels=past.labels))
    if evicted:
        lowering.add(Eviction(result, starts, evicted, clears=bool(node.attributes["clears"]), labels=evicted.labels))

    # Last row first: those that do not fit land on the cache's last row, and are then overwritten.
    length = new.shape[2]
    places = starts.broadcast(new.shape) + Tensor.counting(new.shape, 2, length - 1, -1)
    shifts = places.apply("min", places.size_like(capacity - 1)) * places.size_like(size)
    targets = result.reindexed(new.shape, [[(0, 1)], [(1, 1)], [], [(3, 1)]])
    updates = new.narrowed(2, length - 1, length, -1)
    lowering.add(Scatter(targets, shifts, updates, range(2, 3), None, labels=shifts.labels | new.labels))
    return result
