"""Upgrades that change how a node is written: names, defaults, and attributes that became inputs."""

import functools

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.operator import require
from onnxjit.model.upgrade.rewrite import EVERY_VERSION, Rewrite, upgrades

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _move_to_inputs(names: tuple[str, ...], r: Rewrite) -> None:
    for position, name in enumerate(names, 1):
        if name in r.attributes:
            r.set_input(position, np.array(r.attributes.pop(name), np.int64, ndmin=1))


def _move_axes(r: Rewrite) -> None:
    """An empty list used to mean the same as none."""
    if axes := r.attributes.pop("axes", None):
        r.set_input(1, axes)


def _drop(name: str, r: Rewrite) -> None:
    r.attributes.pop(name, None)


def _set_default(name: str, default: object, r: Rewrite) -> None:
    r.attributes.setdefault(name, default)


upgrades("Reshape", before=5)(functools.partial(_move_to_inputs, ("shape",)))
upgrades("Slice", before=10)(functools.partial(_move_to_inputs, ("starts", "ends", "axes")))
upgrades("TopK", before=10)(functools.partial(_move_to_inputs, ("k",)))
upgrades("Unsqueeze", before=13)(functools.partial(_move_to_inputs, ("axes",)))
upgrades("Squeeze", "ReduceSum", before=13)(_move_axes)
upgrades(*(f"Reduce{kind}" for kind in _REDUCTIONS), before=18)(_move_axes)

upgrades("Gemm", before=7)(functools.partial(_drop, "broadcast"))
upgrades("GRU", "LSTM", "RNN", before=7)(functools.partial(_drop, "output_sequence"))
upgrades("BatchNormalization", "Dropout", before=7)(functools.partial(_drop, "is_test"))
# Without a `training_mode` input, nothing is dropped out.
upgrades("Dropout", before=12)(functools.partial(_drop, "ratio"))

upgrades("Concat", before=4)(functools.partial(_set_default, "axis", 1))
upgrades("Selu", before=6)(functools.partial(_set_default, "alpha", 1.6732))
upgrades("Selu", before=6)(functools.partial(_set_default, "gamma", 1.0507))
upgrades("HammingWindow", before=29)(functools.partial(_set_default, "alpha", 25 / 46))
upgrades("HammingWindow", before=29)(functools.partial(_set_default, "beta", 21 / 46))
upgrades("RoiAlign", before=16)(functools.partial(_set_default, "coordinate_transformation_mode", "output_half_pixel"))


@upgrades("Cast", before=6)
def _cast_to_named_type(r: Rewrite) -> None:
    codes = {element.onnx_name: element.code for element in dtypes.ELEMENTS}
    name = r.attributes["to"].lower()
    require(name in codes, f"{name!r} is not an ONNX element type")
    r.attributes["to"] = codes[name]


@upgrades("LpPool", "GlobalLpPool", before=2)
def _pool_with_float_power(r: Rewrite) -> None:
    power = r.attributes.get("p", 2.0)
    require(power.is_integer(), f"p must be a whole number, not {power}")
    r.attributes["p"] = int(power)


@upgrades("Clip", before=6)
def _clip_without_default_bounds(r: Rewrite) -> None:
    r.attributes.setdefault("min", -np.inf)
    r.attributes.setdefault("max", np.inf)


@upgrades("Clip", before=11)
def _clip_bounds(r: Rewrite) -> None:
    r.set_input(1, r.like_input(r.attributes.pop("min", -_FLOAT32_MAX)))
    r.set_input(2, r.like_input(r.attributes.pop("max", _FLOAT32_MAX)))


@upgrades("Pad", before=2)
def _paddings(r: Rewrite) -> None:
    r.attributes["pads"] = r.attributes.pop("paddings")


@upgrades("Pad", before=11)
def _pad_operands(r: Rewrite) -> None:
    r.set_input(1, r.attributes.pop("pads"))
    if "value" in r.attributes:
        r.set_input(2, r.like_input(r.attributes.pop("value")))


@upgrades("Split", before=13)
def _split_sizes(r: Rewrite) -> None:
    if sizes := r.attributes.pop("split", None):
        r.set_input(1, sizes)


@upgrades("Split", before=18)
def _split_evenly(r: Rewrite) -> None:
    sizes = r.node.optional(1)
    if sizes is None or (sizes.is_constant and sizes.size == 0):
        del r.node.inputs[1:]
        r.attributes["num_outputs"] = len(r.node.outputs)


@upgrades("Scatter", before=EVERY_VERSION)
def _scatter(r: Rewrite) -> None:
    r.node.op = "ScatterElements"


@upgrades("DFT", before=20)
def _dft_axis(r: Rewrite) -> None:
    r.set_input(2, np.int64(r.attributes.pop("axis", 1)))


@upgrades("GridSample", before=20)
def _grid_sample_modes(r: Rewrite) -> None:
    r.attributes["mode"] = r.attributes.get("mode", "bilinear").removeprefix("bi")


@upgrades("ai.onnx.ml.LabelEncoder", before=4)
def _first_of_repeated_keys(r: Rewrite) -> None:
    """ONNX now says that the last counts. Before it did, onnxruntime took the first."""
    for name, column in r.attributes.items():
        if name.startswith(("keys_", "values_")):
            r.attributes[name] = column[::-1]


@upgrades("ai.onnx.ml.LabelEncoder", before=2)
def _label_encoder(r: Rewrite) -> None:
    """Like CategoryMapper, the first LabelEncoder takes its direction from its input's type."""
    classes = r.attributes.pop("classes_strings", [])
    r.node.op = "ai.onnx.ml.CategoryMapper"
    r.attributes.update(cats_strings=classes, cats_int64s=list(range(len(classes))))
