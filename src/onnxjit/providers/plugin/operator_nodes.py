"""Nodes that an operator library runs. They all become one operator, so no other session sees a library's names."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import Graph, Node
from onnxjit.graph.operator import prepared, require
from onnxjit.labels import Label
from onnxjit.providers.plugin import abi, catching, host, operator_library
from onnxjit.providers.plugin.host import Typed
from onnxjit.providers.plugin.operator_host import KernelCall, KernelInfo, tensor_of
from onnxjit.providers.plugin.operator_library import Definition

_OPERATOR = "onnxjit.LibraryCall"
# Keeps the node's own attributes apart from ours.
_OWN = "own_"


def binders(digests: Iterable[str]) -> dict[str, Callable[[Node, int | None], Node]]:
    """For each operator's name, what checks a node of some opset and makes a call of it. Earlier libraries win."""
    names = ((digest, name) for digest in digests for name in operator_library.loaded(digest).operators)
    return {name: functools.partial(_bind, digest) for digest, name in reversed([*names])}


def _definitions(library: str, op: str, opset: int | None) -> list[Definition]:
    """The newest first."""
    known = operator_library.loaded(library).operators.get(op, ())
    found = [definition for definition in known if opset is None or opset in definition.opsets]
    require(found, f"its library does not have it in opset {opset}")
    return sorted(found, key=lambda definition: -definition.opsets.start)


def _fitting(definitions: Sequence[Definition], inputs: Sequence[object], outputs: int) -> list[Definition]:
    """Those that take so many operands. Kernels trust this."""
    fitting, refusals = [], []
    for definition in definitions:
        try:
            definition.inputs.check([operand is not None for operand in inputs], "input")
            definition.outputs.check([True] * outputs, "output")
            fitting.append(definition)
        except ValueError as refusal:
            refusals.append(refusal)
    if not fitting:
        raise refusals[0]
    return fitting


def _bind(library: str, node: Node, opset: int | None) -> Node:
    _fitting(_definitions(library, node.op, opset), node.inputs, len(node.outputs))
    for name, value in node.attributes.items():
        is_tensor_list = isinstance(value, list) and any(isinstance(item, np.ndarray) for item in value)
        require(not isinstance(value, Graph) and not is_tensor_list, f"a library cannot read the attribute {name!r}")
    attributes = {
        "library": library,
        "op": node.op,
        "opset": opset,
        "name": Label.of(node.label).name,
        "input_names": [value.name if value else "" for value in node.inputs],
        "output_names": [value.name for value in node.outputs],
        "constants": [position for position, value in enumerate(node.inputs) if value and value.is_constant],
    }
    attributes |= {_OWN + name: value for name, value in node.attributes.items()}
    return Node(_OPERATOR, node.inputs, node.outputs, attributes, node.label)


class _Kernel:
    def __init__(self, definition: Definition, info: KernelInfo) -> None:
        self._definition, self._info = definition, info
        arguments = definition.address, host.API.address, info
        if create := definition.function(operator_library.CREATE_WITH_STATUS):
            made = abi.words([0])
            catching.check(catching.call(create, *arguments, made))
            self._state = made[0]
        else:
            self._state = catching.call(definition.function(operator_library.CREATE), *arguments)
        weakref.finalize(self, abi.call, definition.function(operator_library.DESTROY), self._state).atexit = False

    def run(self, inputs: Sequence[Array | None]) -> tuple[Array | None, ...]:
        call = KernelCall(inputs, [typed.dtype for _, typed in self._info.outputs])
        if compute := self._definition.function(operator_library.COMPUTE_WITH_STATUS):
            catching.check(catching.call(compute, self._state, call))
        else:
            catching.call(self._definition.function(operator_library.COMPUTE), self._state, call)
        return tuple(tensor and tensor.array for tensor in call.outputs)


@prepared(_OPERATOR, pure=False, reason="it is in an operator library")
class LibraryCall:
    def __init__(
        self,
        *,
        library: str,
        op: str,
        opset: int | None,
        name: str,
        input_names: list[str],
        output_names: list[str],
        constants: list[int],
        **own: Any,
    ) -> None:
        self._definitions = _definitions(library, op, opset)
        self._name, self._input_names, self._output_names, self._constants = name, input_names, output_names, constants
        self._attributes = {key.removeprefix(_OWN): value for key, value in own.items()}
        self._kernels: dict[tuple[DType | None, ...], _Kernel] = {}
        self._lock = threading.Lock()

    def run(self, *inputs: Any) -> tuple[Array | None, ...]:
        require(all(x is None or isinstance(x, np.ndarray) for x in inputs), "a library's operator takes only tensors")
        given = tuple(None if x is None else x.dtype for x in inputs)
        if given not in self._kernels:
            with self._lock:
                self._kernels[given] = self._kernels.get(given) or self._kernel(inputs, given)
        return self._kernels[given].run(inputs)

    def _kernel(self, inputs: Sequence[Any], given: Sequence[DType | None]) -> _Kernel:
        count = len(self._output_names)
        definition = next((x for x in _fitting(self._definitions, inputs, count) if x.accepts(given)), None)
        if definition is None:
            raise ValueError("its library has no kernel for these types")
        results = definition.output_dtypes(given, count)
        are_whole_bytes = all(
            x is None or x == dtypes.STRING or dtypes.element(x).bits >= 8 for x in (*given, *results)
        )
        require(are_whole_bytes, "elements of under a byte cannot be passed to a library")
        types = [None if x is None else Typed(x.dtype, [-1] * x.ndim) for x in inputs]
        info = KernelInfo(
            self._name,
            self._attributes,
            list(zip(self._input_names, types, strict=True)),
            [(name, Typed(dtype, [])) for name, dtype in zip(self._output_names, results, strict=True)],
            {position: tensor_of(inputs[position].copy()) for position in self._constants},
        )
        return _Kernel(definition, info)
