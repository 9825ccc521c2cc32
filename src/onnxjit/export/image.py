"""All of a model's frames for one processor, as one array of words that a library copies and relocates.

It holds what a workspace has set up once it has entered every plan: the root's site, an arena's owner for each depth
of calls, and then each plan's frame, steps and constants.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from onnxjit.codegen import targets
from onnxjit.compiler.plan import allocator
from onnxjit.engine.heap import PINNED
from onnxjit.engine.program import Program, Variant
from onnxjit.graph import dtypes
from onnxjit.precompile.build import Build
from onnxjit.runtime.layout import DESCRIPTOR_AXES, Descriptor, Frame, Site
from onnxjit.runtime.plan import Call, Check, Detail, Evaluation, KernelLaunch, Plan, ProgramReference, Stored


class Base(IntEnum):
    """What a word is counted from: in bytes, but for a routine's number in the table."""

    ZERO = 0
    STATE = 1
    WEIGHTS = 2
    OPERANDS = 3
    THREADS = 4
    CODE = 5


class Code(IntEnum):
    """The routines that the library itself calls, which begin the table."""

    ENTRY = 0
    WORKER = 1
    ACQUIRE = 2
    RELEASE = 3


class Pointer(NamedTuple):
    base: Base
    offset: int


class Stop(NamedTuple):
    """As `stop_reason` in the library."""

    frame: int
    step: int
    failure: int
    before: str
    after: str | None = None
    empty_rows: int = 0


class _Placed(NamedTuple):
    plan: Plan
    frame: int


def _to(word: int) -> Pointer:
    return Pointer(Base.STATE, 8 * word)


