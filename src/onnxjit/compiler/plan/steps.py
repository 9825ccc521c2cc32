"""The generated code of the entry point, and of each kind of step but a kernel's launch.

Every plan uses the same few routines. What a step does in particular is in its operands. A record declares them for
the planner, which writes numbers, and for the routine, which reads vectors. One or two are only listed in a docstring.
A slot holds one reference to its descriptor, which a step either passes on or releases.
"""

import functools
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import I32, I64, U8, Index, Vector, where
from onnxjit.compiler.plan.allocator import acquire, is_changeable, release, reserve
from onnxjit.graph import dtypes
from onnxjit.runtime import layout
from onnxjit.runtime.layout import Board, Descriptor, Frame, Pool, Row, Run, Site, Status
from onnxjit.runtime.plan import Destination

# The entry point returns after this many operations for each thread, about a fifth of a second, so that Ctrl-C and
# `terminate` are noticed. A task or an iteration that has few or none counts as the least work.
WORK_BETWEEN_PAUSES = 1 << 32
LEAST_WORK = 1 << 18

Number = TypeVar("Number", int, Vector)


class Here(NamedTuple):
    """What a step's routine gets."""

    f: Function
    run: Pointer
    frame: Pointer
    row: Pointer

    def operand(self, position: Index) -> Vector:
        return self.row.pointer(Row.OPERANDS, I32)[position].to(I64)

    def operands(self, count: int, first: Index = 0) -> list[Vector]:
        return [self.operand(first + offset) for offset in range(count)]

    def descriptor(self, slot: Vector) -> Pointer:
        return self.frame.pointer(slot, I64)

    def count_work(self, work: Index) -> None:
        self.run[Run.WORK] += work

    def pause_if_due(self) -> None:
        with self.f.when(self.run[Run.WORK] > self.frame[Frame.THREADS] * WORK_BETWEEN_PAUSES, rarely=True):
            self.run[Run.WORK] = 0
            self.f.leave(Status.PAUSED)


StepKind = Callable[[Target], Routine]


def step(write: Callable[[Here], None]) -> StepKind:
    @functools.cache
    def routine(target: Target) -> Routine:
        f = Function(write.__name__, target)
        write(Here(f, *(f.pointer_parameter(I64) for _ in range(3))))
        return f.finish()

    return routine


@functools.cache
def entry(target: Target) -> Routine:
    """Start a run, or go on with it."""
    f = Function("entry", target)
    run = f.pointer_parameter(I64)
    with f.when(run[Run.FRAME] == 0):
        run[Run.WORK] = 0
        site, arguments = run.pointer(Run.SITE, I64), run.pointer(Run.ARGUMENTS, I64)
        f.call(_entering(target), run, site, arguments, 0, run[Run.RESULTS], run[Run.OFFERS], may_fail=True)
    with f.forever() as leave_if:
        frame = run.pointer(Run.FRAME, I64)
        row = frame.pointer(Frame.STEPS, I64) + frame[Frame.NEXT_STEP] * Row.SIZE
        frame[Frame.NEXT_STEP] += 1
        status = f.call_through(row.pointer(Row.ROUTINE, U8), run, frame, row)
        leave_if(status != Status.GO_ON)
    with f.when(run[Run.BOARD] != 0):
        (run.pointer(Run.POOL, I64) + Pool.CALLERS).fetch_add(-1)
        (run.pointer(Run.BOARD, I64) + Board.IS_TAKEN).atomic_store(0)
        run[Run.BOARD] = 0
    f.leave(status)
    return f.finish()


# Calls


