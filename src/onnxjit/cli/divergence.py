"""Why two runs of a model differ: by a fault, or only by rounding that some node makes large.

The compiled model runs once more, and shows what enters and leaves each sensitive node. The reference then computes
each of those values from the compiled run's earlier ones, so both take the same side of every tie. If they now agree
throughout, no part is at fault. Otherwise the part that differs is bisected to a node, which is then watched too, in
case it only magnifies what it is given. It is at fault if it differs on the same inputs, or if watching changes it.
A Loop or Scan that is at fault is unrolled, and the search begins again.
"""

import bisect
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto

from onnxjit.cli import comparison, display, sensitive
from onnxjit.cli.display import Report
from onnxjit.cli.excerpts import Excerpts, Runner
from onnxjit.cli.runners import Results
from onnxjit.graph.precision import holds_narrow
from onnxjit.labels import Label
from onnxjit.model import nchwc
from onnxjit.tools.protos import operands_of

# Each costs a bisection.
_MOST_MAGNIFYING_NODES = _MOST_UNROLLED_LOOPS = 8


class Finding(NamedTuple):
    node: str
    cause: str | None  # None for a fault
    values: list[Report]


class _Suspect(NamedTuple):
    node: NodeProto
    got: Results  # the values that differ
    values: list[Report]
    cause: str | None = None

    def finding(self) -> Finding:
        node = self.node
        return Finding(Label(node.op_type, node.name or next(filter(None, node.output))), self.cause, self.values)


