"""The generated code that makes descriptors, gives them memory and lets them go."""

import functools

from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import I32, I64, U8, Index, Vector, where
from onnxjit.runtime.layout import ALIGNMENT, KEPT_BLOCK_BYTES, Descriptor, Run, Spare, Status

_PAGE_BYTES, _HUGE_PAGE_BYTES = 4096, 2 << 20
_MADV_HUGEPAGE = 14


def acquire(run: Pointer, size: Index, slot: Pointer) -> Pointer:
    """Put a new descriptor with `size` bytes of data in a slot. Like `reserve`, this may leave the function."""
    run.function.call(acquiring(run.function.target), run, size, slot, may_fail=True)
    return slot.pointer(0, I64)


def reserve(run: Pointer, owner: Pointer, size: Index) -> None:
    """Point a descriptor's data to at least `size` bytes of its own. What it held is lost."""
    run.function.call(reserving(run.function.target), run, owner, size, may_fail=True)


def release(run: Pointer, descriptor: Pointer) -> None:
    run.function.call(releasing(run.function.target), run, descriptor)


def is_changeable(descriptor: Pointer) -> Vector:
    """Whether the one that holds this reference may write to the data, or take it."""
    return (descriptor[Descriptor.REFERENCES] == 1) & (descriptor[Descriptor.IS_LENT] == 0)


def _allocated(run: Pointer, size: Vector) -> Vector:
    f = run.function
    block = f.call_through(run.pointer(Run.ALLOCATE, U8), size, result=I64)
    with f.when(block == 0, rarely=True):
        run[Run.WANTED_BYTES] = size
        f.leave(Status.NO_MEMORY)
    return block


def _free_block(run: Pointer, owner: Pointer) -> None:
    run.function.call_through(run.pointer(Run.FREE, U8), owner.pointer(Descriptor.BLOCK, U8))
    owner[Descriptor.BLOCK], owner[Descriptor.CAPACITY] = 0, 0


def _take_spare(run: Pointer, owner: Pointer, size: Vector) -> None:
    """Give the owner a spare block of about this size, if there is one."""
    f = run.function
    link = f.stack(I64, 1)
    link.store_pointer(0, run + Run.SPARES)
    with f.forever() as leave_if:
        previous = link.pointer(0, I64)
        leave_if((previous[0] == 0) | (owner[Descriptor.BLOCK] != 0))
        spare = previous.pointer(0, I64)
        capacity = spare[Spare.CAPACITY]
        with f.when((size <= capacity) & (capacity - size <= size >> 2)):
            owner[Descriptor.BLOCK], owner[Descriptor.CAPACITY] = previous[0], capacity
            previous[0] = spare[Spare.NEXT]
        link.store_pointer(0, spare + Spare.NEXT)


def _make_room(run: Pointer, size: Vector) -> None:
    """Free as many spare bytes as a new block takes, so that spares never add to the peak."""
    f = run.function
    freed = f.variable(0)
    with f.forever() as leave_if:
        leave_if((run[Run.SPARES] == 0) | (freed.value >= size))
        spare = run.pointer(Run.SPARES, I64)
        freed.value += spare[Spare.CAPACITY]
        run[Run.SPARES] = spare[Spare.NEXT]
        f.call_through(run.pointer(Run.FREE, U8), spare.view(U8))


@functools.cache
def reserving(target: Target) -> Routine:
    f = Function("reserve", target)
    run, owner, size = f.pointer_parameter(I64), f.pointer_parameter(I64), f.parameter().at_least(1)
    with f.when(size > owner[Descriptor.CAPACITY]):
        _free_block(run, owner)
        with f.when(size > KEPT_BLOCK_BYTES):
            _take_spare(run, owner, size)
    with f.when(size > owner[Descriptor.CAPACITY]):
        with_room = size + (size >> 4)  # spares that do not fit suggest outputs that grow, as a key-value cache does
        size = where((run[Run.SPARES] != 0) & (size > KEPT_BLOCK_BYTES), with_room.at_least(size), size)
        _make_room(run, size)
        block = _allocated(run, size + ALIGNMENT)
        owner[Descriptor.BLOCK], owner[Descriptor.CAPACITY] = block, size
        with f.when((size >= 2 * _HUGE_PAGE_BYTES) & (run[Run.ADVISE] != 0)):
            first_page, advice = (block + _PAGE_BYTES) & -_PAGE_BYTES, f.constant(_MADV_HUGEPAGE, I32)
            f.call_through(run.pointer(Run.ADVISE, U8), first_page, size - 2 * _PAGE_BYTES, advice)
    owner[Descriptor.DATA] = (owner[Descriptor.BLOCK] + (ALIGNMENT - 1)) & -ALIGNMENT
    return f.finish()


@functools.cache
def acquiring(target: Target) -> Routine:
    f = Function("acquire", target)
    run, size, slot = f.pointer_parameter(I64), f.parameter(), f.pointer_parameter(I64)
    with f.when(run[Run.FREE_LIST] == 0, rarely=True):
        run[Run.FREE_LIST] = _allocated(run, f.constant(8 * Descriptor.SIZE))
        new = run.pointer(Run.FREE_LIST, I64)
        for word in f.range(Descriptor.SHAPE):
            new[word] = 0
        new[Descriptor.NEXT_OF_ALL], run[Run.ALL] = run[Run.ALL], run[Run.FREE_LIST]
    descriptor = run.pointer(Run.FREE_LIST, I64)
    slot[0], run[Run.FREE_LIST] = run[Run.FREE_LIST], descriptor[Descriptor.NEXT]
    descriptor[Descriptor.REFERENCES], descriptor[Descriptor.IS_LENT] = 1, 0
    reserve(run, descriptor, size)
    return f.finish()


@functools.cache
def releasing(target: Target) -> Routine:
    f = Function("release", target)
    run, descriptor = f.pointer_parameter(I64), f.pointer_parameter(I64)
    descriptor[Descriptor.REFERENCES] -= 1
    with f.when(descriptor[Descriptor.REFERENCES] == 0):
        with f.when(descriptor[Descriptor.CAPACITY] > KEPT_BLOCK_BYTES):
            _free_block(run, descriptor)
        head = run + where(descriptor[Descriptor.IS_LENT] != 0, f.constant(Run.RETURNED), Run.FREE_LIST)
        descriptor[Descriptor.NEXT] = head[0]
        head.store_pointer(0, descriptor)
    return f.finish()