class Image:
    def __init__(self, build: Build, weight_offsets: Mapping[str, int]) -> None:
        self._build, self._weight_offsets = build, weight_offsets
        (root,) = build.roots
        first, target = build.plans[root.variants[0]], targets.select(processor=build.processor)
        own = [allocator.acquiring(target), allocator.releasing(target)]
        self.routines = build.routines | {part.name: part for routine in own for part in routine.with_callees()}
        # The names of those that words point to.
        self.table = {name: number for number, name in enumerate([first.entry, first.worker, *(x.name for x in own)])}
        self.operands: list[int] = []
        self.stops: list[Stop] = []
        self.arenas = self._depth_of(root)
        self.words: list[int | Pointer] = [0] * (Site.SIZE + self.arenas * Descriptor.SHAPE)
        self._placed: dict[Program, list[_Placed]] = {}
        self._fill_site(0, root, depth=0)
        # A step may compare sizes beyond a constant's rank before it looks at that.
        self.words += [0] * DESCRIPTOR_AXES

    def _depth_of(self, program: Program) -> int:
        calls = [(x, step.detail) for x in program.variants for step in x.plan.steps if isinstance(step.detail, Call)]
        return max([1, *(self._depth_of(x.program(call.program)) + (not call.is_tail) for x, call in calls)])

    def _add(self, words: Sequence[int | Pointer]) -> int:
        self.words += words
        return len(self.words) - len(words)

    def _code(self, routine: str) -> Pointer:
        return Pointer(Base.CODE, self.table.setdefault(routine, len(self.table)))

    def _weight(self, key: str) -> Pointer:
        return Pointer(Base.WEIGHTS, self._weight_offsets[key])

    def _fill_site(self, site: int, program: Program, depth: int) -> None:
        self._placed[program] = [self._place(variant, depth) for variant in program.variants]
        link = site + Site.FIRST
        for _, frame in self._placed[program]:
            self.words[link], link = _to(frame), frame + Frame.SIBLING

    def _place(self, variant: Variant, depth: int) -> _Placed:
        plan, words = self._build.plans[variant], self.words
        frame, rows = self._add(plan.words), list[int | Pointer]()
        for routine, operands, detail in plan.steps:
            kernel = self._code(detail.name) if isinstance(detail, KernelLaunch) else 0
            rows += self._code(routine), Pointer(Base.OPERANDS, 4 * len(self.operands)), kernel
            self.operands += operands
        words[frame + Frame.STEPS], words[frame + Frame.BINDER] = _to(self._add(rows)), self._code(plan.binder)
        words[frame + Frame.THREADS] = Pointer(Base.THREADS, 0)
        words[frame + Frame.ARENA_OWNER] = _to(Site.SIZE + depth * Descriptor.SHAPE)
        for word, key in plan.addresses:
            words[frame + word] = self._weight(key)
        types = {weight.key: (weight.dtype, weight.shape) for weight in plan.weights}
        for slot, constant in plan.constants:
            stored = (self._weight(constant.key), *types[constant.key]) if isinstance(constant, Stored) else ()
            words[frame + slot] = _to(self._constant(*stored))
        for step, (_, _, detail) in enumerate(plan.steps):
            if isinstance(detail, Call):
                self._fill_site(frame + detail.site, variant.program(detail.program), depth + (not detail.is_tail))
            self._note_stops(variant, frame, step, detail)
        return _Placed(plan, frame)

    def _constant(self, data: Pointer | None = None, dtype: str = "", shape: Sequence[int] = ()) -> int:
        """Without data, it is a value that is absent."""
        words: list[int | Pointer] = [*[0] * Descriptor.SHAPE, *shape]
        words[Descriptor.REFERENCES], words[Descriptor.IS_LENT], words[Descriptor.RANK] = PINNED, 1, len(shape)
        if data:
            words[Descriptor.TYPE], words[Descriptor.ITEM_BYTES] = type_code(dtype), dtypes.from_name(dtype).itemsize
            words[Descriptor.DATA] = data
        return self._add(words)

    def _note_stops(self, variant: Variant, frame: int, step: int, detail: Detail) -> None:
        if isinstance(detail, KernelLaunch):
            for number, (label, _, cause) in enumerate(detail.failures, 1):
                before, has_culprit, after = cause.format("\0").partition("\0")
                texts = f"{label} cannot run: {before}", after if has_culprit else None
                self.stops.append(Stop(frame, step, number, *texts))
        elif isinstance(detail, Check):
            self.stops.append(Stop(frame, step, 0, f"{detail.label} cannot run: {detail.cause}"))
        elif isinstance(detail, Evaluation):
            (operation,) = detail.operations
            body = operation.attributes.get("body")
            rows = self._empty_rows(variant.program(body.program), body, frame, detail) if body else 0
            self.stops.append(Stop(frame, step, 0, f"{operation.label} cannot run: {operation.reason}", None, rows))

    def _empty_rows(self, body: Program, reference: ProgramReference, frame: int, step: Evaluation) -> int:
        """The record that the library's `shape_empty_rows` reads."""
        zero, first_row = _to(self._add([0])), len(step.inputs)
        iteration = self._add([_to(self._constant(zero, "int64"))])
        arguments = [iteration, *(frame + slot for slot in (*step.inputs, *step.captures))]
        record = self._add([len(arguments), *map(_to, arguments), 0])
        link, declared = len(self.words) - 1, reference.declared_outputs[first_row:]

        # As in a session, what a body declares counts where it cannot take the arguments.
        is_all_declared = all(dtype and shape and None not in shape for dtype, shape in declared)
        last_resort = [None] if is_all_declared or body in self._build.refusing else []
        for placed in (*self._placed[body], *last_resort):
            words: list[int | Pointer] = [0, _to(placed.frame) if placed else 0, len(step.results)]
            for position, (result, (dtype, shape)) in enumerate(zip(step.results, declared, strict=True), first_row):
                if placed and (planned := placed.plan.output_types[position]):
                    dtype, sizes = planned.dtype, [placed.frame + word for word in planned.shape]
                else:
                    sizes = [self._add([size or 0]) for size in shape or ()]
                words += _to(frame + result.slot), type_code(dtype or "float32"), 1 + len(sizes), zero, *map(_to, sizes)
            start = self._add(words)
            self.words[link], link = _to(start), start
        return record


def type_code(dtype: str) -> int:
    return dtypes.element(dtypes.from_name(dtype)).code
