"""Reading the parameters of QuantizeLinear and DequantizeLinear nodes, and applying them to other data."""

from collections.abc import Callable
from typing import NamedTuple

from onnxjit.graph.dims import same
from onnxjit.graph.ir import Node, Value
from onnxjit.ops.common import axis_index
from onnxjit.passes.rule import Rewriter, producer


class Quantiser(NamedTuple):
    node: Node
    data: Value
    scale: Value
    zero_point: Value | None
    axis: int | None  # None where one scale serves the whole tensor
    block_size: int  # 0 unless the parameters have the data's rank, with one entry for each block along `axis`

    @property
    def is_constant(self) -> bool:
        return all(value.is_constant for value in self.node.reads())

    def apply(self, b: Rewriter, data: Value) -> Value:
        if self.axis is None:
            scalars = self.with_parameters(lambda parameter: b.reshaped(parameter, ()))
            return b.like(self.node, data, scalars.scale, scalars.zero_point, axis=1, block_size=0)
        return b.like(self.node, data, self.scale, self.zero_point, axis=self.axis, block_size=self.block_size)

    def with_parameters(self, change: Callable[[Value], Value]) -> "Quantiser":
        return self._replace(scale=change(self.scale), zero_point=self.zero_point and change(self.zero_point))


def has_matching_parameters(node: Node) -> bool:
    """The rules leave alone a node with one scale for many zero points, or the reverse."""
    scale, zero_point = node.input(1), node.optional(2)
    return zero_point is None or same(scale.size, zero_point.size)


def quantiser(node: Node) -> Quantiser:
    data, scale, zero_point = node.input(0), node.input(1), node.optional(2)
    if same(scale.size, 1):
        return Quantiser(node, data, scale, zero_point, None, 0)
    axis = axis_index(node.attributes["axis"], data.rank)
    return Quantiser(node, data, scale, zero_point, axis, node.attributes["block_size"])


def dequantiser_of(value: Value | None) -> Quantiser | None:
    node = producer(value, "DequantizeLinear")
    return quantiser(node) if node and has_matching_parameters(node) else None
