"""The steps of other providers, with what decides whether each result stays on its device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnxjit.compiler.plan.evaluations import PythonCall
from onnxjit.providers.interface import Buffer, DelegateCall, NodeCall, Step
from onnxjit.runtime.plan import Delegation, Destination

if TYPE_CHECKING:
    from onnxjit.compiler.plan.planner import Planner


class Delegations:
    def __init__(self, calls: Sequence[Step | PythonCall], read_by_rest: Sequence[Buffer]) -> None:
        self._read_on_cpu: set[Buffer] = set()
        self._read_by_programs = set(read_by_rest)
        self._last_read: dict[tuple[str, Buffer], int] = {}  # by each provider
        for index, call in enumerate(calls):
            if isinstance(call, DelegateCall):
                self._last_read |= {(call.provider, buffer): index for buffer in call.inputs}
            elif isinstance(call, NodeCall):
                self._read_by_programs.update(call.buffers())
            else:
                self._read_on_cpu.update(call.buffers())

    def step(self, planner: Planner, call: DelegateCall, index: int) -> Delegation:
        frame, inputs, results = planner.frame, [*map(planner.slot, call.inputs)], planner.results(call.outputs)
        read_again = (buffer for buffer in call.buffers() if self._last_read.get((call.provider, buffer), 0) > index)
        return Delegation(
            provider=call.provider,
            kernel=call.kernel,
            labels=call.labels,
            attributes=frame.plain(dict(call.attributes)),
            inputs=inputs,
            results=results,
            dims=[*map(frame.number, call.dims)],
            multiply_adds=frame.number(call.multiply_adds),
            read_again=[*map(planner.slot, read_again)],
            read_on_cpu=[planner.slot(buffer) for buffer in call.outputs if buffer in self._read_on_cpu],
            destinations=[
                Destination.PROGRAM if buffer in self._read_by_programs else planner.output_of(buffer)
                for buffer in call.outputs
            ],
        )
