"""Chains of operators that only move elements."""

import numpy as np

from onnxjit.graph.dims import Dim, concrete
from onnxjit.graph.ir import Node, Value
from onnxjit.ops.common import axis_index
from onnxjit.ops.pad import pad_amounts
from onnxjit.ops.slicing import slice_ranges
from onnxjit.passes.patterns import is_all, named_axes
from onnxjit.passes.rule import Rewriter, producer, rule

# The end of a backward slice that includes the first element.
_BEFORE_FIRST = int(np.iinfo(np.int64).min)

Bounds = tuple[Dim, Dim, Dim]  # a Slice's start, end and step on one axis


@rule("Reshape")
def merge_reshapes(b: Rewriter, node: Node) -> Value | None:
    first = producer(node.input(0), "Reshape")
    return b.reshaped(first.input(0), node.output.shape) if first else None


@rule("Expand")
def merge_expands(b: Rewriter, node: Node) -> Value | None:
    first = producer(node.input(0), "Expand")
    return b.expanded(first.input(0), node.output.shape) if first else None


@rule("Gather")
def gather_by_slicing(b: Rewriter, node: Node) -> Value | None:
    """One constant index selects a view, which needs no check at run time."""
    x, indices = node.input(0), node.input(1).constant
    axis = axis_index(node.attributes["axis"], x.rank)
    length = x.shape[axis]
    if indices is None or indices.size != 1 or not isinstance(length, int) or not -length <= indices.item() < length:
        return None
    start = indices.item() % length
    return b.reshaped(b.Slice(x, [start], [start + 1], [axis]), node.output.shape)


@rule("Slice")
def merge_slices(b: Rewriter, node: Node) -> Value | None:
    """Where both slice one axis, its positions must be fixed: otherwise each clamp could need a guard."""
    first = producer(node.input(0), "Slice")
    if first is None:
        return None
    inner, outer = _bounds(first), _bounds(node)
    merged = inner | outer
    for axis in inner.keys() & outer.keys():
        if not all(isinstance(dim, int) for dim in (first.input(0).shape[axis], *inner[axis], *outer[axis])):
            return None
        merged[axis] = _composed(first, node, axis)
    starts, ends, steps = zip(*merged.values(), strict=True)
    return b.Slice(first.input(0), starts, ends, list(merged), steps)


def _bounds(node: Node) -> dict[int, Bounds]:
    axes, given_steps = named_axes(node), node.optional(4)
    steps = given_steps.ints() if given_steps else [1] * len(axes)
    return dict(zip(axes, zip(node.input(1).ints(), node.input(2).ints(), steps, strict=True), strict=True))


def _composed(first: Node, second: Node, axis: int) -> Bounds:
    inner, outer = (
        slice_ranges(node.input(0).shape, node.input(1), node.input(2), *node.inputs[3:])[axis]
        for node in (first, second)
    )
    if concrete(outer.size) == 0:
        return 0, 0, 1
    start, step = inner.start + outer.start * inner.step, inner.step * outer.step
    end = concrete(start + outer.size * step)
    return start, end if end >= 0 else _BEFORE_FIRST, step


@rule("Conv")
def pad_within_convolution(b: Rewriter, node: Node) -> Value | None:
    """A Pad that puts zeros around the spatial axes becomes part of the convolution's own padding."""
    pad, auto_pad = producer(node.input(0), "Pad"), node.attributes["auto_pad"]
    if pad is None or pad.attributes["mode"] != "constant" or auto_pad.startswith("SAME"):
        return None
    fill = pad.optional(2)
    if fill and not is_all(fill, 0):
        return None
    befores, afters = zip(*pad_amounts(pad.output.rank, pad.input(1), pad.optional(3)), strict=True)
    if not all(isinstance(amount, int) and amount >= 0 for amount in befores + afters) or any(befores[:2] + afters[:2]):
        return None
    pads = np.array(befores[2:] + afters[2:])
    if node.attributes["pads"] and auto_pad != "VALID":
        pads += node.attributes["pads"]
    return b.like(node, pad.input(0), *node.inputs[1:], auto_pad="NOTSET", pads=pads.tolist())
