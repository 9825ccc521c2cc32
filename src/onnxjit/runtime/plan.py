"""A plan: everything that one region needs to run, as plain data.

Kernels get their arguments from a frame, an array of 64-bit words:

    header | addresses of arrays | addresses of weights | numbers that vary | numbers that do not

`Word` below is an index into the frame, and `Slot` an index into the run's list of Python
objects: its inputs, its outputs and whatever NumPy steps read or write.
"""

import json
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

Word: TypeAlias = int
Slot: TypeAlias = int


class Header(IntEnum):
    POOL = 0
    THREADS = 1
    STEPS = 2  # the address of the step table
    SLOTS = 3  # how many there are
    ARENA = 4
    SCRATCH = 5  # the address of the first thread's scratch memory
    SCRATCH_BYTES = 6  # for each thread
    STATUS = 7
    NEXT_TASK = 8  # of a step that the runner left unfinished
    CULPRIT = 9  # the number that a kernel failed on, for the `{}` in the cause
    SIZE = 10


class Input(NamedTuple):
    """An array input. Besides passing the guards, it must have this dtype and rank."""

    dtype: str
    shape: list[int]  # as it was when the plan was made
    elements: list[int] | None  # likewise, if they decide a shape or a branch


class Weight(NamedTuple):
    digest: str
    file: str
    offset: int
    size: int


class Failure(NamedTuple):
    """What a kernel means by a status: its index in the step's list, plus one."""

    label: str
    operands: list[tuple[str, list[Word]]]  # dtypes and shapes
    cause: str


class Kernel(NamedTuple):
    name: str
    tasks: Word
    arguments: list[Word]
    labels: list[str]
    failures: list[Failure]
    multiply_adds: Word
    work: Word


class Allocation(NamedTuple):
    slot: Slot
    dtype: str
    shape: list[Word]


class Evaluation(NamedTuple):
    op: str
    label: str
    provider: str
    attributes: dict[str, Any]  # see `encoding`
    inputs: list[Slot | None]
    captures: list[Slot]
    outputs: list[Slot]
    promised: list[Allocation]  # the outputs whose types the plan relies on


class Delegation(NamedTuple):
    """A step that another provider runs."""

    provider: str
    kernel: str
    labels: list[str]
    attributes: dict[str, Any]  # see `encoding`
    inputs: list[Slot]
    outputs: list[Slot]
    dims: list[Word]
    multiply_adds: Word
    read_again: list[Slot]  # the inputs and outputs that a later step of this provider reads
    read_on_host: list[Slot]  # the outputs that a kernel or a NumPy step reads
    promised: list[Allocation]


class Segment(NamedTuple):
    """Kernels that one native call runs, and the NumPy or delegate step that interrupts them."""

    allocations: list[Allocation]
    kernels: list[Kernel]
    evaluation: Evaluation | None
    delegation: Delegation | None
    releases: list[Slot]


class Plan(NamedTuple):
    inputs: list[Input | None]
    # Python source for `bind(shapes, elements)`: the numbers that vary, or None if a guard fails.
    binder: str
    varying: int
    fixed: list[int]
    arena_bytes: Word
    scratch_bytes: Word
    slots: int
    stored: list[tuple[Slot, Any]]  # constants that NumPy steps read, or that are outputs
    weights: list[Weight]
    segments: list[Segment]
    outputs: list[Slot]
    fresh: list[bool]  # for each output, whether nothing else refers to its memory
    read_on_host: list[Slot]  # the inputs that a kernel or a NumPy step reads
    refusals: list[tuple[str, str, str]]  # a node's label, a provider that declined it, and why
    has_rest: bool  # whether the outputs go on to another region
    runner: list[str]  # the names of the step runner and the worker loop
    objects: list[bytes]  # their object code, in that order, and then the kernels'

    def to_bytes(self) -> bytes:
        text = json.dumps(self._replace(objects=[len(code) for code in self.objects]))  # type: ignore[misc]
        return b"".join([text.encode(), b"\n", *self.objects])

    @classmethod
    def from_bytes(cls, data: bytes) -> "Plan":
        text, _, code = data.partition(b"\n")
        *fields, sizes = json.loads(text)
        plan, objects, end = cls._make([*fields, []]), [], 0
        for size in sizes:
            objects.append(code[end : end + size])
            end += size
        return plan._replace(
            inputs=[entry and Input(*entry) for entry in plan.inputs],
            weights=[Weight(*weight) for weight in plan.weights],
            segments=[_segment(*segment) for segment in plan.segments],
            objects=objects,
        )


def _segment(
    allocations: list[Any], kernels: list[Any], evaluation: Any, delegation: Any, releases: list[Slot]
) -> Segment:
    kernels = [Kernel(*kernel) for kernel in kernels]
    return Segment(
        [Allocation(*allocation) for allocation in allocations],
        [kernel._replace(failures=[Failure(*failure) for failure in kernel.failures]) for kernel in kernels],
        evaluation and Evaluation._make([*evaluation[:-1], [Allocation(*entry) for entry in evaluation[-1]]]),
        delegation and Delegation._make([*delegation[:-1], [Allocation(*entry) for entry in delegation[-1]]]),
        releases,
    )
