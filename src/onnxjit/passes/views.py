"""The few rewrites of operators that only move elements. Lowering composes the others as views, at no cost."""

import numpy as np

from onnxjit.graph.dims import same
from onnxjit.graph.ir import Node, Value
from onnxjit.ops.pad import pad_amounts
from onnxjit.ops.shapes import permutation
from onnxjit.passes.patterns import is_all
from onnxjit.passes.rule import Rewriter, producer, rule


@rule("Reshape")
def merge_reshapes(b: Rewriter, node: Node) -> Value | None:
    """The shape in between may need a copy, or have more axes than a provider takes."""
    first = producer(node.input(0), "Reshape")
    return b.reshaped(first.input(0), node.output.shape) if first else None


@rule("Transpose")
def transpose_by_reshaping(b: Rewriter, node: Node) -> Value | None:
    """Moving axes of size 1 moves no element, so the Reshapes on either side can merge."""
    x = node.input(0)
    long_axes = [axis for axis in permutation(x.rank, node.attributes["perm"]) if not same(x.shape[axis], 1)]
    return b.reshaped(x, node.output.shape) if long_axes == sorted(long_axes) else None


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
