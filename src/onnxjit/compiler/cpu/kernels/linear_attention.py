"""Linear attention: a state of [key size, value size] for each head, which every token updates and then reads.

    for each sequence, head and strip of the state's columns:    # one tile
        for each token:
            for each row of the strip:
                add the token's update, and read the row for its query
                decay the row for the next token, and read it for that token's key

Columns never mix, even in the delta rule. So a strip stays in the first-level cache for a whole sequence, and one
sweep serves the end of one token and the beginning of the next.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import F32, Index, Vector, fma
from onnxjit.compiler.cpu.kernel import CpuKernel, dot
from onnxjit.compiler.cpu.kernels.transposition import transpose_block
from onnxjit.compiler.cpu.schedule import TASK_WORK, Range, Schedule, TiledJob
from onnxjit.compiler.loops.jobs import buffer_of
from onnxjit.compiler.loops.tensor import Tensor, index_of
from onnxjit.compiler.loops.terms import is_static
from onnxjit.graph.dims import Dim, maximum, same
from onnxjit.providers.interface import Buffer, Failure

# A sweep keeps an update and two sums in registers for each.
_STRIP_VECTORS = 4
# One token is bound by memory, which rewards strips twice as wide. Targets this wide have the registers for them.
_LANES_OF_WIDE_STRIPS = 16
_PASSES = 4  # multiply-adds for each element of the state and each token


class Offsets(NamedTuple):
    """Sequences that lie end to end in a batch of one."""

    bounds: Tensor  # dense int64, one more than there are sequences
    failure: Failure


@dataclass(eq=False)
class LinearAttention(TiledJob):
    """All tensors are float32 in memory. Those of tokens begin with [batch, time, heads] and end contiguous."""

    queries: Tensor  # [readers of one state, key size]
    keys: Tensor  # [key size]
    values: Tensor  # [value size]
    gates: Tensor | None  # [1 or the key size]: factors for the state's rows
    rates: Tensor | None  # [1]: the delta rule's beta
    past: Tensor | None  # [sequences, heads, key size, value size], contiguous along either of the last two
    result: Tensor  # [readers, value size]
    present: Tensor  # like the past
    history: Tensor | None  # [key size, value size] after each token
    offsets: Offsets | None
    scale: float
    # How many neighbouring states share one head of queries and of keys.
    sharing: tuple[int, int]

    def inputs(self) -> list[Tensor]:
        optional = self.gates, self.rates, self.past, self.offsets.bounds if self.offsets else None
        return [self.queries, self.keys, self.values, *filter(None, optional)]

    def writes(self) -> list[Buffer]:
        return [buffer_of(x) for x in (self.result, self.present, self.history) if x]

    def overwrites(self) -> tuple[Buffer, Buffer] | None:
        if self.past is None or index_of(self.past) is not index_of(self.present):
            return None
        past, present = buffer_of(self.past), buffer_of(self.present)
        is_read_once = [*map(buffer_of, self.inputs())].count(past) == 1
        return (past, present) if is_read_once and same(past.size, present.size) else None

    def multiply_adds(self) -> Dim:
        return (self.result.size + (_PASSES - 1) * self.values.size) * self.keys.shape[-1]

    def work(self) -> Dim:
        return self.multiply_adds() + self.present.size

    def scheduled(self, target: Target, threads: Dim) -> Self:
        *states, key_size, value_size = self.present.shape
        width = _STRIP_VECTORS * target.lanes * (2 if target.lanes >= _LANES_OF_WIDE_STRIPS else 1)
        tile_work = _PASSES * key_size * width * self.values.shape[1]
        per_task = maximum(TASK_WORK // maximum(tile_work, 1), 1)
        return replace(self, schedule=Schedule((*states, value_size), (width,), per_task, (width,)))

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        sequence, head, columns = ranges
        entry, (start, stop) = self._tokens(k, sequence.start)
        (widest,), usual = self.schedule.widths, _STRIP_VECTORS * k.target.lanes
        state, memory = [sequence.start, head.start], k.scratch(F32, self.keys.shape[-1] * widest)

        def strips(width: int) -> Iterator[_Strip]:
            widths = _covering(self.values.shape[-1], width, k.target.lanes)
            for column, lanes in k.strips(columns.start, columns.stop, widths):
                yield _Strip(self, k, entry, head.start, column, lanes, memory)

        if self.history or not is_static(self.queries.shape[3], 1):
            for strip in strips(usual):
                strip.run_in_turn(state, start, stop)
            return
        with k.when(stop - start == 1):
            for strip in strips(widest):
                strip.run_one(state, start)
        with k.when(stop - start != 1):
            for strip in strips(usual):
                strip.run_overlapped(state, start, stop)

    def _tokens(self, k: CpuKernel, sequence: Vector) -> tuple[Index, tuple[Vector, Vector]]:
        """A sequence's batch entry, and where it starts and stops."""
        length = k.argument(self.values.shape[1])
        if self.offsets is None:
            return sequence, (k.constant(0), length)
        bounds = k.start_of(self.offsets.bounds)
        start, stop, end = bounds[sequence], bounds[sequence + 1], bounds[k.argument(self.present.shape[0])]
        is_bad = (start < 0) | (stop < start) | (stop > length) | (bounds[0] != 0) | (end != length)
        k.require(self.offsets.failure, is_bad)
        return 0, (start, stop)


