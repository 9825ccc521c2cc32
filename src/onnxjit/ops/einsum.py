"""Einsum, as diagonals, sums and matrix products."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, product, same_shape
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import operator, require
from onnxjit.ops.common import Tensor, broadcast, widened
from onnxjit.ops.layers import positions, reshape, transpose, widen
from onnxjit.ops.matmul import numeric_dtype

# A label is a letter. The axes under an ellipsis are labelled "-1", "-2" and so on from the back.
Labels = list[str]

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Equation(NamedTuple):
    inputs: list[Labels]
    output: Labels
    sizes: dict[str, Dim]


def _split(term: str) -> tuple[str, str, str]:
    match = _TERM.fullmatch(term)
    if match is None:
        raise ValueError(f"{term!r} is not a term of an equation")
    return match[1], match[2] or "", match[3]


def _input_labels(term: str, rank: int) -> Labels:
    before, ellipsis, after = _split(term)
    spare = rank - len(before + after)
    require(spare >= 0 if ellipsis else spare == 0, f"the term {term!r} does not fit an operand of rank {rank}")
    return [*before, *map(str, range(-spare, 0)), *after]


def _parse(equation: str, operands: Sequence[Tensor]) -> _Equation:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    require(len(terms) == len(operands), f"the equation has {len(terms)} terms for {len(operands)} operands")
    inputs = [_input_labels(term, len(operand.shape)) for term, operand in zip(terms, operands, strict=True)]
    sizes: dict[str, Dim] = {}
    for labels, operand in zip(inputs, operands, strict=True):
        for label, size in zip(labels, operand.shape, strict=True):
            require(size == operand.shape[labels.index(label)], f"the axes of the diagonal {label!r} differ in size")
            (sizes[label],) = broadcast([sizes.get(label, 1)], [size])
    unnamed = sorted((label for label in sizes if not label.isalpha()), key=int)
    if not arrow:
        once = sorted(label for label in sizes if label.isalpha() and left.count(label) == 1)
        return _Equation(inputs, unnamed + once, sizes)
    before, ellipsis, after = _split(right)
    output = [*before, *(unnamed if ellipsis else ()), *after]
    require(len(set(output) & set(sizes)) == len(output), "each output label must come from an input, and occur once")
    return _Equation(inputs, output, sizes)


@operator("Einsum")
def einsum(*operands: Array, equation: str) -> Array:
    dtype = numeric_dtype(*operands)
    inputs, output, sizes = _parse(equation, operands)
    number = list(sizes).index
    arguments: list[object] = []
    for operand, labels in zip(operands, inputs, strict=True):
        arguments += [widened(operand), [number(label) for label in labels]]
    arguments.append([number(label) for label in output])
    return np.asarray(np.einsum(*arguments, optimize=len(operands) > 2)).astype(dtype)  # type: ignore[call-overload]


@einsum.infer
def _einsum_type(*operands: Value, equation: str) -> TensorType:
    _, output, sizes = _parse(equation, operands)
    return TensorType(numeric_dtype(*operands), tuple(sizes[label] for label in output))


class _Factor(NamedTuple):
    value: Value
    labels: Labels

    def sizes(self, labels: Labels) -> list[Dim]:
        return [self.value.shape[self.labels.index(label)] for label in labels]

    def ordered(self, b: Builder, labels: Labels) -> Value:
        return transpose(b, self.value, [self.labels.index(label) for label in labels])

    def diagonals(self, b: Builder) -> "_Factor":
        """With each label once."""
        labels = list(dict.fromkeys(self.labels))
        if labels == self.labels:
            return self
        offsets = b.dims(0)
        for axis, label in enumerate(self.labels):
            coordinates = positions(b, self.value.shape[axis], labels.index(label), len(labels))
            offsets = b.Add(offsets, b.Mul(coordinates, b.dims(product(self.value.shape[axis + 1 :]))))
        return _Factor(b.Gather(reshape(b, self.value, [self.value.size]), offsets), labels)

    def summed_to(self, b: Builder, kept: Collection[str]) -> "_Factor":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        value = b.ReduceSum(self.value, axes, keepdims=0) if axes else self.value
        return _Factor(value, [label for label in self.labels if label in kept])


@einsum.expand
def _einsum_as_products(b: Builder, *operands: Value, equation: str) -> Value | None:
    dtype = numeric_dtype(*operands)
    inputs, output, _ = _parse(equation, operands)
    if dtypes.widened(dtype).itemsize < 4:
        return None
    result, *others = (_Factor(widen(b, x), labels).diagonals(b) for x, labels in zip(operands, inputs, strict=True))
    while others:
        factor = others.pop(0)
        kept = set(output).union(*(other.labels for other in others))
        left, right = result.summed_to(b, {*kept, *factor.labels}), factor.summed_to(b, {*kept, *result.labels})
        result = _contract(b, left, right, kept)
    return b.cast(result.summed_to(b, output).ordered(b, output), dtype)


def _contract(b: Builder, left: _Factor, right: _Factor, kept: set[str]) -> _Factor:
    """The product of two factors, summed over the labels that they share and that are not kept."""
    shared = [label for label in left.labels if label in right.labels]
    batch = [label for label in shared if label in kept]
    inner = [label for label in shared if label not in kept]
    rows = [label for label in left.labels if label not in shared]
    columns = [label for label in right.labels if label not in shared]
    depths = broadcast(left.sizes(inner), right.sizes(inner))

    def matrices(factor: _Factor, first: Labels, second: Labels) -> Value:
        labels = batch + first + second
        sizes = dict(zip(labels, factor.sizes(labels), strict=True)) | dict(zip(inner, depths, strict=True))
        value, shape = factor.ordered(b, labels), list(sizes.values())
        value = value if same_shape(value.shape, shape) else b.Expand(value, shape)
        matrix = [product(sizes[label] for label in group) for group in (first, second)]
        return reshape(b, value, factor.sizes(batch) + matrix)

    multiply = b.MatMul if inner else b.Mul
    y = multiply(matrices(left, rows, inner), matrices(right, inner, columns))
    return _Factor(reshape(b, y, [*y.shape[:-2], *left.sizes(rows), *right.sizes(columns)]), batch + rows + columns)
