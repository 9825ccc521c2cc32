"""A plan: everything that one region of a graph needs to run, as plain data.

Generated code runs its steps. The rest tells Python how to set a frame up, and what to do when a step asks for it.
A `Word` is an index into the frame, and a `Slot` is a word that points to a descriptor. See `layout`.
"""

import json
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

from onnxjit.labels import Label

Word: TypeAlias = int
Slot: TypeAlias = int


class Weight(NamedTuple):
    """An array in the weight store."""

    key: str
    dtype: str
    shape: list[int]
    file: str
    offset: int
    size: int


class Stored(NamedTuple):
    """Stands for one of the plan's weights."""

    key: str


class Strings(NamedTuple):
    items: list[str]
    shape: list[int]


class ProgramReference(NamedTuple):
    """A graph attribute of a node that Python evaluates."""

    program: int
    declared_outputs: list[tuple[str | None, list[int | None] | None]]
    declared_inputs: list[tuple[str, str | None, list[int | None] | None]]  # with names, and the captures too


class Type(NamedTuple):
    dtype: str
    shape: list[Word]


class KernelFailure(NamedTuple):
    label: str
    operands: list[Type]
    cause: str  # `{}` stands for the frame's culprit


class KernelLaunch(NamedTuple):
    name: str
    labels: list[str]
    failures: list[KernelFailure]
    multiply_adds: Word


class Result(NamedTuple):
    """Where Python puts what it has computed."""

    slot: Slot
    type: Type | None  # if the plan relies on it
    address: Word | None  # if kernels read it


class Operation(NamedTuple):
    """A node that Python evaluates."""

    op: str
    module: str  # what to import for the operator
    label: str
    reason: str  # why generated code does not run it
    attributes: dict[str, Any]  # with `Stored`, `Strings` and `ProgramReference` for arrays and graphs
    operands: list[int]  # positions among the values of its step
    outputs: int
    spent: list[int]  # the values that nothing reads afterwards


class Evaluation(NamedTuple):
    """A step of Python's. Its values are its inputs, and then the outputs of each operation in turn."""

    operations: list[Operation]  # one that has subgraphs is alone
    provider: str
    inputs: list[Slot]
    captures: list[Slot]
    results: list[Result]
    positions: list[int]  # of the results among the values
    replaces: bool = False  # whether the results take the place of what their slots hold
    ending: list[Slot] | None = None  # the program's outputs, if all that is left after this step is to return them


class Destination(IntEnum):
    """Where a result goes if it is no output of its program. An output is known by its position."""

    NONE = -1
    PROGRAM = -2  # on to another program


class Delegation(NamedTuple):
    """A step that another provider runs."""

    provider: str
    kernel: str
    labels: list[str]
    attributes: dict[str, Any]  # as for an evaluation
    inputs: list[Slot]
    results: list[Result]
    dims: list[Word]
    multiply_adds: Word
    read_again: list[Slot]  # the inputs and results that a later step of this provider reads
    read_on_cpu: list[Slot]  # the results that a kernel or an evaluation reads
    destinations: list[int]  # for each result, which of the program's outputs it is, or a `Destination`


class Download(NamedTuple):
    """Inputs that kernels read, and that another provider may have left on its device."""

    inputs: list[tuple[Slot, Word]]  # with the word for the address


class Call(NamedTuple):
    """A step that runs another program: a branch, a loop's body, or the rest of the graph."""

    program: int
    site: Word
    arguments: range
    is_tail: bool = False  # the callee takes this plan's place
    other_branch: int | None = None  # of an If
    has_companion: bool = False  # whether that is small, and so is compiled with this one


class Check(NamedTuple):
    """A step of control flow that refuses some operands."""

    label: str
    operands: list[Slot]
    cause: str


Detail: TypeAlias = KernelLaunch | Evaluation | Delegation | Download | Call | Check | None


class PlanStep(NamedTuple):
    routine: str
    operands: list[int]
    detail: Detail = None


class Plan(NamedTuple):
    words: list[int]  # the frame, as far as it is the same in every process
    weights: list[Weight]
    addresses: list[tuple[Word, str]]  # the keys of the weights that kernels read
    constants: list[tuple[Slot, Stored | Strings | None]]  # those that other programs or Python get
    steps: list[PlanStep]
    output_types: list[Type | None]  # of the program's outputs, where this region decides them
    programs: list[Any]  # the graph of each, as an `Excerpt` of this one's
    refusals: list[tuple[str, str, str]]  # a node's label, a provider that declined it, and why
    # The names of routines: the binder, the entry point and a worker's loop.
    binder: str
    entry: str
    worker: str
    code: dict[str, bytes]  # each routine's object code

    def to_bytes(self) -> bytes:
        sizes = {name: len(code) for name, code in self.code.items()}
        text = json.dumps(_tagged([*self[:-1], sizes]), separators=(",", ":"))
        return b"".join([text.encode(), b"\n", *self.code.values()])

    @classmethod
    def from_bytes(cls, data: bytes) -> "Plan":
        start = data.index(b"\n") + 1
        *fields, sizes = json.loads(data[:start], object_hook=_untagged)
        code = {}
        for name, size in sizes.items():
            code[name] = data[start : start + size]
            start += size
        return cls._make([*fields, code])


_RECORDS = (
    Weight,
    Stored,
    Strings,
    ProgramReference,
    Type,
    KernelFailure,
    KernelLaunch,
    Result,
    Operation,
    Evaluation,
    Delegation,
    Download,
    Call,
    Check,
    PlanStep,
)
_MAKERS: dict[str, Any] = {kind.__name__: kind for kind in (*_RECORDS, Label, range, dict)}


def _tagged(value: Any) -> Any:
    """What JSON can hold. Each object has one key, which names a maker, and a list of that maker's arguments."""
    if isinstance(value, Label):
        return {"Label": value.__getnewargs__()}
    if isinstance(value, range):
        return {"range": [value.start, value.stop]}
    if isinstance(value, dict):
        return {"dict": [_tagged(list(value.items()))]}
    if isinstance(value, list | tuple):
        items = [item if type(item) in (int, float) else _tagged(item) for item in value]
        return {type(value).__name__: items} if type(value) in _RECORDS else items
    return value


def _untagged(tagged: dict[str, list[Any]]) -> Any:
    ((maker, arguments),) = tagged.items()
    return _MAKERS[maker](*arguments)
