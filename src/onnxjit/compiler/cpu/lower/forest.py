"""Turning a tree ensemble's tables into those that its kernel walks."""

from dataclasses import dataclass

import numpy as np

from onnxjit.compiler.cpu.kernels.forest import FEATURE, THRESHOLD, TREES_AT_ONCE, Forest
from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops import scalars
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Node
from onnxjit.ops.ml.forest import Mode, Tables
from onnxjit.providers.interface import Buffer


@dataclass
class _Branches:
    """Tests of order alone."""

    feature: Array
    threshold: Array
    mode: Array
    missing_goes_true: Array
    true_child: Array
    false_child: Array


def _by_order(tables: Tables) -> _Branches:
    """A test of equality or membership becomes a chain of tests of order."""
    columns = [np.array(table) for table in tables[:6]]
    added: list[tuple[object, ...]] = []
    for branch in np.flatnonzero(tables.mode >= Mode.EQUAL):
        feature, threshold, mode, missing, inside, outside = (table[branch] for table in tables[:6])
        start, end = tables.member_starts[branch : branch + 2]
        members = np.unique(tables.members[start:end] if mode == Mode.MEMBER else [threshold])
        missing_child = inside if missing or mode == Mode.NOT_EQUAL else outside
        if mode == Mode.NOT_EQUAL:
            inside, outside = outside, inside
        # NaN fails the first test. Any other value goes up the members until it is below one or equal to one.
        chain = [(-np.inf, Mode.GREATER_OR_EQUAL, missing_child)]
        for member in members[~np.isnan(members)]:
            chain += [(member, Mode.GREATER_OR_EQUAL, outside), (member, Mode.GREATER, inside)]
        numbers = [*range(len(tables.mode) + len(added), len(tables.mode) + len(added) + len(chain) - 1), outside]
        first, *rest = [(feature, t, m, False, n, failed) for (t, m, failed), n in zip(chain, numbers, strict=True)]
        added += rest
        for column, value in zip(columns, first, strict=True):
            column[branch] = value
    extras = zip(*added, strict=True) if added else [()] * len(columns)
    return _Branches(*(np.concatenate([c, np.array(e, c.dtype)]) for c, e in zip(columns, extras, strict=True)))


def _as_lower_bounds(branches: _Branches) -> tuple[Array, Array, Array]:
    """Signs, thresholds and [failed, held] children for tests `sign * x >= threshold`, which NaN fails."""
    flips = branches.missing_goes_true  # the kernel's test is then the opposite of the model's
    is_upward = (branches.mode >= Mode.GREATER_OR_EQUAL) != flips
    is_strict = np.isin(branches.mode, (Mode.LESS, Mode.GREATER)) != flips
    threshold = np.where(is_upward, branches.threshold, -branches.threshold)
    above = np.where(threshold == np.inf, np.nan, np.nextafter(threshold, np.array(np.inf, threshold.dtype)))
    threshold = np.where(is_strict, above, threshold)
    # The model's test never holds against NaN, so its opposite holds for every number.
    threshold[flips & np.isnan(branches.threshold)] = -np.inf
    children = np.stack([branches.false_child, branches.true_child], axis=1)
    return np.where(is_upward, 1, -1), threshold, np.where(flips[:, None], children[:, ::-1], children)


@lowers("onnxjit.Forest", fusible=False)
def forest(lowering: CpuLowering, node: Node) -> Tensor | None:
    rows, *operands = node.reads()
    tables, dtype = Tables(*(operand.array() for operand in operands)), rows.dtype
    branches = _by_order(tables)
    if not branches.feature.size:
        return None
    with np.errstate(all="ignore"):
        signs, thresholds, children = _as_lower_bounds(branches)
    used, input_numbers = np.unique(2 * branches.feature.astype(np.int64) + (signs < 0), return_inverse=True)

    combine = {"sum": "add"}.get(node.attributes["aggregate"], node.attributes["aggregate"])
    neutral = np.full((1, tables.leaf_values.shape[1]), scalars.neutral(combine, dtype), dtype)
    leaf_values = np.concatenate([tables.leaf_values, neutral])
    leaves, words = len(leaf_values), THRESHOLD + dtype.itemsize // 4
    roots = np.pad(tables.roots, (0, -tables.roots.size % TREES_AT_ONCE), constant_values=~(leaves - 1))

    nodes = np.zeros((leaves + len(children), words), np.int32)
    nodes[:leaves, :FEATURE] = np.arange(-leaves, 0)[:, None] * words
    nodes[:leaves, THRESHOLD] = np.arange(leaves)[::-1]
    nodes[leaves:, :FEATURE], nodes[leaves:, FEATURE] = children * words, input_numbers
    nodes[leaves:, THRESHOLD:] = thresholds.astype(dtype)[:, None].view(np.int32)

    def table(contents: Array) -> Tensor:
        return Tensor.of(Buffer(contents.dtype, contents.size, contents), contents.shape)

    result = lowering.allocate(dtype, node.output.shape)
    job = Forest(
        lowering.stored(lowering.read(rows)),
        table((used // 2).astype(np.int32)),
        table(np.where(used % 2, -1, 1).astype(dtype)),
        table(nodes).narrowed(0, leaves, len(children)),
        table((roots * words).astype(np.int32)),
        table(leaf_values),
        combine,
        result,
    )
    lowering.add(job)
    return result
