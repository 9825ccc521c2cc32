"""Attributes and constants as JSON. An array becomes a reference to one of the plan's weights."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Declared, Graph


class SubgraphReference(NamedTuple):
    number: int  # among the subgraphs of the region, in the order of its nodes
    declared_outputs: list[Declared]


def encode(value: Any, arrays: list[Array], subgraphs: Mapping[Graph, int]) -> Any:
    """Arrays are appended to `arrays`."""
    if isinstance(value, Graph):
        declared = [output.declared for output in value.outputs]
        return {"graph": subgraphs[value], "outputs": [(d.dtype and d.dtype.name, d.shape) for d in declared]}
    if isinstance(value, np.ndarray):
        if value.dtype == dtypes.STRING:
            return {"strings": value.ravel().tolist(), "shape": value.shape}
        arrays.append(value)
        return {"weight": len(arrays) - 1, "dtype": value.dtype.name, "shape": value.shape}
    if isinstance(value, Mapping):
        return {"items": {key: encode(item, arrays, subgraphs) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        return [encode(item, arrays, subgraphs) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def decode(value: Any, weights: Sequence[Array]) -> Any:
    if isinstance(value, list):
        return [decode(item, weights) for item in value]
    if not isinstance(value, dict):
        return value
    if "items" in value:
        return {key: decode(item, weights) for key, item in value["items"].items()}
    if "graph" in value:
        declared = [
            Declared(name and dtypes.from_name(name), None if shape is None else tuple(shape))
            for name, shape in value["outputs"]
        ]
        return SubgraphReference(value["graph"], declared)
    if "strings" in value:
        return np.array(value["strings"], object).reshape(value["shape"])
    return weights[value["weight"]].view(dtypes.from_name(value["dtype"])).reshape(value["shape"])