@functools.cache
def _entering(target: Target) -> Routine:
    """Make the first frame of a site that accepts the arguments the running one. It takes over their references."""
    f = Function("enter", target)
    run, site, arguments = (f.pointer_parameter(I64) for _ in range(3))
    caller, results, offers = (f.parameter() for _ in range(3))

    site[Site.LATEST] = site[Site.FIRST]
    with f.forever() as leave_if:
        f.fail_if(site[Site.LATEST] == 0, Status.MISSED)
        candidate = site.pointer(Site.LATEST, I64)
        leave_if(f.call_through(candidate.pointer(Frame.BINDER, U8), candidate, arguments) == 0)
        site[Site.LATEST] = candidate[Frame.SIBLING]
    frame = site.pointer(Site.LATEST, I64)

    arena = frame.pointer(Frame.ARENA_OWNER, I64)
    needed = frame[Frame.ARENA_BYTES] + frame[Frame.THREADS] * frame[Frame.SCRATCH_BYTES]
    arena[Descriptor.PEAK] = arena[Descriptor.PEAK].at_least(needed)
    # Untouched pages cost nothing, and the slack spares a growing input a new block on every run.
    reserve(run, arena, where(needed > arena[Descriptor.CAPACITY], needed + (needed >> 2), needed))
    run[Run.HAS_LARGE_ARENA] |= (arena[Descriptor.CAPACITY] > layout.LARGE_ARENA_BYTES).to(I64)
    frame[Frame.ARENA], frame[Frame.SCRATCH] = arena[Descriptor.DATA], arena[Descriptor.DATA] + frame[Frame.ARENA_BYTES]

    for position in f.range(frame[Frame.INPUTS]):
        frame[position + Frame.SIZE] = arguments[position]
    frame[Frame.NEXT_STEP], frame[Frame.CALLER] = 0, caller
    frame[Frame.RESULTS], frame[Frame.OFFERS] = results, offers
    run.store_pointer(Run.FRAME, frame)
    return f.finish()


def _offer(here: Here, output: Vector) -> Vector:
    """The descriptor that is offered for one of the program's outputs, or null."""
    offer = here.f.variable(0)
    with here.f.when((output != Destination.NONE) & (here.frame[Frame.OFFERS] != 0)):
        offer.value = here.frame.pointer(Frame.OFFERS, I64)[output]
    return offer.value


class Call(NamedTuple, Generic[Number]):
    """For each offer, the output of this program that the result becomes follows."""

    site: Number
    arguments: Number  # the first word of each of these three arrays
    results: Number
    offers: Number
    offer_count: Number  # that of the results, or 0


@step
def call(here: Here) -> None:
    f, run, frame, _ = here
    its = Call(*here.operands(len(Call._fields)))
    for position in f.range(its.offer_count):
        frame[its.offers + position] = _offer(here, here.operand(position + len(its)))
    offers = where(its.offer_count > 0, (frame + its.offers).address(), 0)
    callee = frame + its.site, frame + its.arguments, frame.address(), (frame + its.results).address(), offers
    f.call(_entering(f.target), run, *callee, may_fail=True)


@step
def tail_call(here: Here) -> None:
    """site, arguments"""
    f, run, frame, _ = here
    site, arguments = here.operands(2)
    inherited = frame[Frame.CALLER], frame[Frame.RESULTS], frame[Frame.OFFERS]
    f.call(_entering(f.target), run, frame + site, frame + arguments, *inherited, may_fail=True)


@step
def finish(here: Here) -> None:
    """the first of the results, their count"""
    f, run, frame, _ = here
    first, count = here.operands(2)
    for position in f.range(count):
        frame.pointer(Frame.RESULTS, I64)[position] = frame[first + position]
    run[Run.FRAME] = frame[Frame.CALLER]
    f.leave(where(frame[Frame.CALLER] == 0, f.constant(Status.DONE), Status.GO_ON))


@step
def python(here: Here) -> None:
    here.f.leave(Status.NEEDS_PYTHON)


# Values


class Transfer(IntEnum):
    MOVE = 0
    SHARE = 1
    RELEASE = 2  # which has no target


@step
def transfer(here: Here) -> None:
    """a count, and that many of: a `Transfer`, the source, the target"""
    f, run, frame, _ = here
    for number in f.range(here.operand(0)):
        kind, source, target = here.operands(3, number * 3 + 1)
        with f.when(kind == Transfer.RELEASE):
            release(run, here.descriptor(source))
        with f.when(kind != Transfer.RELEASE):
            frame[target] = frame[source]
        with f.when(kind == Transfer.SHARE):
            here.descriptor(source)[Descriptor.REFERENCES] += 1


class Allocate(NamedTuple, Generic[Number]):
    """The words that hold the sizes follow."""

    slot: Number
    address: Number  # the word by which kernels find the data
    element_type: Number
    item_bytes: Number
    fixed_axes: Number  # a word, as is the next
    byte_count: Number
    output: Number  # which of the program's it is, or `Destination.NONE`
    donor: Number  # 0, or a slot that is about to be copied here, or updated, and is not read again
    rank: Number


