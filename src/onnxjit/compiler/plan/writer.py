"""A plan's steps while they are being written."""

from collections.abc import Callable, Iterable

from onnxjit.codegen.function import Routine
from onnxjit.codegen.targets import Target
from onnxjit.compiler.plan import steps
from onnxjit.compiler.plan.steps import StepKind, Transfer
from onnxjit.graph.ir import Graph, Value
from onnxjit.runtime.plan import Detail, PlanStep, ProgramReference, Slot


class StepWriter:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.steps: list[PlanStep] = []
        self.routines: dict[str, Routine] = {}
        self.programs: list[Graph] = []
        self._last_target = 0  # of any jump. The step there is never merged with the one before it.

    def add(self, kind: StepKind, *operands: int, detail: Detail = None) -> None:
        self.steps.append(PlanStep(self.need(kind(self.target)), [*map(int, operands)], detail))

    def need(self, routine: Routine) -> str:
        if routine.name not in self.routines:
            self.routines |= {part.name: part for part in routine.with_callees()}
        return routine.name

    def transfer(self, transfers: Iterable[tuple[Transfer, Slot, Slot]]) -> None:
        operands = [int(number) for transfer in transfers for number in transfer]
        if not operands:
            return
        if len(self.steps) == self._last_target or self.steps[-1].routine != steps.transfer(self.target).name:
            self.add(steps.transfer, 0)
        self.steps[-1].operands[0] += len(operands) // 3
        self.steps[-1].operands.extend(operands)

    def release(self, slots: Iterable[Slot]) -> None:
        self.transfer((Transfer.RELEASE, slot, 0) for slot in slots)

    def target_here(self) -> int:
        self._last_target = len(self.steps)
        return self._last_target

    def jump_ahead(self, kind: StepKind, *operands: int, detail: Detail = None) -> Callable[[], None]:
        """Add a step whose first operand is where it jumps to. Calling the result says that this has been reached."""
        self.add(kind, 0, *operands, detail=detail)
        jump = self.steps[-1]

        def land() -> None:
            jump.operands[0] = self.target_here()

        return land

    def program(self, graph: Graph) -> int:
        self.programs.append(graph)
        return len(self.programs) - 1

    def subgraph(self, number: int) -> ProgramReference:
        graph = self.programs[number]
        return ProgramReference(
            number, [*map(_declared, graph.outputs)], [(x.name, *_declared(x)) for x in graph.inputs]
        )


def _declared(value: Value) -> tuple[str | None, list[int | None] | None]:
    dtype, shape = value.declared
    return dtype and dtype.name, None if shape is None else list(shape)
