"""A provider whose device is NumPy behind a wall, and which counts what crosses it."""

import weakref
from collections import Counter

import numpy as np

from onnxjit.graph.builder import DIMS
from onnxjit.graph.interpreter import run_node
from onnxjit.providers.interface import Buffer, DelegateCall, Device, DeviceArray, Form, Provider, Unusable

MOCK, OTHER = "MockExecutionProvider", "OtherExecutionProvider"
counts = Counter()
pieces = []
delegates = weakref.WeakSet()


class MockArray(DeviceArray):
    def __init__(self, elements):
        self.device, self.dtype, self.shape = DEVICE, elements.dtype, elements.shape
        self.elements = np.array(elements, order="C")

    def numpy(self):
        counts["downloads"] += 1
        return self.elements.copy()

    def update(self, source):
        counts["uploads"] += isinstance(source, np.ndarray)
        self.elements[...] = source if isinstance(source, np.ndarray) else source.elements


class MockDevice(Device):
    kind = "mock"

    def zeros(self, shape, dtype):
        return MockArray(np.zeros(shape, dtype))


DEVICE = MockDevice()


class MockProvider(Provider):
    """Its options: `ops` to take, `narrow` for int32 and reversed axes at its edges, `off` for rules, and `fault`."""

    device = DEVICE

    def __init__(self, options):
        self.options = options
        self.identity = f"mock {counts['version']}"
        self.disabled_rules = frozenset(options.get("off", "").split())

    def declined(self, graph):
        counts["questions"] += 1
        if self.options.get("fault") == "declined":
            raise KeyError("a bug")
        taken = self.options.get("ops", "").split()
        return {node: f"it has no {node.op}" for node in graph.nodes if node.op not in taken}

    def form(self, value, piece):
        if "narrow" not in self.options:
            return Form()
        return Form(np.dtype(np.int32) if value.dtype == np.int64 else None, tuple(reversed(range(value.rank))))

    def lower(self, graph, inputs):
        pieces.append(graph)
        values = dict.fromkeys([*graph.inputs, *(v for node in graph.nodes for v in (*node.reads(), *node.outputs))])
        number = {value: index for index, value in enumerate(values)}
        dims, program = [], []
        for node in graph.nodes:
            attributes = node.attributes
            if node.op == DIMS:
                attributes = {"at": len(dims), "shape": node.output.shape, "dtype": node.output.dtype.name}
                dims += node.output.ints()
            operands = [value and number[value] for value in node.inputs]
            program.append([node.op, node.label, attributes, operands, [number[value] for value in node.outputs]])
        types = [self.form(value, graph).type_of(value) for value in graph.outputs]
        attributes = {
            "program": program,
            "constants": [(number[value], value.constant) for value in values if value.is_constant],
            "inputs": [value.dtype.name for value in graph.inputs],
            "outputs": [(number[value], dtype.name) for value, (dtype, _) in zip(graph.outputs, types, strict=True)],
        }
        outputs = [Buffer(dtype, v.size, shape=shape) for v, (dtype, shape) in zip(graph.outputs, types, strict=True)]
        labels = list(dict.fromkeys(node.label for node in graph.nodes if node.op != DIMS))
        work = graph.outputs[0].size
        return [DelegateCall(self.name, "mock", attributes, list(inputs), outputs, labels, dims, work)], outputs

    def load(self, attributes):
        counts["loads"] += 1
        fault, turned = self.options.get("fault"), np.transpose if "narrow" in self.options else np.asarray
        if fault == "load":
            raise OSError("no firmware")

        def run(inputs, dims, keep):
            if fault == "run":
                raise OSError("the device is gone")
            arrays = [(x if isinstance(x, MockArray) else DEVICE.upload(x)).elements for x in inputs]
            known = dict(enumerate(turned(x).astype(t) for x, t in zip(arrays, attributes["inputs"], strict=True)))
            known |= dict(attributes["constants"])
            for op, label, given, operands, results in attributes["program"]:
                if op == DIMS:
                    known[results[0]] = np.resize(dims[given["at"] :], given["shape"]).astype(given["dtype"])
                else:
                    computed = run_node(op, label, [known.get(n) for n in operands], given, len(results))
                    known.update(zip(results, computed, strict=True))
            outputs = [MockArray(turned(known[n]).astype(dtype)) for n, dtype in attributes["outputs"]]
            if fault == "shape":
                return [np.zeros(1, x.dtype) for x in outputs]
            return [x if kept else x.numpy() for x, kept in zip(outputs, keep, strict=True)]

        delegates.add(run)
        return run


def is_available():
    return not counts["hidden"]


def create(options):
    if options.get("fault") == "create":
        raise Unusable("its driver is missing")
    return MockProvider(options)


def device(index):
    return DEVICE
