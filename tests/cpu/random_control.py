"""Random graphs with loops, branches, sequences and sizes from data.

A subgraph is grown on the values of its first iteration, and kept only if plain evaluation accepts all of them.
Nothing in it may round, since the least error could change a count or a branch.
"""

import contextlib
from unittest import mock

import numpy as np
import random_graphs
from onnx import TensorProto, helper
from random_graphs import (
    FEEDS,
    MAX_ELEMENTS,
    RandomGraph,
    Sample,
    code_of,
    may_be_rounded,
    names_read,
    need,
)
from support import IR_VERSION, loaded

from onnxjit.graph import interpreter

MAX_DEPTH, MAX_ITERATIONS = 2, 4


class ControlGraph(RandomGraph):
    dtypes = (np.float32, np.float32, np.float16, np.float16, np.int64, np.int32, np.uint8, np.bool_)
    # The large ones give blocks that a descriptor does not keep, and work for several threads.
    open_sizes, most_steps = (*random_graphs.OPEN_SIZES, 130, 1500), 5

    def __init__(self, seed):
        self.depth = 0
        self.counters = []  # the iteration numbers of the enclosing loops
        self.named = {}  # whatever a node has read
        super().__init__(seed)
        self.outputs += [value for value in self.inputs if self.random.random() < 0.1]

    def recipe(self):
        families = [random_graphs.RECIPES, SIZED_BY_DATA, UPDATES]
        families += [CONTROL] * [3, 1, 0][self.depth]
        return self.pick(self.pick(families))

    def node(self, op, *operands, **attributes):
        self.named |= {operand.name: operand for operand in operands}
        value = super().node(op, *operands, **attributes)
        need(not (self.depth and value.tolerance))
        return value

    def results(self, op, operands, count=1, **attributes):
        """As `node`, but operands may be None or sequences, attributes may be subgraphs, and nothing may round."""
        self.named |= {operand.name: operand for operand in operands if operand}
        names = [next(self.names) for _ in range(count)]
        node = helper.make_node(op, [operand.name if operand else "" for operand in operands], names, **attributes)
        read = [self.named[name] for name in sorted(names_read([node]) - names_made(node) - {""})]
        need(not any(value.tolerance for value in read))
        graph = helper.make_graph(
            [node], "g", [*map(port_of, read)], [*map(helper.make_empty_tensor_value_info, names)]
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=IR_VERSION)
        alone = loaded(model).graph
        with only_exact_results():
            runs = [interpreter.interpret(alone, [value.arrays[feed] for value in read]) for feed in range(FEEDS)]
        self.nodes.append(node)
        return [Sample(name, arrays) for name, *arrays in zip(names, *runs, strict=True)]

    def offer(self, results):
        """Let later recipes read these. They need one rank for all feeds. The last is for the recipe to return."""
        *others, last = (
            value if len({array.ndim for array in value.arrays}) == 1 else self.node("Flatten", value, axis=0)
            for value in results
        )
        self.values += others
        return last

    def argument(self, arrays):
        return Sample(next(self.names), [np.asarray(x) if isinstance(x, np.generic) else x for x in arrays])

    def subgraph(self, inputs, write):
        """`write` adds the nodes, and gives the outputs."""
        outer = self.nodes, self.values, self.counters, self.depth
        self.nodes, self.values, self.depth = [], list(self.values), self.depth + 1
        try:
            outputs = write()
            self.named |= {output.name: output for output in outputs}
            return helper.make_graph(self.nodes, "sub", [*map(port_of, inputs)], [*map(port_of, outputs)])
        finally:
            self.nodes, self.values, self.counters, self.depth = outer

    def successor(self, x):
        """A value of x's element type: x itself, one that is there already, or one that is made from x."""
        for _ in range(self.pick([0, 1, 1, 1, 2])):
            if (grown := self.grow(x)).dtype == x.dtype:
                x = grown
        return x if self.random.random() < 0.85 else self.pick([x, *(v for v in self.values if v.dtype == x.dtype)])

    def integer(self):
        """A scalar from 0 to MAX_ITERATIONS."""
        match self.random.randrange(6 if self.counters else 4):
            case 0:
                return self.parameter(np.int64, [], low=0, high=MAX_ITERATIONS)
            case 1:
                return self.input(np.int64, [], low=0, high=MAX_ITERATIONS)
            case 2:
                number = self.node("Size", self.operand())
            case 3:
                is_set = self.node("Cast", self.operand(), to=TensorProto.BOOL)
                number = self.node("ReduceSum", self.node("Cast", is_set, to=TensorProto.INT64), keepdims=0)
            case _:
                return self.pick(self.counters)
        return self.node("Mod", number, self.constant(MAX_ITERATIONS + 1))

    def condition(self):
        if self.random.random() < 0.25:
            return self.parameter(np.bool_, self.pick([[], [1]]))
        return self.node("Less", self.integer(), self.constant(self.pick([1, 2, 3])))

    def vector(self, scalar):
        return self.node("Unsqueeze", scalar, self.constant([0]))

    def length(self, x, axis):
        return self.node("Gather", self.node("Shape", x), self.constant(axis))