@step
def allocate(here: Here) -> None:
    """Take the buffer on offer, or else the donor's memory, or else new memory."""
    f, run, frame, _ = here
    its = Allocate(*here.operands(len(Allocate._fields)))
    _use_offer(here, its)
    with f.when(frame[its.slot] == 0):
        _reuse_donor(here, its)
        with f.when(frame[its.slot] == 0):
            acquire(run, frame[its.byte_count], frame + its.slot)
        _describe(here, its)
    result = here.descriptor(its.slot)
    result[Descriptor.FIXED_AXES], frame[its.address] = frame[its.fixed_axes], result[Descriptor.DATA]


def _sizes(here: Here, its: Allocate[Vector]) -> Iterator[tuple[Vector, Vector]]:
    """A loop over a descriptor's words for sizes, with what each should hold."""
    for axis in here.f.range(its.rank):
        yield axis + Descriptor.SHAPE, here.frame[here.operand(axis + len(its))]


def _use_offer(here: Here, its: Allocate[Vector]) -> None:
    """Put the offer in the slot if it fits, and if it is an input only if that dies here. Otherwise put null there."""
    f, frame = here.f, here.frame
    frame[its.slot] = _offer(here, its.output)
    with f.when(frame[its.slot] != 0):
        offer = here.descriptor(its.slot)
        fits = f.variable((offer[Descriptor.TYPE] == its.element_type) & (offer[Descriptor.RANK] == its.rank))
        for word, size in _sizes(here, its):
            fits.value &= offer[word] == size
        is_safe = f.variable(offer[Descriptor.INPUT] == 0)
        with f.when(its.donor != 0):
            # By identity: another descriptor of the same memory, as NumPy may return, has a count of its own.
            is_last_reader = here.descriptor(its.donor)[Descriptor.REFERENCES] == layout.PYTHON_AND_ONE_SLOT
            is_safe.value |= (frame[its.donor] == offer[Descriptor.INPUT]) & is_last_reader
        with f.when(~(fits.value & is_safe.value)):
            frame[its.slot] = 0


def _reuse_donor(here: Here, its: Allocate[Vector]) -> None:
    """Put the donor in the slot, if nothing else can see it change."""
    with here.f.when(its.donor != 0), here.f.when(is_changeable(here.descriptor(its.donor))):
        here.frame[its.slot] = here.frame[its.donor]
        here.descriptor(its.slot)[Descriptor.REFERENCES] += 1


def _describe(here: Here, its: Allocate[Vector]) -> None:
    result = here.descriptor(its.slot)
    result[Descriptor.TYPE], result[Descriptor.ITEM_BYTES] = its.element_type, its.item_bytes
    result[Descriptor.RANK] = its.rank
    for word, size in _sizes(here, its):
        result[word] = size


@step
def skip_if_equal(here: Here) -> None:
    """two words"""
    first, second = here.operands(2)
    here.frame[Frame.NEXT_STEP] += (here.frame[first] == here.frame[second]).to(I64)


def _is_native(descriptor: Pointer) -> Vector:
    """Whether it holds numbers in the CPU's memory."""
    element_type = descriptor[Descriptor.TYPE]
    return (element_type > layout.ABSENT) & (element_type != layout.STRING) & (descriptor[Descriptor.DATA] != 0)


def _count(descriptor: Pointer) -> Vector:
    f = descriptor.function
    count = f.variable(1)
    for axis in f.range(descriptor[Descriptor.RANK]):
        count.value *= descriptor[axis + Descriptor.SHAPE]
    return count.value


def _copy_bytes(target: Pointer, source: Pointer, size: Vector) -> None:
    for position, width in target.function.strips(0, size, [4 * target.function.target.lanes, 4, 1]):
        target[position] = source.load(position, width)


class Append(NamedTuple, Generic[Number]):
    rows: Number
    item: Number
    is_row: Number  # whether the item is one row, or has an axis of rows itself


