"""Turning ONNX's two encodings of a tree ensemble into the tables of `onnxjit.Forest`, checking them on the way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnxjit import limits
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.operator import require
from onnxjit.ops.ml.forest import AGGREGATES, Mode, Tables, table_types

# What a leaf holds for a target that it does not vote on.
NO_VOTE = {"sum": 0.0, "min": np.inf, "max": -np.inf}

_LEAF = -1
_MODE_CODES = {
    "LEAF": _LEAF,
    "BRANCH_LEQ": Mode.LESS_OR_EQUAL,
    "BRANCH_LT": Mode.LESS,
    "BRANCH_GTE": Mode.GREATER_OR_EQUAL,
    "BRANCH_GT": Mode.GREATER,
    "BRANCH_EQ": Mode.EQUAL,
    "BRANCH_NEQ": Mode.NOT_EQUAL,
}


class Structure(NamedTuple):
    """The trees, linked as `Tables` are, but with their branches in any order."""

    feature: Array
    threshold: Array
    mode: Array
    missing_goes_true: Array
    children: Array  # [2, branches]: the true ones, then the false ones
    roots: Array
    leaves: int
    member_owners: Array  # the branch that each member belongs to
    members: Array


class Votes(NamedTuple):
    """Each gives one leaf a weight for one target."""

    leaf: Array
    target: Array
    weight: Array


def integers(values: Sequence[int] | Array | None) -> Array:
    return np.array(() if values is None else values, np.int64).ravel()


def numbers(listed: Sequence[float] | None, tensor: Array | None) -> Array:
    """An attribute that may be given either as a list of float32 or as a tensor."""
    return np.array(listed or (), np.float32) if tensor is None else tensor.ravel()


def _same_length(kind: str, *columns: Array) -> None:
    lengths = sorted({len(column) for column in columns})
    require(len(lengths) == 1, f"the attributes that describe the {kind} have different lengths: {lengths}")


def _within(indices: Array, count: int) -> Array:
    return (indices >= 0) & (indices < count)


def _flags(values: list[int] | None, count: int) -> Array:
    """As in onnxruntime, those that are left out are false."""
    stated = values or []
    return integers(stated + [0] * (count - len(stated))) != 0


@dataclass(kw_only=True)
class IndexedNodes:
    """The attributes of TreeEnsemble, which lists branches and leaves apart and links them by position."""

    leaf_targetids: list[int]
    leaf_weights: Array
    membership_values: Array | None = None
    nodes_falseleafs: list[int]
    nodes_falsenodeids: list[int]
    nodes_featureids: list[int]
    nodes_hitrates: Array | None = None
    nodes_missing_value_tracks_true: list[int] | None = None
    nodes_modes: Array
    nodes_splits: Array
    nodes_trueleafs: list[int]
    nodes_truenodeids: list[int]
    tree_roots: list[int]

    def read(self) -> tuple[Structure, Votes]:
        feature, mode, threshold = (
            integers(self.nodes_featureids),
            integers(self.nodes_modes),
            self.nodes_splits.ravel(),
        )
        missing = _flags(self.nodes_missing_value_tracks_true, len(mode))
        links = [integers(self.nodes_truenodeids), integers(self.nodes_falsenodeids)]
        leaf_flags = [integers(self.nodes_trueleafs), integers(self.nodes_falseleafs)]
        _same_length("nodes", feature, mode, threshold, missing, *links, *leaf_flags)
        require(_within(mode, len(Mode)).all(), "a node has an unknown mode")
        targets, weights = integers(self.leaf_targetids), self.leaf_weights.ravel()
        _same_length("leaves", targets, weights)
        positions, is_leaf, roots = np.array(links), np.array(leaf_flags) != 0, integers(self.tree_roots)
        exists = np.where(is_leaf, _within(positions, len(targets)), _within(positions, len(mode)))
        require(exists.all() and _within(roots, len(mode)).all(), "a root or a child is out of range")
        children = np.where(is_leaf, ~positions, positions)
        structure = Structure(feature, threshold, mode, missing, children, roots, len(targets), *self._members(mode))
        return structure, Votes(np.arange(len(targets)), targets, weights)

    def _members(self, mode: Array) -> tuple[Array, Array]:
        """The sets are listed in the order of their branches, each ended by NaN."""
        values = numbers(None, self.membership_values)
        ends = np.isnan(values)
        branches = np.flatnonzero(mode == Mode.MEMBER)
        sets = ends.sum() + (values.size > 0 and not ends[-1])
        require(sets == len(branches), f"there are {sets} member sets for {len(branches)} nodes that need one")
        return branches[ends.cumsum()[~ends]], values[~ends]


@dataclass(kw_only=True)
class NamedNodes:
    """The attributes that TreeEnsembleClassifier and TreeEnsembleRegressor share. Nodes are linked by their ids."""

    nodes_falsenodeids: list[int] | None = None
    nodes_featureids: list[int] | None = None
    nodes_hitrates: list[float] | None = None
    nodes_hitrates_as_tensor: Array | None = None
    nodes_missing_value_tracks_true: list[int] | None = None
    nodes_modes: list[str] | None = None
    nodes_nodeids: list[int] | None = None
    nodes_treeids: list[int] | None = None
    nodes_truenodeids: list[int] | None = None
    nodes_values: list[float] | None = None
    nodes_values_as_tensor: Array | None = None

    def read(
        self, leaf_trees: list[int] | None, leaf_ids: list[int] | None, targets: Array, weights: Array
    ) -> tuple[Structure, Votes]:
        vote_trees, vote_nodes = integers(leaf_trees), integers(leaf_ids)
        names = self.nodes_modes or []
        require(_MODE_CODES.keys() >= set(names), "a node has an unknown mode")
        mode = np.fromiter(map(_MODE_CODES.__getitem__, names), np.int64, len(names))
        trees, ids, feature = (
            integers(self.nodes_treeids),
            integers(self.nodes_nodeids),
            integers(self.nodes_featureids),
        )
        child_ids = [integers(self.nodes_truenodeids), integers(self.nodes_falsenodeids)]
        threshold = numbers(self.nodes_values, self.nodes_values_as_tensor)
        missing = _flags(self.nodes_missing_value_tracks_true, len(mode))
        _same_length("nodes", mode, trees, ids, feature, threshold, missing, *child_ids)
        _same_length("leaves", vote_trees, vote_nodes, targets, weights)
        require(len(mode), "it has no trees")
        directory = _Directory(trees, ids)
        is_branch = mode != _LEAF
        links = np.where(is_branch, is_branch.cumsum() - 1, -(~is_branch).cumsum())
        children = np.array([links[directory.find(trees[is_branch], side[is_branch])] for side in child_ids])
        structure = Structure(
            feature=feature[is_branch],
            threshold=threshold[is_branch],
            mode=mode[is_branch],
            missing_goes_true=missing[is_branch],
            children=children,
            roots=links[directory.first_nodes],
            leaves=len(mode) - children.shape[1],
            member_owners=integers(None),
            members=numbers(None, None),
        )
        voters = links[directory.find(vote_trees, vote_nodes)]
        # Some converters also give weights to branches, where they mean nothing.
        counts = voters < 0
        return structure, Votes(~voters[counts], targets[counts], weights[counts])


class _Directory:
    """Finds nodes' positions from their tree ids and node ids."""

    def __init__(self, trees: Array, ids: Array) -> None:
        self.trees, self.ids = trees, ids
        self.distinct_trees, first_nodes = np.unique(trees, return_index=True)
        self.first_nodes = np.sort(first_nodes)
        self.distinct_ids = np.unique(ids)
        keys = self._keys(trees, ids)
        self.order = np.argsort(keys, kind="stable")
        self.sorted_keys = keys[self.order]
        require(np.diff(self.sorted_keys).all(), "two nodes of one tree have the same id")

    def _keys(self, trees: Array, ids: Array) -> Array:
        # Ranks stand in for the ids, which may be large enough to overflow.
        return self.distinct_trees.searchsorted(trees) * len(self.distinct_ids) + self.distinct_ids.searchsorted(ids)

    def find(self, trees: Array, ids: Array) -> Array:
        found = self.order.take(self.sorted_keys.searchsorted(self._keys(trees, ids)), mode="clip")
        absent = np.flatnonzero((self.trees[found] != trees) | (self.ids[found] != ids))
        if absent.size:
            raise ValueError(f"tree {trees[absent[0]]} has no node {ids[absent[0]]}")
        return found