def port_of(value):
    example = value.arrays[0]
    if isinstance(example, list):
        return helper.make_empty_tensor_value_info(value.name)
    return helper.make_tensor_value_info(value.name, code_of(example.dtype), None)


def names_made(node):
    names = set(node.output)
    for graph in (attribute.g for attribute in node.attribute):
        names = names.union((port.name for port in graph.input), *map(names_made, graph.node))
    return names


@contextlib.contextmanager
def only_exact_results():
    """Plain evaluation gives up on any result, at any depth, that is large or may have been rounded."""
    run_node = interpreter.run_node

    def checked(op, *arguments):
        results = run_node(op, *arguments)
        for array in (result for result in results if isinstance(result, np.ndarray)):
            need(array.size <= MAX_ELEMENTS and array.ndim <= 8)
            need(array.dtype.kind != "f" or not may_be_rounded(op, array.astype(np.float64)))
        return results

    with mock.patch.object(interpreter, "run_node", checked):
        yield


# Sizes from data


def non_zero(g, x):
    positions = g.node("NonZero", x)
    return positions if g.random.random() < 0.4 else g.node("GatherND", x, g.node("Transpose", positions))


def compress(g, x):
    mask = g.node("Reshape", g.node("Cast", g.pick([x, g.operand()]), to=TensorProto.BOOL), g.constant([-1]))
    return g.node("Compress", x, mask, **g.pick([{}, {"axis": g.axis(x)}]))


def trim(g, x):
    bound, far = g.vector(g.integer()), g.constant([2**63 - 1])
    start, end = g.pick([(g.constant([0]), bound), (bound, far), (g.node("Neg", bound), far)])
    return g.node("Slice", x, start, end, g.constant([g.axis(x)]), g.constant([g.pick([1, 1, 2])]))


def count_up(g, x):
    numbers = g.node("Range", g.pick([g.constant(0), g.integer()]), g.integer(), g.constant(g.pick([1, 1, 2, -1])))
    if g.random.random() < 0.5:
        return g.node("Gather", x, numbers, axis=g.axis(x))
    return g.node("Cast", numbers, to=code_of(x.dtype))


def top(g, x):
    need(x.dtype != bool)
    axis = g.axis(x)
    k = g.vector(g.node("Min", g.integer(), g.length(x, axis)))
    return g.offer(g.results("TopK", [x, k], 2, axis=axis, largest=g.pick([0, 1]))[::-1])


def repeat(g, x):
    need(x.rank < 5)
    sizes = g.node("Concat", g.vector(g.integer()), g.constant([1] * x.rank), axis=0)
    if g.random.random() < 0.5:
        return g.node("Expand", x, sizes)
    return g.node("Tile", g.node("Unsqueeze", x, g.constant([0])), sizes)


# Updates, as loops make to what they carry


def scatter(g, x):
    need(x.rank)
    place = g.vector(g.node("Mod", g.integer(), g.length(x, 0)))
    row = g.node("Gather", x, g.constant([g.pick([0, -1])]))
    row = step(g, row) if g.random.random() < 0.7 else row
    reduction = "none" if x.dtype == bool else g.pick(["none", "none", "add", "max"])
    if g.random.random() < 0.6:
        return g.node("ScatterND", x, g.vector(place), row, reduction=reduction)
    return g.node("ScatterElements", x, g.node("Expand", place, g.node("Shape", row)), row, reduction=reduction)


def step(g, x):
    if x.dtype == bool:
        return g.node("Not", x)
    if g.random.random() < 0.5:
        return g.node("Add", x, g.constant(1, x.dtype))
    return g.node("Add", x, g.node("Cast", g.integer(), to=code_of(x.dtype)))


