"""`onnxjit.Forest`, the one primitive behind every tree ensemble.

It takes `x`, [rows, features] of float32 or float64, and then the `Tables`, which are constants.
Each row walks from every root to a leaf. The result is [rows, targets], in the type of `x`:
the `aggregate` ("sum", "min" or "max") of those leaves' rows of `leaf_values`.

A root or a child `c` names the branch `c` if it is at least 0, and otherwise the leaf `~c`.
A branch's children come after it, so every walk ends. Branches and leaves may have several parents.

A branch goes to its true child if `x[row, feature] <mode> threshold` holds by IEEE 754 (for NaN,
only `NOT_EQUAL` does), or if the feature is NaN and `missing_goes_true` is set.
"""

import enum
from typing import NamedTuple

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import operator, require


class Mode(enum.IntEnum):
    """With the codes of ONNX's TreeEnsemble."""

    LESS_OR_EQUAL = 0
    LESS = 1
    GREATER_OR_EQUAL = 2
    GREATER = 3
    EQUAL = 4
    NOT_EQUAL = 5
    MEMBER = 6  # the feature equals one of the branch's members; its threshold is not used


class Tables(NamedTuple):
    feature: Array  # int32 [branches]
    threshold: Array  # [branches], in the type of x
    mode: Array  # uint8 [branches]
    missing_goes_true: Array  # bool [branches]
    true_child: Array  # int32 [branches]
    false_child: Array  # int32 [branches]
    roots: Array  # int32 [trees], of which there is at least one
    leaf_values: Array  # [leaves, targets], in the type of x
    member_starts: Array  # int32 [branches + 1]: branch i has members[member_starts[i] : member_starts[i + 1]]
    members: Array  # in the type of x; often empty


AGGREGATES: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}
_COMPARISONS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)
# Rows are walked in blocks whose leaf values take about this many elements.
_BLOCK_ELEMENTS = 1 << 20


def table_types(dtype: DType) -> list[DType]:
    index = dtypes.INT32
    return [index, dtype, dtypes.UINT8, dtypes.BOOL, index, index, index, dtype, index, dtype]


def _result_type(x: Array | Value, tables: Tables, aggregate: str) -> TensorType:
    """Checks all that a kernel relies on to stay within the tables and the input."""
    require(aggregate in AGGREGATES, f"there is no aggregate {aggregate!r}")
    require(len(x.shape) == 2 and x.dtype in (dtypes.FLOAT32, dtypes.FLOAT64), "the input must be a matrix of floats")
    require([table.dtype for table in tables] == table_types(x.dtype), "a table has the wrong type")
    branches = tables.feature.size
    require(all(table.shape == (branches,) for table in tables[:6]), "the branches' tables must have one length")
    require(tables.roots.ndim == 1 and tables.roots.size and tables.leaf_values.ndim == 2, "it needs roots and leaves")
    require(tables.mode.max(initial=0) <= max(Mode), "a node has an unknown mode")
    for links in (tables.roots, tables.true_child, tables.false_child):
        require(((~links < len(tables.leaf_values)) & (links < branches)).all(), "a link leads to no node")
    for children in (tables.true_child, tables.false_child):
        require(((children < 0) | (children > np.arange(branches))).all(), "a child comes before its parent")
    bounds = np.diff(tables.member_starts, prepend=0, append=tables.members.size)
    require(bounds.shape == (branches + 2,) and bounds.min() >= 0, "the member sets are out of order")
    require(tables.feature.min(initial=0) >= 0, "a node reads a negative feature")
    needed = int(tables.feature.max(initial=-1)) + 1
    require(x.shape[1] >= needed, f"the trees need {needed} features")
    return TensorType(x.dtype, (x.shape[0], tables.leaf_values.shape[1]))


@operator("onnxjit.Forest")
def forest(x: Array, *arrays: Array, aggregate: str) -> Array:
    tables = Tables(*arrays)
    _result_type(x, tables, aggregate)
    result = np.empty((len(x), tables.leaf_values.shape[1]), x.dtype)
    block = 1 + _BLOCK_ELEMENTS // max(tables.roots.size * result.shape[1], 1)
    for start in range(0, len(x), block):
        reached = tables.leaf_values[_leaves(x[start : start + block], tables)]
        result[start : start + block] = AGGREGATES[aggregate].reduce(reached, axis=0)
    return result


@forest.infer
def _forest_type(x: Value, *tables: Value, aggregate: str) -> TensorType:
    return _result_type(x, Tables(*(table.array() for table in tables)), aggregate)


def _leaves(x: Array, tables: Tables) -> Array:
    """The leaf that each row reaches in each tree, as [trees, rows]. All walks take a step at once."""
    nodes = tables.roots.repeat(len(x))
    modes = np.flatnonzero(np.bincount(tables.mode)).tolist()
    walking = np.flatnonzero(nodes >= 0)
    while walking.size:
        branches = nodes[walking]
        values = x[walking % len(x), tables.feature[branches]]
        goes_true = np.isnan(values) & tables.missing_goes_true[branches]
        for mode in modes:
            goes_true |= (tables.mode[branches] == mode) & _holds(mode, values, branches, tables)
        nodes[walking] = np.where(goes_true, tables.true_child[branches], tables.false_child[branches])
        walking = walking[nodes[walking] >= 0]
    return ~nodes.reshape(tables.roots.size, len(x))


def _holds(mode: int, values: Array, branches: Array, tables: Tables) -> Array:
    if mode != Mode.MEMBER:
        return _COMPARISONS[mode](values, tables.threshold[branches])
    starts, ends = tables.member_starts[branches], tables.member_starts[branches + 1]
    found = np.zeros(len(values), bool)
    for offset in range((ends - starts).max()):
        found |= (starts + offset < ends) & (tables.members.take(starts + offset, mode="clip") == values)
    return found
