"""Random small graphs with open dims.

A graph grows one node at a time. Every value carries its contents for each of several feeds, and a
node is kept only if plain evaluation accepts it on all of them, so the recipes need no shape logic.
"""

import itertools
import random
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from support import IR_VERSION

import onnxjit.ops.catalogue  # noqa: F401 (registers the operators)
from onnxjit.errors import Fail
from onnxjit.graph.interpreter import run_node

FEEDS, ATTEMPTS = 4, 8
DTYPES = [np.float32] * 6 + [np.float16, np.float64, np.int32, np.int64, np.uint8, np.int8, np.bool_]
FIXED_SIZES = [1, 1, 2, 3, 4, 5, 8, 16, 19, 32]
OPEN_SIZES = [0, 1, 1, 2, 2, 3, 4, 7, 9, 17, 35]
MAX_ELEMENTS, MAX_MAGNITUDE = 50_000, 500

# A rounding error in the operand of one of these could change its result by any amount.
ABRUPT = {"Floor", "Round", "Sign", "Less", "Equal", "GreaterOrEqual", "Cast", "ArgMax", "ArgMin", "Mod", "Div"}
ABRUPT |= {"QuantizeLinear", "Sqrt", "Log", "ReduceProd", "NonZero"}
ROUNDING = {"Tanh", "Sigmoid", "Erf", "Exp", "Sin", "Softmax", "LogSoftmax", "ReduceMean", "AveragePool", "Sqrt"}
ROUNDING |= {"Log", "Div", "ReduceL2", "GlobalAveragePool"}


class Unsuitable(Exception):
    """A recipe does not fit the operands that it drew."""


@dataclass(eq=False)
class Sample:
    name: str
    arrays: list  # one for each feed
    tolerance: float = 0  # relative to the largest element of the graph

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    def least(self, axis):
        return min(array.shape[axis] for array in self.arrays)

    def fixed_shape(self):
        """With 1 for each size that varies."""
        return [sizes[0] if len(set(sizes)) == 1 else 1 for sizes in zip(*(a.shape for a in self.arrays), strict=True)]