def _covering(size: Dim, widest: int, lanes: int) -> list[int]:
    """The powers of two that a size is cut into."""
    if not isinstance(size, int):
        return [widest, lanes, 1]
    rest = size % widest
    narrower = [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]
    return [widest, *narrower] if size >= widest else narrower


class _Rows(NamedTuple):
    """Where the rows of a strip lie."""

    first: Pointer
    stride: Index


class _Strip:
    """Some columns of one state."""

    def __init__(
        self, job: LinearAttention, k: CpuKernel, entry: Index, head: Vector, column: Vector, lanes: int, rows: Pointer
    ) -> None:
        self._job, self._k, self._entry, self._head = job, k, entry, head
        self._column, self._lanes, self._scratch = column, lanes, _Rows(rows, lanes)
        self._row_count = k.size(job.keys.shape[-1])
        self._query_head, self._key_head = (head // sharing for sharing in job.sharing)

    def _at(self, tensor: Tensor, *coordinates: Index) -> Pointer:
        return self._k.start_of(tensor) + dot(coordinates, self._k.strides_of(tensor))

    def _past(self, state: Sequence[Index]) -> _Rows:
        k, past, lanes, scratch = self._k, self._job.past, self._lanes, self._scratch
        if past is None:
            for row in k.range(self._row_count):
                scratch.first[row * lanes] = k.constant(0, F32, lanes)
            return scratch
        corner, (*_, row_stride, column_stride) = self._at(past, *state, 0, self._column), k.strides_of(past)
        if _is_by_rows(past):
            return _Rows(corner, row_stride)
        k.call(transpose_block(k.target, F32), corner, column_stride, lanes, self._row_count, *scratch)
        return scratch

    @contextlib.contextmanager
    def _writing(self, states: Tensor, state: Sequence[Index]) -> Iterator[_Rows]:
        """Where to put rows, so that they end up in `states`."""
        k = self._k
        corner, (*_, row_stride, column_stride) = self._at(states, *state, 0, self._column), k.strides_of(states)
        if _is_by_rows(states):
            yield _Rows(corner, row_stride)
        else:
            yield self._scratch
            k.call(transpose_block(k.target, F32), *self._scratch, self._row_count, self._lanes, corner, column_stride)

    def run_one(self, state: Sequence[Index], time: Vector) -> None:
        """Decaying the rows twice is cheaper than keeping them."""
        past = self._past(state)
        with self._writing(self._job.present, state) as present:
            update = self._update(time, self._sweep(past, None, beginning=time))
            self._sweep(past, present, time, update, is_decayed=False)

    def run_overlapped(self, state: Sequence[Index], start: Vector, stop: Vector) -> None:
        k, past, scratch = self._k, self._past(state), self._scratch
        with self._writing(self._job.present, state) as present:
            with k.when(start == stop):
                self._sweep(past, present)
            with k.when(start < stop):
                recalled = k.variable(self._sweep(past, scratch, beginning=start))
                for time in k.range(start, stop - 1):
                    update = self._update(time, recalled.value)
                    recalled.value = self._sweep(scratch, scratch, time, update, beginning=time + 1)
                self._sweep(scratch, present, stop - 1, self._update(stop - 1, recalled.value))

    def run_in_turn(self, state: Sequence[Index], start: Vector, stop: Vector) -> None:
        """For when the state after each token is needed again."""
        k, job, scratch = self._k, self._job, self._scratch
        self._sweep(self._past(state), scratch)
        for time in k.range(start, stop):
            self._sweep(scratch, scratch, time, self._update(time, self._sweep(scratch, scratch, beginning=time)))
            for reader in k.range(1, k.size(job.queries.shape[3])):
                self._sweep(scratch, scratch, time, reader=reader)
            if job.history:
                with self._writing(job.history, [self._entry, time, self._head]) as history:
                    self._sweep(scratch, history)
        with self._writing(job.present, state) as present:
            self._sweep(scratch, present)

    def _update(self, time: Vector, recalled: Vector) -> Vector:
        """What is added to each row, in proportion to the key. The delta rule adds only what the state gets wrong."""
        job = self._job
        value = self._at(job.values, self._entry, time, self._head).load(self._column, self._lanes)
        return (value - recalled) * self._at(job.rates, self._entry, time, self._head)[0] if job.rates else value

    def _decay(self, time: Vector) -> Callable[[Vector], Vector] | None:
        """Gives the factor for each row."""
        if self._job.gates is None:
            return None
        gates = self._at(self._job.gates, self._entry, time, self._head)
        if not is_static(self._job.gates.shape[-1], 1):
            return gates.load
        gate = gates[0]
        return lambda _: gate

    def _sweep(
        self,
        source: _Rows,
        target: _Rows | None,
        ending: Vector | None = None,
        update: Vector | None = None,
        *,
        is_decayed: bool = True,
        reader: Index = 0,
        beginning: Vector | None = None,
    ) -> Vector:
        """Do the last steps of one token and the first of another. Gives what the state recalls for the latter."""
        k, job, lanes, entry = self._k, self._job, self._lanes, self._entry
        read, recalled = (k.variable(k.constant(0, F32, lanes)) for _ in range(2))
        query = key = decay = next_decay = next_key = None
        if ending is not None:
            query = self._at(job.queries, entry, ending, self._query_head, reader)
            key = self._at(job.keys, entry, ending, self._key_head)
            decay = None if is_decayed else self._decay(ending)
        if beginning is not None:
            next_decay = self._decay(beginning)
            next_key = self._at(job.keys, entry, beginning, self._key_head) if job.rates else None

        for row in k.range(self._row_count):
            state = loaded = source.first.load(row * source.stride, lanes)
            if decay:
                state *= decay(row)
            if key and update is not None:
                state = fma(update, key[row], state)
            if query:
                read.value = fma(state, query[row], read.value)
            if next_decay:
                state *= next_decay(row)
            if next_key:
                recalled.value = fma(state, next_key[row], recalled.value)
            if target and (state is not loaded or target is not source):
                target.first[row * target.stride] = state
        if ending is not None:
            self._at(job.result, entry, ending, self._head, reader)[self._column] = read.value * job.scale
        return recalled.value


def _is_by_rows(states: Tensor) -> bool:
    return is_static(index_of(states).strides[-1], 1) or is_static(states.shape[-1], 1)
