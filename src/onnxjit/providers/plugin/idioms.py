"""Primitives as the ONNX operators that backends expect: named where a name is faster, and with nothing implicit.

Keeping composites unexpanded would not spare this matching: most exporters spell GELU and LayerNorm out themselves.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from onnxjit.graph.dims import concrete
from onnxjit.graph.ir import Node, Value
from onnxjit.ops.common import axis_index
from onnxjit.ops.pad import pad_amounts
from onnxjit.ops.reductions import reduced_axes
from onnxjit.ops.slicing import slice_ranges
from onnxjit.ops.window import slide
from onnxjit.passes.patterns import with_constant
from onnxjit.passes.rule import producer
from onnxjit.providers.plugin.vetting import DEQUANTISE, POOLS, QUANTISE, REDUCTIONS

Uses = Mapping[Value, list[Node | None]]


class Idiom(NamedTuple):
    op: str
    operands: list[Value]
    attributes: dict[str, Any]
    absorbed: tuple[Node, ...] = ()  # the earlier nodes that it also stands for


def idiom(node: Node, uses: Uses) -> Idiom:
    """What to write for a node of fixed shapes."""
    for recognise in _RECOGNISERS.get(node.op, ()):
        if found := recognise(node, uses):
            return found
    return Idiom(node.op, list(node.reads()), node.attributes)


_Recogniser = Callable[[Node, Uses], Idiom | None]
_RECOGNISERS: dict[str, list[_Recogniser]] = {}


def _for(*ops: str) -> Callable[[_Recogniser], _Recogniser]:
    def register(recognise: _Recogniser) -> _Recogniser:
        for op in ops:
            _RECOGNISERS.setdefault(op, []).append(recognise)
        return recognise

    return register


def ints(numbers: Any) -> Value:
    return Value.of(np.array(numbers, np.int64))


def _inner(value: Value, op: str, uses: Uses) -> Node | None:
    """The node that makes `value`, if it is an `op` that nothing else reads."""
    return producer(value, op) if len(uses[value]) == 1 else None


def _with_scalar(node: Node | None) -> tuple[Value, float] | None:
    found = node and with_constant(node)
    if not node or not found or found[1].size != 1 or found[0].shape != node.output.shape:
        return None
    return found[0], float(found[1].item())


def _is_weight(value: Value) -> bool:
    dequantise = producer(value, DEQUANTISE)
    return (dequantise.input(0) if dequantise else value).is_constant


@_for("Max")
def _relu(node: Node, _: Uses) -> Idiom | None:
    found = _with_scalar(node)
    return Idiom("Relu", [found[0]], {}) if found and found[1] == 0 else None


@_for("Min")
def _clip(node: Node, uses: Uses) -> Idiom | None:
    upper = _with_scalar(node)
    raised = _inner(upper[0], "Max", uses) if upper else None
    lower = _with_scalar(raised)
    if not (upper and raised and lower and lower[1] < upper[1]):
        return None
    bounds = [Value.of(np.array(bound, node.output.dtype)) for bound in (lower[1], upper[1])]
    return Idiom("Clip", [lower[0], *bounds], {}, (raised,))


@_for("Add")
def _gemm(node: Node, uses: Uses) -> Idiom | None:
    """Only as one operator is a quantised layer with a bias computed on the integers."""
    product, bias = _inner(node.input(0), "MatMul", uses), node.input(1)
    if not product or not _is_weight(bias) or bias.shape != product.output.shape[1:]:
        return None
    x, weights = product.input(0), product.input(1)
    transpose = _inner(weights, "Transpose", uses)
    weights = transpose.input(0) if transpose else weights
    if x.rank != 2 or weights.rank != 2 or not _is_weight(weights):
        return None
    absorbed = (product, transpose) if transpose else (product,)
    return Idiom("Gemm", [x, weights, bias], {"transB": int(transpose is not None)}, absorbed)


@_for("Mul")
def _gelu(node: Node, uses: Uses) -> Idiom | None:
    """x * (1 + Erf(x / sqrt(2))) / 2, with the three factors in any order."""
    for outer, paired in (node.reads(), [*node.reads()][::-1]):
        first = _inner(paired, "Mul", uses)
        factors = [outer, *first.reads()] if first else []
        halves = [factor for factor in factors if factor.size == 1 and factor.constant == 0.5]
        for factor in factors if first and halves else ():
            x, steps = _normal_integral(factor, uses)
            if first and x and {x, factor, halves[0]} == set(factors) and x.shape == node.output.shape:
                return Idiom("Gelu", [x], {}, (first, *steps))
    return None


def _normal_integral(value: Value, uses: Uses) -> tuple[Value | None, tuple[Node, ...]]:
    """The x of `value = 1 + Erf(x / sqrt(2))`, and the nodes between them."""
    add = _inner(value, "Add", uses)
    shifted = _with_scalar(add)
    erf = _inner(shifted[0], "Erf", uses) if shifted and shifted[1] == 1 else None
    scale = erf and (_inner(erf.input(0), "Mul", uses) or _inner(erf.input(0), "Div", uses))
    scaled = _with_scalar(scale)
    if not (add and erf and scale and scaled) or (scale.op == "Div" and scaled[0] is not scale.input(0)):
        return None, ()
    is_root = math.isclose(scaled[1], math.sqrt(2 if scale.op == "Div" else 0.5), rel_tol=1e-6)
    return (scaled[0], (add, erf, scale)) if is_root else (None, ())


@_for("Mul", "Div")
def _layer_norm(node: Node, _: Uses) -> Idiom | None:
    """Spelt out in float16, the squares overflow and the epsilon vanishes."""
    centred, spread = node.input(0), node.input(1)
    reciprocal = producer(spread, "Reciprocal")
    if (node.op == "Mul") != bool(reciprocal):
        return None
    root = producer(reciprocal.input(0) if reciprocal else spread, "Sqrt")
    add = root and producer(root.input(0), "Add")
    shifted = _with_scalar(add)
    variance = _row_mean(shifted[0]) if shifted else None
    square, subtract = variance and producer(variance.input(0), "Mul"), producer(centred, "Sub")
    mean = subtract and _row_mean(subtract.input(1))
    if not (root and add and shifted and variance and square and subtract and mean):
        return None
    x = subtract.input(0)
    if mean.input(0) is not x or set(square.reads()) != {centred}:
        return None
    absorbed = (mean, subtract, square, variance, add, root, *filter(None, [reciprocal]))
    ones = Value.of(np.ones([*map(concrete, x.shape[-1:])], x.dtype))
    return Idiom("LayerNormalization", [x, ones], {"axis": x.rank - 1, "epsilon": shifted[1]}, absorbed)


def _row_mean(value: Value) -> Node | None:
    mean = producer(value, "ReduceMean")
    if not mean or not mean.attributes["keepdims"]:
        return None
    axes = reduced_axes(value.rank, mean.optional(1), mean.attributes["noop_with_empty_axes"])
    return mean if axes == [value.rank - 1] else None


@_for("Reciprocal")
def _reciprocal(node: Node, _: Uses) -> Idiom:
    return Idiom("Div", [Value.of(np.ones((), node.output.dtype)), node.input(0)], {})


@_for("Cast")
def _cast(node: Node, _: Uses) -> Idiom:
    return Idiom("Cast", [node.input(0)], {"to": node.attributes["to"]})


@_for("Reshape", "Expand")
def _to_shape(node: Node, _: Uses) -> Idiom:
    return Idiom(node.op, [node.input(0), ints(node.output.shape)], {})


@_for("Transpose")
def _transpose(node: Node, _: Uses) -> Idiom:
    rank = node.output.rank
    perm = [axis_index(axis, rank) for axis in node.attributes["perm"] or reversed(range(rank))]
    return Idiom("Transpose", [node.input(0)], {"perm": perm})


@_for("Concat", "Softmax", "Gather")
def _along_axis(node: Node, _: Uses) -> Idiom:
    return Idiom(node.op, list(node.reads()), {"axis": axis_index(node.attributes["axis"], node.input(0).rank)})


@_for("Slice")
def _slice(node: Node, _: Uses) -> Idiom:
    x = node.input(0)
    ranges = slice_ranges(x.shape, node.input(1), node.input(2), node.optional(3), node.optional(4))
    starts, steps, sizes = np.array(ranges, np.int64).T
    ends = starts + (sizes - 1) * steps + np.sign(steps)
    # An end of -1 would mean the last element, and not the place before the first.
    ends = np.where(ends < 0, -1 - np.array(x.shape), ends)
    return Idiom("Slice", [x, *map(ints, (starts, ends, range(x.rank), steps))], {})


@_for("Pad")
def _pad(node: Node, _: Uses) -> Idiom:
    x, fill = node.input(0), node.optional(2)
    amounts = np.array(pad_amounts(x.rank, node.input(1), node.optional(3))).T.ravel()
    scalar = fill.known().reshape(()) if fill else np.zeros((), x.dtype)
    return Idiom("Pad", [x, ints(amounts), Value.of(scalar)], {"mode": "constant"})


@_for(*REDUCTIONS)
def _reduction(node: Node, _: Uses) -> Idiom:
    x = node.input(0)
    axes = reduced_axes(x.rank, node.optional(1), node.attributes["noop_with_empty_axes"])
    if not axes:
        return Idiom("Reshape", [x, ints(x.shape)], {})
    return Idiom(node.op, [x, ints(axes)], {"keepdims": node.attributes["keepdims"]})


@_for("Conv", *POOLS)
def _sliding(node: Node, _: Uses) -> Idiom:
    stated, sizes = node.attributes, node.input(0).shape[2:]
    kernel = [*map(concrete, node.input(1).shape[2:])] if node.op == "Conv" else stated["kernel_shape"]
    geometry = {
        name: stated[name] for name in ("auto_pad", "ceil_mode", "dilations", "pads", "strides") if name in stated
    }
    window = slide(sizes, kernel, is_pool=node.op in POOLS, **geometry)
    # Further padding takes the place of `ceil_mode`.
    axes = zip(window.reach([*map(concrete, window.output)]), sizes, window.pads_begin, window.pads_end, strict=True)
    ends = [max(concrete(end), concrete(reach - size - begin)) for reach, size, begin, end in axes]
    attributes = {"kernel_shape": kernel, "strides": window.strides, "pads": [*window.pads_begin, *ends]}
    attributes |= {name: stated[name] for name in ("group", "count_include_pad") if name in stated}
    if node.op == "Conv":
        attributes["dilations"] = window.dilations
    return Idiom(node.op, list(node.reads()), attributes)


@_for(QUANTISE, DEQUANTISE)
def _quantisation(node: Node, _: Uses) -> Idiom:
    x, scale, zero = node.input(0), node.input(1).known(), node.optional(2)
    shape = () if scale.size == 1 else (scale.size,)
    zeros = zero.known() if zero else np.zeros((), (node.output if node.op == QUANTISE else x).dtype)
    zeros = zeros.reshape(()) if zeros.size == 1 else zeros
    parameters = [Value.of(scale.reshape(shape)), Value.of(np.broadcast_to(zeros, shape))]
    return Idiom(node.op, [x, *parameters], {"axis": axis_index(node.attributes["axis"], x.rank)} if shape else {})