class RandomGraph:
    dtypes, open_sizes, most_steps = DTYPES, OPEN_SIZES, 10

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.pick = self.random.choice
        # Windows and gathers refuse the smallest sizes, so some graphs go without.
        sizes = self.open_sizes[self.pick([0, 0, 1, 5]) :]
        self.symbols = {name: [self.pick(sizes) for _ in range(FEEDS)] for name in "nmk"}
        self.inputs, self.ports, self.weights, self.nodes, self.values = [], [], [], [], []
        self.magnitude, self.names = 1, (f"v{number}" for number in itertools.count())
        dtype = self.pick(self.dtypes)
        shape = [
            self.pick([*"nmk", *self.random.sample(FIXED_SIZES, 4)]) for _ in range(self.pick([1, 2, 2, 3, 3, 3, 4, 4]))
        ]
        self.values.append(self.input(dtype, shape))
        for _ in range(self.pick([0, 1, 2])):
            part = [self.pick([size, size, 1]) for size in shape[self.random.randrange(len(shape)) :]]
            self.values.append(self.input(dtype, part))
        for _ in range(self.random.randint(2, self.most_steps)):
            self.grow()
        read = names_read(self.nodes)
        computed = [value for value in self.values if value not in self.inputs]
        self.outputs = [value for value in computed if value.name not in read or self.random.random() < 0.15]

    def recipe(self):
        return self.pick(RECIPES)

    def grow(self, x=None):
        """A new value, made from x if that is given."""
        while True:
            recipe = self.recipe()
            if any(self._attempt(recipe, x or self.operand()) for _ in range(ATTEMPTS)):
                return self.values[-1]

    def _attempt(self, recipe, x):
        lengths = [(items, len(items)) for items in (self.nodes, self.values, self.weights, self.inputs, self.ports)]
        try:
            self.values.append(recipe(self, x))
        except (Fail, Unsuitable):
            for items, length in lengths:
                del items[length:]
            return False
        return True

    def model(self):
        outputs = [helper.make_empty_tensor_value_info(value.name) for value in self.outputs]
        graph = helper.make_graph(self.nodes, "g", self.ports, outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=IR_VERSION)

    def feeds(self, number):
        return {value.name: value.arrays[number] for value in self.inputs}

    def arbitrary_feeds(self):
        """Sizes that the graph was not built for, and that it may well refuse."""
        symbols = {name: self.pick([0, 1, 2, 3]) for name in self.symbols}
        feeds = {}
        for value, port in zip(self.inputs, self.ports, strict=True):
            shape = [symbols.get(dim.dim_param, dim.dim_value) for dim in port.type.tensor_type.shape.dim]
            feeds[value.name] = self.data(value.dtype, shape)
        return feeds

    def data(self, dtype, shape, low=-4, high=4):
        """Small numbers, whose sums and products are exact in any order."""
        kind = np.dtype(dtype).kind
        low, high = {"b": (0, 1), "u": (max(low, 0), high)}.get(kind, (low, high))
        return np.asarray(self.numbers.integers(low, high + 1, shape) / (2 if kind == "f" else 1)).astype(dtype)

    def input(self, dtype, shape, **limits):
        sizes = [[self.symbols[d][feed] if d in self.symbols else d for d in shape] for feed in range(FEEDS)]
        if max(map(np.prod, sizes)) > MAX_ELEMENTS:
            return self.input(dtype, shape[1:], **limits)
        value = Sample(f"x{len(self.inputs)}", [self.data(dtype, each, **limits) for each in sizes])
        self.inputs.append(value)
        self.ports.append(helper.make_tensor_value_info(value.name, code_of(dtype), shape))
        return value

    def constant(self, contents, dtype=np.int64):
        value = Sample(f"w{len(self.weights)}", [np.asarray(contents, dtype)] * FEEDS)
        self.weights.append(numpy_helper.from_array(value.arrays[0], value.name))
        return value

    def parameter(self, dtype, shape, **limits):
        """Stored or fed."""
        if self.random.random() < 0.3:
            return self.input(dtype, shape, **limits)
        return self.constant(self.data(dtype, shape, **limits), dtype)

    def operand(self):
        return self.pick([self.values[-1], self.values[-1], self.pick(self.values)])

    def partner(self, x):
        """Something that may well broadcast against x."""
        if self.random.random() < 0.7:
            return self.pick([value for value in self.values if value.dtype == x.dtype])
        shape = [self.pick([size, 1]) for size in x.fixed_shape()[self.random.randint(0, x.rank) :]]
        return self.parameter(x.dtype, shape)

    def axis(self, x):
        if not x.rank:
            raise Unsuitable
        return self.random.randrange(-x.rank, x.rank)

    def axes(self, x):
        return sorted({self.axis(x) % x.rank for _ in range(self.pick([1, 1, 2, 4]))})

    def node(self, op, *operands, **attributes):
        tolerance = max(operand.tolerance for operand in operands)
        if tolerance and op in ABRUPT:
            raise Unsuitable
        arrays = [run_node(op, op, [x.arrays[i] for x in operands], attributes, 1)[0] for i in range(FEEDS)]
        if any(array.size > MAX_ELEMENTS or array.ndim != arrays[0].ndim for array in arrays):
            raise Unsuitable
        if arrays[0].dtype.kind == "f":
            numbers = np.concatenate([array.ravel() for array in arrays]).astype(np.float64)
            magnitude = np.abs(numbers).max(initial=0)
            if not magnitude <= MAX_MAGNITUDE:
                raise Unsuitable
            self.magnitude = max(self.magnitude, magnitude)
            if tolerance or may_be_rounded(op, numbers):
                tolerance = max(tolerance, 1e-2 if arrays[0].dtype == np.float16 else 2e-5)
        value = Sample(next(self.names), arrays, tolerance)
        self.nodes.append(helper.make_node(op, [operand.name for operand in operands], [value.name], **attributes))
        return value


def may_be_rounded(op, numbers):
    """Whatever passes fits in a float16."""
    return op in ROUNDING or not (np.abs(numbers) <= 64).all() or (numbers * 16 % 1).any()


def names_read(nodes):
    """By these nodes or in their subgraphs."""
    names = {name for node in nodes for name in node.input}
    for graph in (attribute.g for node in nodes for attribute in node.attribute):
        names |= names_read(graph.node) | {output.name for output in graph.output}
    return names


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def need(condition):
    if not condition:
        raise Unsuitable


def unary(g, x):
    floats = ["Neg", "Abs", "Relu", "Floor", "Round", "Sign", "Tanh", "Sigmoid", "Erf", "Exp", "Sin", "Sqrt", "Log"]
    ops = {"f": floats, "i": ["Neg", "Abs", "Sign", "BitwiseNot"], "u": ["Sign", "BitwiseNot"], "b": ["Not"]}
    return g.node(g.pick(ops[x.dtype.kind]), x)


