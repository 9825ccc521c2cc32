"""Specialising small models, and checking that typed graphs mean what plain evaluation does."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import pytest
from support import assert_same, loaded, peer, plain, session, single_node, with_open_dims, with_unknown_types

from onnxjit import limits
from onnxjit.errors import Fail
from onnxjit.graph.builder import DIMS
from onnxjit.graph.dims import Expr, concrete
from onnxjit.graph.interpreter import interpret, run_node
from onnxjit.graph.ir import Graph
from onnxjit.graph.specialise import specialise

_TERMS = {
    "floordiv": lambda dividend, divisor: dividend // divisor,
    "min": min,
    "max": max,
    "wrap": lambda number, low, high: (number - low) % (high - low + 1) + low,
    "scale": lambda size, numerator, denominator: int(np.float32(size) * np.float32(numerator / denominator)),
}


def normal(*shape, dtype=np.float32):
    return np.asarray(np.random.default_rng(shape).standard_normal(shape)).astype(dtype)


def value_at(dim, symbols):
    """A dim's value when the symbols, by their index among the atoms, have other values."""
    if not isinstance(dim, Expr):
        return dim

    def atom_value(index):
        atom = dim.scope.atoms[index]
        if atom.kind == "symbol":
            return symbols[index]
        return _TERMS[atom.kind](*(value_at(operand, symbols) for operand in atom.operands))

    return sum(factor * math.prod(map(atom_value, monomial)) for monomial, factor in dim.terms.items())


def guards_hold(scope, symbols):
    def holds(value, relation):
        return {"==": value == 0, "!=": value != 0, ">=": value >= 0}[relation]

    return all(holds(value_at(expr, symbols), relation) for expr, relation in scope.guards)


def shape_guards(region):
    """All but the limit on a tensor's bytes, which each new node is held to."""
    most_elements = limits.MAX_TENSOR_BYTES // 8
    return [(repr(expr), relation) for expr, relation in region.scope.guards if expr.terms.get((), 0) < most_elements]


def trace(model, *examples, **options):
    """The first region of a model."""
    return specialise(loaded(model).graph, [*map(np.asarray, examples)], **options)


def live_ops(graph):
    """The operators that the outputs need, given that a node's known operands are not computed."""
    needed, ops = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs):
            ops.append(node.op)
            needed.update(value for value in node.reads() if value.contents is None)
    return ops[::-1]


def _symbol_values(region, inputs):
    values = {}
    for symbols, array in zip(region.inputs, inputs, strict=True):
        if symbols is not None and symbols.type is not None:
            pairs = [
                *zip(symbols.type.shape, array.shape, strict=True),
                *zip(() if symbols.elements is None else symbols.elements.flat, array.flat, strict=False),
            ]
            values |= {dim.atom_index: int(number) for dim, number in pairs if isinstance(dim, Expr)}
    return values


def serves(region, *inputs):
    """Whether these inputs pass the region's guards."""
    return guards_hold(region.scope, _symbol_values(region, [*map(np.asarray, inputs)]))


@dataclass
class _Body:
    graph: Graph
    captured: list

    @property
    def declared_outputs(self):
        return [value.declared for value in self.graph.outputs]

    def output_types(self, *inputs):
        return [None] * len(self.graph.outputs)

    def __call__(self, *inputs):
        return interpret(self.graph, [*inputs, *self.captured])


def run_typed(graph, inputs, size_of=concrete):
    """Evaluate a typed graph, checking each type against the result. `size_of` gives the value of a dim."""
    known = dict(zip(graph.inputs, inputs, strict=True))

    def read(value):
        return value and (value.contents if value.is_constant else known[value])

    for node in graph.nodes:
        if node.op == DIMS:
            results = [np.vectorize(size_of, [node.output.dtype])(node.attributes["values"])]
        else:
            bodies = {name: _Body(body, [*map(read, node.captures)]) for name, body in node.subgraphs().items()}
            operands = [*map(read, node.inputs)]
            results = run_node(node.op, node.label, operands, node.attributes | bodies, len(node.outputs))
        for output, result in zip(node.outputs, results, strict=True):
            if output.type is not None:
                assert (result.dtype, result.shape) == (output.dtype, (*map(size_of, output.shape),)), node
            known[output] = result
    return [*map(read, graph.outputs)]


def run_region(region, *inputs):
    """The same, on any inputs that the region serves."""
    inputs = [*map(np.asarray, inputs)]
    symbols = _symbol_values(region, inputs)
    return run_typed(region.graph, inputs, lambda dim: value_at(dim, symbols))


def compiled(model, feeds):
    """The outputs by a session. Feeds that the model does not take are ignored."""
    runner = session(model)
    return runner.run(None, {port.name: feeds[port.name] for port in runner.get_inputs()})


def staged(model, feeds):
    """The outputs by specialising and evaluating one region after another."""
    graph = loaded(model).graph
    values = [np.asarray(feeds[value.name]) for value in graph.inputs]
    while graph is not None:
        region = specialise(graph, values)
        graph, values = region.rest, run_region(region, *values)
    return values


def present_shape(value):
    return tuple(map(concrete, value.shape))


def _feeds(operands):
    return {f"x{i}": None if operand is None else np.asarray(operand) for i, operand in enumerate(operands)}


def _ways(op, operands, outputs, attributes):
    """Runs of one node: plainly, with symbolic sizes and operands, with all but the first stored, and compiled."""
    feeds = _feeds(operands)
    fed = single_node(op, feeds, outputs, **attributes)
    stored = single_node(op, feeds, outputs, constants=list(feeds)[1:], **attributes)
    opened = with_open_dims(fed)
    ways = (plain, fed), (staged, opened), (staged, stored), (compiled, opened)
    return [functools.partial(run, model, feeds) for run, model in ways]


def check(op, operands, expected, rtol=1e-5, atol=1e-6, **attributes):
    """One node gives the expected array, or tuple of arrays, in every way that it can be run."""
    expected = expected if isinstance(expected, tuple) else (expected,)
    for run in _ways(op, operands, len(expected), attributes):
        assert_same(run(), expected, rtol, atol)


def check_with_peer(op, operands, outputs=1, **attributes):
    feeds = _feeds(operands)
    check(op, operands, tuple(peer(single_node(op, feeds, outputs, **attributes), feeds)), **attributes)


@with_unknown_types()
def check_refused(op, operands, cause, outputs=1, **attributes):
    for run in _ways(op, operands, outputs, attributes):
        with pytest.raises(Fail, match=f"{op} node .*{cause}"):
            run()