def identity(g, x):
    return g.node("Identity", x)


# Control flow


def branch(g, x):
    starts = [x, *(g.operand() for _ in range(g.pick([0, 0, 1, 2])))]
    return g.offer(choose(g, lambda: [*map(g.successor, starts)], len(starts)))


def choose(g, write, count):
    condition = g.condition()
    return g.results("If", [condition], count, then_branch=g.subgraph([], write), else_branch=g.subgraph([], write))


def loop(g, x):
    initial = g.pick([[x], [x], [x, x], [x, g.operand()], []])
    row_count = g.pick([0, 0, 1, 2]) if initial else 1

    def write(*carried):
        g.values += carried
        following = [*map(g.successor, carried)]
        return following + [g.pick([*carried, *following, g.grow()]) for _ in range(row_count)]

    return g.offer(iterate(g, initial, write, row_count))


def iterate(g, initial, write, row_count=0):
    number, goes_on = g.argument([np.int64(0)] * FEEDS), g.argument([np.True_] * FEEDS)
    carried = [g.argument(value.arrays) for value in initial]
    trip_count = g.integer() if g.random.random() < 0.85 else None
    condition = None
    if not trip_count or g.random.random() < 0.6:
        condition = g.condition() if g.random.random() < 0.5 else g.constant(True, bool)

    def body():
        g.counters = [*g.counters, number]
        results = write(*carried)
        if not trip_count:
            return [g.node("Less", number, g.integer()), *results]
        return [g.condition() if condition and g.random.random() < 0.5 else goes_on, *results]

    graph = g.subgraph([number, goes_on, *carried], body)
    return g.results("Loop", [trip_count, condition, *initial], len(initial) + row_count, body=graph)


def scan(g, x):
    axis, row_count = g.axis(x), g.pick([0, 1, 1, 2])
    initial = [g.operand() for _ in range(g.pick([0, 1, 2]) if row_count else 1)]
    scanned = [x, step(g, x)] if g.random.random() < 0.5 else [x]
    states = [g.argument(value.arrays) for value in initial]
    items = [g.argument([np.ones(np.delete(a.shape, axis), a.dtype) for a in x.arrays]) for _ in scanned]

    def body():
        g.values += [*states, *items]
        return [*map(g.successor, states), *(g.successor(g.pick(items + states)) for _ in range(row_count))]

    walks = {"scan_input_axes": [axis] * len(items), "scan_input_directions": [g.pick([0, 1]) for _ in items]}
    if row_count:
        walks["scan_output_axes"] = [g.pick([0, 0, -1]) for _ in range(row_count)]
        walks["scan_output_directions"] = [g.pick([0, 1]) for _ in range(row_count)]
    graph, count = g.subgraph([*states, *items], body), len(states) + row_count
    return g.offer(g.results("Scan", [*initial, *scanned], count, body=graph, num_scan_inputs=len(items), **walks))


def sequence(g, x):
    def appended(items):
        position = g.constant(0) if g.random.random() < 0.1 else None
        item = g.pick([identity, step, step, trim, scatter])(g, x)
        return g.results("SequenceInsert", [items, item, position])

    def extended(items):
        match g.random.randrange(4) if g.depth < MAX_DEPTH else 0:
            case 0:
                return appended(items)
            case 1:
                return choose(g, lambda: extended(items) if g.random.random() < 0.7 else [items], 1)
        return iterate(g, [items], extended)

    if g.random.random() < 0.4:
        stages = g.results("SequenceEmpty", [], dtype=code_of(x.dtype))
    else:
        stages = g.results("SequenceConstruct", [x] * g.pick([1, 2]))
    for _ in range(g.pick([1, 1, 2])):
        stages += extended(stages[-1])
    joining = {"axis": g.axis(x), "new_axis": g.pick([0, 1])}
    read = [g.pick(stages)] if g.random.random() < 0.3 else []
    joined = [g.results("ConcatFromSequence", [items], **joining)[0] for items in [*read, stages[-1]]]
    if g.random.random() < 0.2:
        joined += g.results("SequenceAt", [stages[-1], g.constant(-1)])
    return g.offer(joined)


SIZED_BY_DATA = [non_zero, compress, trim, trim, count_up, top, repeat]
UPDATES = [scatter, scatter, step, step, identity, random_graphs.concat]
CONTROL = [branch, branch, loop, loop, loop, scan, sequence]