def binary(g, x):
    numbers = ["Add", "Add", "Sub", "Mul", "Mul", "Div", "Min", "Max", "Less", "Equal", "GreaterOrEqual"]
    ops = {"f": numbers, "b": ["And", "Or", "Xor", "Equal"]}.get(x.dtype.kind, [*numbers, "Mod", "BitwiseXor"])
    return g.node(g.pick(ops), *g.random.sample([x, g.partner(x)], 2))


def divide(g, x):
    need(x.dtype != bool)
    divisor = g.node("BitwiseOr" if x.dtype.kind in "iu" else "Max", g.partner(x), g.constant(1, x.dtype))
    return g.node("Div" if x.dtype.kind == "f" else g.pick(["Div", "Mod"]), x, divisor)


def where(g, x):
    condition = g.node("Cast", g.pick(g.values), to=TensorProto.BOOL)
    return g.node("Where", condition, *g.random.sample([x, g.partner(x)], 2))


def cast(g, x):
    dtype = np.dtype(g.pick(DTYPES))
    if x.dtype.kind == "f" and dtype.kind in "iu":
        need(all(((array >= 0) & (array < 127)).all() for array in x.arrays) or dtype.itemsize > 1)
    return g.node("Cast", x, to=code_of(dtype))


def reduce(g, x):
    ops = ["ReduceMax", "ReduceMin"]
    if x.dtype.kind == "f" or x.dtype.itemsize > 1:
        ops += ["ReduceSum", "ReduceSum", "ReduceSum", "ReduceMean", "ReduceProd", "ReduceSumSquare"]
    return g.node(g.pick(ops), x, g.constant(g.axes(x)), keepdims=g.pick([0, 1, 1]))


def centre(g, x):
    return g.node("Sub", x, reduce(g, x))


def extreme_position(g, x):
    need(x.dtype != bool)
    op = g.pick(["ArgMax", "ArgMin"])
    return g.node(op, x, axis=g.axis(x), keepdims=g.pick([0, 1]), select_last_index=g.pick([0, 1]))


def softmax(g, x):
    need(x.dtype.kind == "f")
    return g.node(g.pick(["Softmax", "Softmax", "LogSoftmax"]), x, axis=g.axis(x))


def transpose(g, x):
    need(x.rank > 1)
    return g.node("Transpose", x, perm=g.random.sample(range(x.rank), x.rank))


def reshape(g, x):
    need(x.rank < 5)
    match g.random.randrange(5):
        case 0:
            return g.node("Flatten", x, axis=g.axis(x))
        case 1:
            return g.node("Unsqueeze", x, g.constant([g.random.randint(0, x.rank)]))
        case 2:
            return g.node("Squeeze", x, g.constant([g.axis(x)]))
        case 3:
            return g.node("Reshape", x, g.node("Shape", g.pick(g.values)), allowzero=1)
    kept = [0] * g.random.randint(0, x.rank)
    return g.node("Reshape", x, g.constant(kept + g.pick([[-1], [-1, 2], [2, -1], [-1, 4], [-1, 1]])))


def expand(g, x):
    need(x.rank < 5)
    if g.random.random() < 0.3:
        return g.node("Tile", x, g.constant([g.pick([1, 1, 2, 3]) for _ in range(x.rank)]))
    sizes = g.pick([g.node("Shape", g.pick(g.values)), g.constant([g.pick([1, 3, 8])] + [1] * x.rank)])
    return g.node("Expand", x, sizes)


def slice_(g, x):
    axes, far = g.axes(x), 2**63 - 1
    starts, ends = (
        [g.pick(places) for _ in axes] for places in ([0, 0, 1, 2, -1, -3, far], [far, far, -1, 1, 4, -far])
    )
    steps = [g.pick([1, 1, 1, 2, 3, -1, -2, far]) for _ in axes]
    return g.node("Slice", x, *map(g.constant, (starts, ends, axes, steps)))


def pad(g, x):
    need(x.rank)
    pads = g.constant([g.pick([0, 0, 0, 1, 2, 5, -1]) for _ in range(2 * x.rank)])
    mode = g.pick(["constant", "constant", "constant", "edge", "reflect", "wrap"])
    return g.node("Pad", x, pads, *[g.parameter(x.dtype, [])] * g.pick([0, 1]), mode=mode)


def concat(g, x):
    parts = [x, *(g.pick([x, g.partner(x)]) for _ in range(g.pick([1, 1, 2])))]
    return g.node("Concat", *g.random.sample(parts, len(parts)), axis=g.axis(x))