def build_tables(trees: Structure, votes: Votes, targets: int, aggregate: str, dtype: DType) -> Tables:
    require(len(trees.roots), "it has no trees")
    require(_within(trees.feature, np.iinfo(np.int32).max).all(), "a node's feature is out of range")
    order = _parents_first(trees.children)
    places = np.argsort(order)

    def renumbered(links: Array) -> Array:
        links = links.copy()
        links[links >= 0] = places[links[links >= 0]]
        return links

    owners = places[trees.member_owners]
    columns: list[Any] = [
        *(column[order] for column in (trees.feature, trees.threshold, trees.mode, trees.missing_goes_true)),
        *renumbered(trees.children[:, order]),
        renumbered(trees.roots),
        _leaf_values(votes, trees.leaves, targets, aggregate, dtype),
        np.bincount(owners + 1, minlength=len(order) + 1).cumsum(),
        trees.members[np.argsort(owners, kind="stable")],
    ]
    return Tables(*map(np.ascontiguousarray, columns, table_types(dtype)))


def _leaf_values(votes: Votes, leaves: int, targets: int, aggregate: str, dtype: DType) -> Array:
    require(targets > 0 and _within(votes.target, targets).all(), f"a leaf's target is out of range for {targets}")
    require(leaves * targets * dtype.itemsize <= limits.MAX_TENSOR_BYTES, f"{targets} targets are too many")
    values = np.zeros((leaves, targets), dtype)
    if aggregate != "sum":
        values.fill(NO_VOTE[aggregate])
    AGGREGATES[aggregate].at(values.reshape(-1), votes.leaf * targets + votes.target, votes.weight.astype(dtype))
    return values


def _parents_first(children: Array) -> Array:
    """An order of the branches in which each comes before its children."""
    branches = np.arange(children.shape[1])
    if ((children < 0) | (children > branches)).all():
        return branches
    unplaced_parents = np.bincount(children[children >= 0], minlength=len(branches))
    levels = [np.flatnonzero(unplaced_parents == 0)]
    while levels[-1].size:
        below = children[:, levels[-1]]
        reached, times = np.unique(below[below >= 0], return_counts=True)
        unplaced_parents[reached] -= times
        levels.append(reached[unplaced_parents[reached] == 0])
    require(not unplaced_parents.any(), "the nodes form a cycle")
    return np.concatenate(levels)