@step
def append(here: Here) -> None:
    """Rows that nothing else holds grow in place, into room that doubles. Whatever is unusual is left to Python."""
    f, run, frame, _ = here
    its = Append(*here.operands(len(Append._fields)))
    rows, item, is_row = here.descriptor(its.rows), here.descriptor(its.item), its.is_row
    rank, is_first = item[Descriptor.RANK] + is_row, rows[Descriptor.TYPE] == layout.ABSENT
    f.fail_if(~_is_native(item) | (rank < 1) | (rank > layout.DESCRIPTOR_AXES), Status.NEEDS_PYTHON)

    filled, length = f.variable(0), f.variable(0)
    with f.when(~is_first):
        fits = f.variable(_is_native(rows) & (rows[Descriptor.TYPE] == item[Descriptor.TYPE]))
        for axis in f.range(1, rank):
            fits.value &= rows[axis + Descriptor.SHAPE] == item[axis - is_row + Descriptor.SHAPE]
        f.fail_if(~fits.value | (rows[Descriptor.RANK] != rank), Status.NEEDS_PYTHON)
        filled.value, length.value = _count(rows) * rows[Descriptor.ITEM_BYTES], rows[Descriptor.SHAPE]

    added = _count(item) * item[Descriptor.ITEM_BYTES]
    with f.when(~is_changeable(rows) | (filled.value + added > rows[Descriptor.CAPACITY])):
        grown = acquire(run, filled.value * 2 + added, frame + its.rows)
        _copy_bytes(grown.pointer(Descriptor.DATA, U8), rows.pointer(Descriptor.DATA, U8), filled.value)
        here.count_work(filled.value)
        release(run, rows)
        grown[Descriptor.TYPE], grown[Descriptor.ITEM_BYTES] = item[Descriptor.TYPE], item[Descriptor.ITEM_BYTES]
        grown[Descriptor.RANK], grown[Descriptor.FIXED_AXES] = rank, item[Descriptor.FIXED_AXES] << is_row
        for axis in f.range(1, rank):
            grown[axis + Descriptor.SHAPE] = item[axis - is_row + Descriptor.SHAPE]
    rows = here.descriptor(its.rows)
    _copy_bytes(rows.pointer(Descriptor.DATA, U8) + filled.value, item.pointer(Descriptor.DATA, U8), added)
    rows[Descriptor.SHAPE] = length.value + where(is_row != 0, 1, item[Descriptor.SHAPE])
    rows[Descriptor.FIXED_AXES] &= ~1  # the first axis grows
    here.count_work(added)


# Control flow


def _scalar(descriptor: Pointer) -> Vector:
    """The only element of a tensor of integers or booleans. Anything else fails the step."""
    f = descriptor.function
    f.fail_if(~_is_native(descriptor) | (_count(descriptor) != 1), Status.FAILED)
    number, is_read = f.variable(0), f.variable(f.constant(0) != 0)
    for dtype in (dtypes.BOOL, dtypes.INT64, dtypes.INT32):
        with f.when(descriptor[Descriptor.TYPE] == dtypes.element(dtype).code):
            number.value, is_read.value = descriptor.pointer(Descriptor.DATA, dtype)[0].to(I64), True
    f.fail_if(~is_read.value, Status.FAILED)
    return number.value


@step
def jump(here: Here) -> None:
    """a step"""
    here.frame[Frame.NEXT_STEP] = here.operand(0)


@step
def jump_unless(here: Here) -> None:
    """a step, the condition"""
    target, condition = here.operands(2)
    with here.f.when(_scalar(here.descriptor(condition)) == 0):
        here.frame[Frame.NEXT_STEP] = target


class Iterate(NamedTuple, Generic[Number]):
    """These follow the step after the loop, to which it jumps in the end."""

    condition: Number
    trip_count: Number  # a slot, or 0 for none
    counter: Number  # a word
    number: Number  # the slot that gets the iteration's number


@step
def iterate(here: Here) -> None:
    f, run, frame, _ = here
    after, its = here.operand(0), Iterate(*here.operands(len(Iterate._fields), first=1))
    goes_on = f.variable(_scalar(here.descriptor(its.condition)) != 0)
    with f.when(its.trip_count != 0):
        goes_on.value &= frame[its.counter] < _scalar(here.descriptor(its.trip_count))
    with f.when(~goes_on.value):
        frame[Frame.NEXT_STEP] = after
        f.leave()
    number = acquire(run, 8, frame + its.number)
    number[Descriptor.TYPE], number[Descriptor.ITEM_BYTES] = dtypes.element(dtypes.INT64).code, 8
    number[Descriptor.RANK] = 0
    number.pointer(Descriptor.DATA, I64)[0] = frame[its.counter]
    frame[its.counter] += 1
    here.count_work(LEAST_WORK)
    here.pause_if_due()


@step
def end_loop(here: Here) -> None:
    """the counter, and whether a loop that never ran needs Python, to shape the rows that it does not have"""
    counter, has_rows = here.operands(2)
    iterations, here.frame[counter] = here.frame[counter], 0
    here.f.fail_if((iterations == 0) & (has_rows != 0), Status.NEEDS_PYTHON)