def gather(g, x):
    axis = g.axis(x)
    limits = {"low": -x.least(axis), "high": x.least(axis) - 1}
    need(x.least(axis) and x.rank < 5)
    match g.random.randrange(4):
        case 0:
            shape = [g.random.randint(1, size) for size in x.fixed_shape() if size]
            return g.node("GatherElements", x, g.parameter(np.int64, shape, **limits), axis=axis)
        case 1:
            return g.node("GatherND", x, g.parameter(np.int64, [3, g.pick([1, 2])], low=-1, high=0))
        case 2:
            return g.node("Gather", x, g.input(np.int32, [g.pick("nmk")], **limits), axis=axis)
    return g.node("Gather", x, g.parameter(np.int64, g.pick([[], [1], [5], [2, 8]]), **limits), axis=axis)


def count(g, x):
    size = g.node("Gather", g.node("Shape", x), g.constant(g.axis(x)))
    counted = g.pick([size, g.node("Range", g.constant(g.pick([0, 1])), size, g.constant(g.pick([1, 1, 2])))])
    return g.node("Cast", counted, to=code_of(x.dtype))


def matmul(g, x):
    need(x.rank and (x.dtype.kind == "f" or x.dtype.itemsize > 1))
    if x.rank > 1 and g.random.random() < 0.4:
        order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        return g.node("MatMul", x, g.node("Transpose", g.partner(x), perm=order))
    if g.random.random() < 0.3:
        return g.node("MatMul", x, g.partner(x))
    return g.node("MatMul", x, g.parameter(x.dtype, [x.fixed_shape()[-1], g.pick(FIXED_SIZES)]))


def attend(g, x):
    need(x.rank > 1 and x.dtype.kind == "f")
    keys = g.node("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    scores = g.node("MatMul", x, keys)
    if g.random.random() < 0.5:
        scores = g.node("Add", scores, g.partner(scores))
    return g.node("MatMul", g.node("Softmax", scores), x)


def _window(g, x):
    need(3 <= x.rank <= 5)
    spatial = range(x.rank - 2)
    kernel = [g.pick([1, 2, 3]) for _ in spatial]
    window = {"kernel_shape": kernel, "strides": [g.pick([1, 1, 2]) for _ in spatial]}
    window["pads"] = [g.random.randrange(size) for size in kernel * 2]
    return window | {"dilations": [g.pick([1, 1, 2]) for _ in spatial]}


def convolve(g, x):
    need(x.dtype.kind == "f")
    window, channels = _window(g, x), x.fixed_shape()[1]
    groups = g.pick([1, 1, channels or 1])
    filters = g.pick([1, 2, 3, 8, 17]) * groups
    op = g.pick(["Conv", "Conv", "ConvTranspose"])
    shape = [filters, channels // groups] if op == "Conv" else [channels, filters // groups]
    weights = g.parameter(x.dtype, shape + window["kernel_shape"], low=-2, high=2)
    return g.node(op, x, weights, *[g.parameter(x.dtype, [filters])] * g.pick([0, 1]), group=groups, **window)


def pool(g, x):
    need(x.dtype.kind == "f")
    window = _window(g, x) | {"ceil_mode": g.pick([0, 1])}
    if g.random.random() < 0.5:
        return g.node("MaxPool", x, **window)
    return g.node("AveragePool", x, count_include_pad=g.pick([0, 1]), **window)


def quantise(g, x):
    need(x.dtype in (np.float32, np.int8, np.uint8))
    axis = g.axis(x)
    shape = g.pick([[], [x.fixed_shape()[axis]]])
    scale = g.constant(2.0 ** g.numbers.integers(-2, 2, shape), np.float32)
    if x.dtype != np.float32:
        return g.node("DequantizeLinear", x, scale, g.parameter(x.dtype, shape), axis=axis)
    zero = g.parameter(g.pick([np.int8, np.uint8]), shape)
    quantised = g.node("QuantizeLinear", x, scale, zero, axis=axis)
    return quantised if g.random.random() < 0.5 else g.node("DequantizeLinear", quantised, scale, zero, axis=axis)


RECIPES = [unary, unary, binary, binary, binary, binary, where, cast, reduce, reduce, centre, extreme_position, softmax]
RECIPES += [transpose, transpose, reshape, reshape, expand, slice_, pad, concat, gather, count]
RECIPES += [divide, matmul, matmul, attend, convolve, convolve, pool, quantise]
