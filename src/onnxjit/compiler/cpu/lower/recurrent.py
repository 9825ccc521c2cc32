"""RNN, GRU and LSTM: one product for the input at every step, and then a kernel that loops over time."""

from collections.abc import Sequence

from onnxjit.compiler.cpu.kernels import team
from onnxjit.compiler.cpu.kernels.recurrent import (
    BATCH,
    DIRECTION,
    LEAST_SHARE_BYTES,
    MAX_TEAM_BATCH,
    TIME,
    UNIT,
    Recurrent,
)
from onnxjit.compiler.cpu.kernels.tiles import Tile, float_tile
from onnxjit.compiler.cpu.lower.products import multiply, packed
from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops.heuristics import size_hint
from onnxjit.compiler.loops.lower.elementwise import is_computable
from onnxjit.compiler.loops.products import arranged
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim, minimum
from onnxjit.graph.dtypes import INT64, Array
from onnxjit.graph.ir import Node
from onnxjit.ops.recurrent import CELLS, cell_activations

_X, _W, _R, _BIAS, _LENGTHS, _INITIAL, _PEEPHOLES = 0, 1, 2, 3, 4, 5, 7


class _Operands:
    """Brings a node's inputs to the kernel's axes."""

    def __init__(self, lowering: CpuLowering, node: Node) -> None:
        self.lowering, self.node = lowering, node
        layout = node.attributes["layout"]
        self.input_axes = (BATCH, TIME) if layout else (TIME, BATCH)
        self.state_axes = (BATCH, DIRECTION, UNIT) if layout else (DIRECTION, BATCH, UNIT)
        self.sequence_axes = (BATCH, TIME, DIRECTION, UNIT) if layout else (TIME, DIRECTION, BATCH, UNIT)
        self.shape = [node.output.shape[self.sequence_axes.index(axis)] for axis in range(4)]
        self.dtype = lowering.read(node.input(_X)).term.dtype

    def sizes(self, axes: Sequence[int]) -> list[Dim]:
        return [self.shape[axis] for axis in axes]

    def spread(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        """`axes` says which of the kernel's axes each of the tensor's own is."""
        return tensor.reindexed(self.shape, [[(axes.index(axis), 1)] if axis in axes else [] for axis in range(4)])

    def read(self, position: int, axes: Sequence[int], part: int = 0) -> Tensor:
        """Zeros if it is left out. The last axis may hold several parts, one after another."""
        value = self.node.optional(position)
        if value is None:
            return Tensor.filled(0, self.dtype, self.shape)
        tensor, size = self.lowering.stored(self.lowering.read(value)), self.shape[axes[-1]]
        return self.spread(tensor.narrowed(tensor.rank - 1, part * size, size), axes)

    def weights(self, position: int) -> Tensor | Array:
        known = self.lowering.constant(self.node.input(position))
        return self.lowering.read(self.node.input(position)) if known is None else known

    def lengths(self) -> Tensor:
        steps = Tensor.counting(self.shape, None, self.shape[TIME])
        if self.node.optional(_LENGTHS) is None:
            return steps
        lengths = self.read(_LENGTHS, [BATCH]).to(INT64)
        failure = self.lowering.failure(self.node, "sequence_lens must lie between 0 and the number of steps")
        return lengths.checked((lengths < 0) | (steps < lengths), failure)

    def projected(self, tile: Tile, gates: int) -> list[Tensor]:
        """The input's share of each gate."""
        lowering, (directions, _, _, hidden) = self.lowering, self.shape
        x = lowering.stored(lowering.read(self.node.input(_X)), 2)
        *rows, depth = x.shape
        right = arranged(lowering, self.weights(_W), [1, directions * gates * hidden, depth], [0, 2, 1])
        sums = multiply(lowering, tile, x.split([*rows, 1, depth]), right, 0, range(3))
        sums = sums.reindexed(
            [*rows, directions, gates * hidden], [[(0, 1)], [(1, 1)], [(2, gates * hidden)], [(2, 1)]]
        )
        axes = (*self.input_axes, DIRECTION, UNIT)
        return [self.spread(sums.narrowed(3, gate * hidden, hidden), axes) for gate in range(gates)]


@lowers(*CELLS, fusible=False)
def recurrent(lowering: CpuLowering, node: Node) -> list[Tensor] | None:
    if not is_computable(lowering.read(node.input(_X))):
        return None
    cell, operands, attributes = CELLS[node.op], _Operands(lowering, node), node.attributes
    tile, (directions, _, _, hidden) = float_tile(lowering.target, operands.dtype), operands.shape
    weights = arranged(lowering, operands.weights(_R), [directions, cell.gates, 1, hidden, hidden], [0, 1, 2, 4, 3])

    biases = [operands.read(_BIAS, (DIRECTION, UNIT), part) for part in range(2 * cell.gates)]
    recalled_bias = biases.pop() if attributes.get("linear_before_reset") else None
    projected = operands.projected(tile, cell.gates)
    for part, bias in enumerate(biases if node.optional(_BIAS) else ()):
        projected[part % cell.gates] += bias
    peepholes = range(3 if node.optional(_PEEPHOLES) else 0)

    sequence = lowering.allocate(operands.dtype, operands.sizes(operands.sequence_axes))
    finals = [lowering.allocate(operands.dtype, operands.sizes(operands.state_axes)) for _ in range(cell.states)]
    tile = tile.for_weights(weights.dtype)
    panels, batch = packed(lowering, tile, weights, 2), operands.shape[BATCH]
    memory = lowering.allocate(tile.sums, [directions, batch, cell.gates + 2, panels.shape[2] * tile.columns])
    team_words = None
    if size_hint(panels.size // directions) * panels.dtype.itemsize >= 2 * LEAST_SHARE_BYTES:
        team_words = lowering.allocate(INT64, [directions, minimum(batch, MAX_TEAM_BATCH), team.WORDS])
        lowering.assign(team_words, Tensor.filled(0, INT64, team_words.shape))
    job = Recurrent(
        op=node.op,
        micro_kernel=tile,
        weights=panels,
        projected=projected,
        lengths=operands.lengths(),
        initial=[operands.read(_INITIAL + state, operands.state_axes) for state in range(cell.states)],
        sequence=operands.spread(sequence, operands.sequence_axes),
        finals=[operands.spread(final, operands.state_axes) for final in finals],
        activations=cell_activations(cell, **attributes),
        reverse=attributes["direction"] == "reverse",
        clip=attributes["clip"],
        peepholes=[operands.read(_PEEPHOLES, (DIRECTION, UNIT), part) for part in peepholes],
        input_forget=bool(attributes.get("input_forget")),
        recalled_bias=recalled_bias,
        memory=memory,
        team_words=team_words,
    )
    lowering.add(job)
    return [sequence, *finals]
