"""RNN, GRU and LSTM, after the input's share of every gate has been worked out for all steps.

    for each direction and strip of the batch:   # one task
        for each step:
            multiply the strip's states by the recurrent weights
            work out the gates and the next states

A sequence that has ended keeps its state and gives zeros. Large weights are divided among a team of tasks, each of
which keeps its share in its own cache.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from onnxjit.codegen import maths
from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import I64, U8, Index, Vector, fma, where
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel, dot, vector_widths
from onnxjit.compiler.cpu.kernels import team
from onnxjit.compiler.cpu.kernels.tiles import Tile
from onnxjit.compiler.cpu.schedule import Range, Schedule, TiledJob
from onnxjit.compiler.loops.jobs import accumulator, assignment, buffer_of
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim, ceil_div, is_at_most, maximum, minimum
from onnxjit.ops.recurrent import Activation
from onnxjit.providers.interface import Buffer

DIRECTION, BATCH, TIME, UNIT = range(4)
# A lone row is multiplied by this many panels at once, or it would wait on its own sums.
_GROUP = 4
# A smaller share of the weights is over before the states have reached another core.
LEAST_SHARE_BYTES = 256 << 10
# With more sequences, the strips alone keep the threads busy.
MAX_TEAM_BATCH = 64

_ACTIVATIONS: dict[str, Callable[..., Vector]] = {
    "relu": lambda x: x.at_least(0.0),
    "tanh": maths.tanh,
    "sigmoid": maths.sigmoid,
    "affine": fma,
    "leakyrelu": lambda x, alpha: where(x < 0.0, x * alpha, x),
    "thresholdedrelu": lambda x, alpha: where(x > alpha, x, 0.0),
    "scaledtanh": lambda x, alpha, beta: maths.tanh(x * beta) * alpha,
    "hardsigmoid": lambda x, alpha, beta: fma(x, alpha, beta).clamp(0.0, 1.0),
    "elu": lambda x, alpha: where(x < 0.0, maths.library("expm1", x) * alpha, x),
    "softsign": lambda x: x / (abs(x) + 1.0),
    "softplus": lambda x: x.at_least(0.0) + maths.log1p(maths.exp(-abs(x))),
}


@dataclass(eq=False)
class Recurrent(TiledJob):
    """Tensors range over [direction, batch, time, unit], and are broadcast along what they do not vary with."""

    op: str
    micro_kernel: Tile
    weights: Tensor  # but this is [direction, gate, panel, ...], packed and dense
    projected: list[Tensor]  # for each gate, with the biases
    lengths: Tensor  # checked
    initial: list[Tensor]  # for each state
    sequence: Tensor  # in memory, like `finals`
    finals: list[Tensor]
    activations: list[list[Activation]]  # for each direction
    reverse: bool
    clip: float | None
    peepholes: list[Tensor]  # an LSTM's three, or none
    input_forget: bool
    recalled_bias: Tensor | None  # for a GRU that resets after the product
    memory: Tensor  # [direction, batch, plane, the units of whole panels], dense
    team_words: Tensor | None  # [direction, a strip's first sequence, a team's words], dense and zero

    def inputs(self) -> list[Tensor]:
        optional = filter(None, [self.recalled_bias, self.team_words])
        return [self.weights, self.lengths, *self.projected, *self.initial, *self.peepholes, *optional]

    def writes(self) -> list[Buffer]:
        return [buffer_of(result) for result in (self.sequence, *self.finals, self.memory)]

    def multiply_adds(self) -> Dim:
        return self.sequence.size * self.sequence.shape[UNIT] * len(self.projected)

    def scheduled(self, target: Target, threads: Dim) -> Self:
        directions, batch = len(self.activations), self.sequence.shape[BATCH]
        rows = self.micro_kernel.rows
        members: Dim = 1
        if self.team_words:
            spare = threads // maximum(directions * ceil_div(batch, rows), 1) * is_at_most(batch, MAX_TEAM_BATCH)
            shares = self.weights.size * self.weights.dtype.itemsize // (directions * LEAST_SHARE_BYTES)
            members = maximum(minimum(minimum(spare, shares), team.MAX_MEMBERS), 1)
        # Each strip reads all the weights, so strips are as high as a tile, short of leaving a thread idle.
        height = maximum(minimum(ceil_div(batch * directions * members, threads), rows), 1)
        widths = vector_widths(self.sequence.shape[UNIT], self.micro_kernel.lanes, self.micro_kernel.lanes)
        return replace(self, schedule=Schedule((directions, batch, members), (height, 1), widths=widths))

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        (direction, _), sequences, _ = ranges
        strip = _Strip(self, k, direction, sequences.start, k.index(sequences.size))
        if strip.team:
            with k.when(~strip.team.is_leader):
                strip.follow(strip.team)
                k.leave()  # a task has one tile
        if self.activations[0] == self.activations[-1]:
            strip.run(self.activations[0])
        else:
            for index, activations in enumerate(self.activations):
                with k.when(direction == index):
                    strip.run(activations)
        if strip.team:
            strip.team.end()


class _Units(NamedTuple):
    """A vector of neighbouring units of one sequence, at one step."""

    place: Evaluator
    offset: Vector  # in a plane of the strip's memory
    lanes: int
    time: Vector
    length: Vector

    def of(self, tensor: Tensor) -> Vector:
        return self.place.value(tensor.term).splat(self.lanes)

    def load(self, plane: Pointer) -> Vector:
        return plane.load(self.offset, self.lanes)

    def write(self, result: Tensor, value: Vector) -> None:
        self.place.at({}).with_accumulator(value).run(assignment(result, accumulator(result)).term)


class _Strip:
    """Its memory has a row for each sequence, and in each row a plane for each gate's sums and each state."""

    def __init__(self, job: Recurrent, k: CpuKernel, direction: Vector, first: Vector, height: Vector) -> None:
        self.job, self.k, self.direction, self.first, self.height = job, k, direction, first, height
        tile, gates, hidden = job.micro_kernel, len(job.projected), job.sequence.shape[UNIT]
        self.hidden, self.panels = k.size(hidden), k.size(job.weights.shape[2])
        self.weights = k.start_of(job.weights) + direction * k.strides_of(job.weights)[0]
        plane_count, plane_size = gates + 2, job.memory.shape[-1]
        memory = k.start_of(job.memory) + dot([direction, first], k.strides_of(job.memory))
        # The second state is an LSTM's cell, or a GRU's first state after the reset.
        *self.sums, self.state, self.second = (memory + plane * k.size(plane_size) for plane in range(plane_count))
        self.row_stride = k.size(plane_count * plane_size)
        self.row_offsets, self.only_tap = k.stack(I64, tile.rows), k.stack(I64, 1)
        self.only_tap[0] = 0
        for row in range(tile.rows):
            self.row_offsets[row] = row * self.row_stride
        # The products of one step: which states are multiplied, for which gates.
        self.products = [(self.state, range(gates))]
        if job.op == "GRU" and job.recalled_bias is None:
            self.products = [(self.state, range(2)), (self.second, range(2, 3))]
        self.team = None
        if job.team_words:
            # A bad length must fail every member now, or the others would wait for a leader that has left.
            for sequence in k.range(first, first + height):
                Evaluator(k).at({BATCH: sequence}).value(job.lengths.term)
            words = k.start_of(job.team_words) + dot([direction, first], k.strides_of(job.team_words))
            self.team = team.Team(k, words, k.argument(job.schedule.domain[-1]))

    def follow(self, members: team.Team) -> None:
        for number, share in members.follow():
            for position, (states, gates) in enumerate(self.products):
                with self.k.when(number % len(self.products) == position):
                    self._multiply_share(states, gates, number // len(self.products), share, members.size)

    def run(self, activations: Sequence[Activation]) -> None:
        job, k = self.job, self.k
        states, steps = (self.state, self.second), k.argument(job.sequence.shape[TIME])
        for units in self._units(k.constant(0)):
            for state, initial in zip(states, job.initial, strict=False):
                state[units.offset] = where(units.length > 0, units.of(initial), 0.0)
        cells: dict[str, Callable[..., None]] = {"RNN": self._rnn_step, "GRU": self._gru_step, "LSTM": self._lstm_step}
        for step in k.range(steps):
            cells[job.op](where(self.direction + int(job.reverse) > 0, steps - 1 - step, step), *activations)
        for units in self._units(k.constant(0)):
            for state, final in zip(states, job.finals, strict=False):
                units.write(final, units.load(state))

    def _rnn_step(self, time: Vector, activation: Activation) -> None:
        self._multiply(0, time)
        for units in self._units(time):
            self._emit(units, self._clipped(activation, self._total(units, 0)))

    def _gru_step(self, time: Vector, gate: Activation, activation: Activation) -> None:
        recalled_bias = self.job.recalled_bias
        self._multiply(0, time)
        if recalled_bias is None:
            for units in self._units(time):
                self.second[units.offset] = self._clipped(gate, self._total(units, 1)) * units.load(self.state)
            self._multiply(1, time)
        for units in self._units(time):
            recalled = units.load(self.sums[2])
            if recalled_bias is not None:
                recalled = self._clipped(gate, self._total(units, 1)) * (recalled + units.of(recalled_bias))
            candidate = self._clipped(activation, units.of(self.job.projected[2]) + recalled)
            update = self._clipped(gate, self._total(units, 0))
            self._emit(units, fma(1.0 - update, candidate, update * units.load(self.state)))

    def _lstm_step(self, time: Vector, gate: Activation, activation: Activation, exposure: Activation) -> None:
        def opened(units: _Units, number: int, cell: Vector) -> Vector:
            total, peepholes = self._total(units, number), self.job.peepholes
            return self._clipped(gate, fma(units.of(peepholes[number]), cell, total) if peepholes else total)

        self._multiply(0, time)
        for units in self._units(time):
            before = units.load(self.second)
            admit = opened(units, 0, before)
            retain = 1.0 - admit if self.job.input_forget else opened(units, 2, before)
            cell = fma(retain, before, admit * self._clipped(activation, self._total(units, 3)))
            self.second[units.offset] = where(units.time < units.length, cell, before)
            self._emit(units, opened(units, 1, cell) * _activate(exposure, cell))

    def _units(self, time: Vector) -> Iterator[_Units]:
        k = self.k
        for row in k.range(self.height):
            place = Evaluator(k).at({DIRECTION: self.direction, BATCH: self.first + row, TIME: time})
            length = place.value(self.job.lengths.term)
            for unit, width in k.strips(0, self.hidden, self.job.schedule.widths):
                yield _Units(place.at({UNIT: unit}, width), row * self.row_stride + unit, width, time, length)

    def _total(self, units: _Units, gate: int) -> Vector:
        return units.of(self.job.projected[gate]) + units.load(self.sums[gate])

    def _clipped(self, activation: Activation, x: Vector) -> Vector:
        clip = self.job.clip
        return _activate(activation, x if clip is None else x.clamp(-clip, clip))

    def _emit(self, units: _Units, state: Vector) -> None:
        is_running = units.time < units.length
        self.state[units.offset] = where(is_running, state, units.load(self.state))
        units.write(self.job.sequence, where(is_running, state, 0.0))

    def _multiply(self, number: int, time: Vector) -> None:
        for share in self.team.lead_round() if self.team else [0]:
            self._multiply_share(*self.products[number], time, share, self.team.size if self.team else 1)

    def _multiply_share(self, states: Pointer, gates: range, time: Vector, share: Index, shares: Index) -> None:
        k, tile = self.k, self.job.micro_kernel
        panels: Index = self.panels * len(gates)
        groups = k.index((panels + (_GROUP - 1)) // _GROUP)
        first, end = groups * share // shares, groups * (share + 1) // shares
        for turn in k.range(first, end):
            # Going to and fro, a step begins with the weights that the step before left in the cache.
            skipped = where(time & 1 == 0, turn, first + end - 1 - turn) * _GROUP
            count, column = (panels - skipped).at_most(_GROUP), (skipped + self.panels * gates.start) * tile.columns
            right, sums = self.weights + column * self.hidden, self.sums[0] + column
            is_lone = (self.height == 1) & (count == _GROUP)
            with k.when(is_lone):
                k.call(_lone_row(tile), states, self.hidden, right, sums)
            with k.when(~is_lone):
                left = states, self.row_offsets, self.only_tap, 1, self.hidden
                k.call(tile.routine(), self.height, *left, right, count, sums, self.row_stride, right.view(U8), 0)


def _activate(activation: Activation, x: Vector) -> Vector:
    return _ACTIVATIONS[activation.name](x, *activation.parameters)


@functools.cache
def _lone_row(tile: Tile) -> Routine:
    """One row times a group of panels. Each sum is taken in the same order as in a tile."""
    f = Function("lone_row", tile.target)
    row, depth = f.pointer_parameter(tile.left), f.parameter()
    right, result = f.pointer_parameter(tile.right), f.pointer_parameter(tile.sums)
    sums = tile.zeros(f, _GROUP)
    panels = [right + depth * (number * tile.columns) for number in range(_GROUP)]
    for step in f.range(depth):
        for totals, panel in zip(sums, panels, strict=True):
            tile.step([totals], [row + step], panel + step * tile.columns)
    for number, total in enumerate(total for totals in sums for total in totals):
        result[number * tile.lanes] = total.value
    return f.finish()