@dataclass
class Search:
    excerpts: Excerpts
    compiled: Runner
    reference: Runner
    tolerance: float
    draws_alike: bool  # whether the reference has the same random numbers
    announce: Callable[[str], None]

    def explain(self, outputs: Results) -> Finding | None:
        """The first fault, or else the first node that makes rounding large. `outputs` are the usual compiled run's."""
        verdict = self._search(outputs)
        for _ in range(_MOST_UNROLLED_LOOPS):
            if not verdict or verdict.cause or not self._unroll(verdict.node, outputs):
                break
            verdict = self._search(outputs) or verdict
        return verdict and verdict.finding()

    def _unroll(self, node: NodeProto, outputs: Results) -> bool:
        """If that changes the compiled run's results, the fault may lie in how loops are run."""
        if not any(node is other for other in self.excerpts.nodes) or not self.excerpts.unroll(node, self.compiled):
            return False
        got = self.excerpts.run(self.compiled, list(outputs))
        return all(comparison.compare(name, got[name], outputs[name], self.tolerance)["agrees"] for name in outputs)

    def _search(self, outputs: Results) -> _Suspect | None:
        self.excerpts.inline_branches(self.compiled)
        nodes = self.excerpts.nodes
        # The values that can be compared. Runtimes store those in blocks differently.
        hidden = {"", *nchwc.blocked_values(GraphProto(node=nodes))}
        self._makers = {
            x: node for node in nodes for x in node.output if x not in hidden and node.op_type != "Constant"
        }
        watched = {*outputs, *self.excerpts.conditions}
        for node in filter(sensitive.kind_of, nodes):
            watched.update(node.output if sensitive.quantises(node) else self._around(node))
        magnifying: list[_Suspect] = []
        for _ in range(_MOST_MAGNIFYING_NODES):
            self.announce("Following the compiled run with the reference")
            got = self.excerpts.run(self.compiled, self._in_order(watched))
            if magnifying and self._differences(got, magnifying[-1].got):
                return magnifying[-1]
            given = {name: value for name, value in got.items() if isinstance(value, np.ndarray)}
            suspect = self._first_suspect(got, given)
            if suspect is None:
                step = self._first_step(got, magnifying)
                if step and self._differences(got, {name: outputs[name] for name in self._in_order(outputs)}):
                    display.note("warning: watching the run changed its results, so only the watched run is checked")
                return step or self._unwatched_fault(outputs)
            if self._around(suspect.node) <= watched:
                return suspect
            magnifying.append(suspect)
            watched |= self._around(suspect.node)
        return magnifying[0]

    def _around(self, node: NodeProto) -> set[str]:
        return {name for name in (*operands_of(node), *node.output) if name in self._makers}

    def _in_order(self, names: Iterable[str]) -> list[str]:
        wanted = set(names)
        return [name for name in self._makers if name in wanted]

    def _differences(self, got: Results, expected: Results) -> list[Report]:
        reports = (self._compare(name, got[name], value) for name, value in expected.items())
        return [report for report in reports if not report["agrees"]]

    def _compare(self, name: str, got: object, expected: object) -> Report:
        report, node = comparison.compare(name, got, expected, self.tolerance), self._makers[name]
        if sensitive.kind_of(node) == sensitive.RANDOM and not self.draws_alike:
            report["agrees"] = comparison.have_one_type(got, expected)
        elif node.op_type == "QuantizeLinear" and node.input[0] not in self._makers:
            pass  # both round the very same numbers
        elif sensitive.quantises(node) or node.op_type == "DynamicQuantizeLinear":
            report["agrees"] |= comparison.is_a_few_steps_off(got, expected)
        elif sensitive.is_approximate(node):
            report["agrees"] |= comparison.is_roughly_equal(got, expected)
        return report

    def _first_suspect(self, got: Results, given: Results) -> _Suspect | None:
        for report in self._differences(got, self.excerpts.run(self.reference, list(got), given)):
            name = report["name"]
            if suspect := self._bisect(name, given):
                return suspect
            # The part is right when it runs alone. In the whole, it may read floats that are not yet rounded.
            node = self._makers[name]
            if not any(holds_narrow(given.get(operand)) for operand in operands_of(node)):
                return _Suspect(node, {name: got[name]}, [report])
        return None

    def _bisect(self, name: str, given: Results) -> _Suspect | None:
        """A node such that all agrees when the way to a value is cut before it, and not when it is cut after it."""
        nodes = [node for node in self.excerpts.leading_to([name], given) if node.op_type != "Constant"]
        last_read = {operand: index for index, node in enumerate(nodes) for operand in operands_of(node)}
        last_read[name] = len(nodes)
        names = self._in_order(last_read.keys() - given.keys() | {name})
        expected = self.excerpts.run(self.reference, names, given)

        @functools.cache
        def cut_after(index: int) -> _Suspect:
            # Only values that later nodes need become outputs, so the rest is fused as it usually is.
            self.announce(f"Bisecting: compiling {index + 1} of {len(nodes)} nodes")
            shown = [x for node in nodes[: index + 1] for x in node.output if x in expected and last_read[x] > index]
            got = self.excerpts.run(self.compiled, shown, given) if shown else {}
            values = self._differences(got, {x: expected[x] for x in shown})
            wrong = {value["name"]: got[value["name"]] for value in values}
            return _Suspect(self._makers[next(reversed(wrong))] if wrong else nodes[index], wrong, values)

        if not cut_after(len(nodes) - 1).values:
            return None
        return cut_after(bisect.bisect_left(range(len(nodes) - 1), True, key=lambda i: bool(cut_after(i).values)))

    def _first_step(self, got: Results, magnifying: Sequence[_Suspect]) -> _Suspect | None:
        """Where the reference, left to itself, first goes another way."""
        self.announce("Looking for the first tie")
        expected = self.excerpts.run(self.reference, list(got))
        for name, value in expected.items():
            node = self._makers[name]
            report = comparison.compare(name, got[name], value, self.tolerance)
            kind = sensitive.kind_of(node) or (any(node is x.node for x in magnifying) and sensitive.GROWTH)
            # One step of an 8-bit float is within its allowance.
            if kind and (not report["agrees"] or (sensitive.quantises(node) and report["error"])):
                return _Suspect(node, {}, [report], kind)
        return None

    def _unwatched_fault(self, outputs: Results) -> _Suspect | None:
        """For a difference that goes away when values are watched."""
        suspects = (self._bisect(name, {}) for name in self._in_order(outputs))
        return next(filter(None, suspects), None)
