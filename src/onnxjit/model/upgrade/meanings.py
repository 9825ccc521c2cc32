"""Upgrades of operators whose meaning changed. The shape arithmetic that they add vanishes on specialising."""

from typing import Any

import numpy as np

from onnxjit import limits
from onnxjit.graph.ir import Graph, Value
from onnxjit.graph.operator import require
from onnxjit.model import order
from onnxjit.model.upgrade.rewrite import EVERY_VERSION, Rewrite, upgrades


def _restore_shape(r: Rewrite, position: int, like: Value) -> None:
    result, output = r.intercept(position)
    r.add("Reshape", [result, r.Shape(like)], [output], {"allowzero": 1})


def _aligned(r: Rewrite, axis: int) -> Value:
    """The second input, with enough axes appended that its first meets `axis` of the first input."""
    shape = r.Shape(r.node.input(1))
    missing = r.Sub(r.Shape(r.Shape(r.node.input(0), start=axis)), r.Shape(shape))
    ones = r.Slice([1] * limits.MAX_RANK, [0], r.Max(missing, [0]))
    return r.Reshape(r.node.input(1), r.Concat(shape, ones, axis=0), allowzero=1)


@upgrades("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less", before=7)
def _broadcast_from_an_axis(r: Rewrite) -> None:
    broadcasts, axis = r.attributes.pop("broadcast", 0), r.attributes.pop("axis", None)
    if broadcasts and axis is not None:
        r.set_input(1, _aligned(r, axis))


@upgrades("PRelu", before=7)
def _slope_for_each_channel(r: Rewrite) -> None:
    r.set_input(1, _aligned(r, 1))


@upgrades("Softmax", "LogSoftmax", "Hardmax", before=13)
def _over_all_axes_from_one(r: Rewrite) -> None:
    """The axes before it stay apart, so that both reshapes do nothing in the usual case that it is the last."""
    x, axis = r.node.input(0), r.attributes.setdefault("axis", 1)
    if axis == -1:
        return
    # Unlike Shape's own `start`, Gather refuses an axis that is out of range.
    merged = r.Mul(r.Gather(r.Shape(x), [axis]), r.ReduceProd(r.Shape(x, start=min(axis + 1, limits.MAX_RANK))))
    r.set_input(0, r.Reshape(x, r.Concat(r.Shape(x, end=axis), merged, axis=0), allowzero=1))
    r.attributes["axis"] = -1
    _restore_shape(r, 0, like=x)


@upgrades("Dropout", before=10)
def _mask_of_the_input_type(r: Rewrite) -> None:
    if len(r.node.outputs) > 1:
        mask, output = r.intercept(1)
        r.add("CastLike", [mask, r.node.input(0)], [output], {})


@upgrades("BatchNormalization", before=9)
def _statistics_for_each_activation(r: Rewrite) -> None:
    x, scale = r.node.input(0), r.node.input(1)
    # MXNet wrote `spatial=0` with the usual statistics for each channel.
    if r.attributes.pop("spatial", 1) or (scale.is_constant and scale.rank == 1):
        return
    r.node.inputs = [r.Flatten(x, axis=1), *(r.Reshape(value, [-1]) for value in r.node.inputs[1:])]
    for position in range(len(r.node.outputs)):
        _restore_shape(r, position, like=scale if position else x)


@upgrades("BatchNormalization", before=14)
def _training_by_output_count(r: Rewrite) -> None:
    outputs = r.node.outputs
    if len(outputs) > 1:
        r.attributes["training_mode"] = 1
    if len(outputs) > 3:
        # Without momentum, the running statistics are those of the batch.
        r.add(r.node.op, r.node.inputs, [Value(), *outputs[3:]], r.attributes | {"momentum": 0.0})
        del outputs[3:]


@upgrades("GroupNormalization", before=21)
def _scale_for_each_group(r: Rewrite) -> None:
    groups = r.attributes["num_groups"]
    require(groups > 0, "num_groups must be positive")
    group_size = r.Div(r.Shape(r.node.input(0), start=1, end=2), [groups])
    for position in (1, 2):
        column = r.Reshape(r.node.input(position), [-1, 1])
        r.set_input(position, r.Reshape(r.Expand(column, group_size), [-1]))


@upgrades("Upsample", before=7)
def _upsample_height_and_width(r: Rewrite) -> None:
    r.attributes["scales"] = [1.0, 1.0, r.attributes.pop("height_scale"), r.attributes.pop("width_scale")]
    r.attributes["mode"] = r.attributes.get("mode", "nearest").removeprefix("bi")


@upgrades("Upsample", before=9)
def _upsample_scales(r: Rewrite) -> None:
    r.set_input(1, np.array(r.attributes.pop("scales"), np.float32))


@upgrades("Upsample", before=EVERY_VERSION)
def _upsample(r: Rewrite) -> None:
    r.node.op = "Resize"
    r.node.inputs.insert(1, None)
    r.attributes.update(coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@upgrades("Resize", before=11)
def _first_resize(r: Rewrite) -> None:
    """It is Upsample, except that `nearest` rounds up along the axes that shrink."""
    x, scales = r.node.input(0), r.node.input(1)
    _upsample(r)
    only_grows = scales.is_constant and scales.dtype.kind == "f" and (scales.array() >= 1).all()
    if r.attributes.get("mode", "nearest") == "nearest" and not only_grows:
        one = np.float32(1)
        r.set_input(0, r.Resize(x, None, r.Min(scales, one), **r.attributes | {"nearest_mode": "ceil"}))
        r.set_input(2, r.Max(scales, one))


@upgrades("Resize", before=13)
def _resize_placeholders(r: Rewrite) -> None:
    """Inputs that could not be left out were empty, and one coordinate mode has gone."""
    for position in (1, 2):
        if (value := r.node.optional(position)) and value.is_constant and value.size == 0:
            r.set_input(position, None)
    modes = [r.attributes.get(name) for name in ("coordinate_transformation_mode", "nearest_mode")]
    if modes == ["tf_half_pixel_for_nn", "floor"] and r.attributes.get("mode", "nearest") == "nearest":
        r.attributes.update(coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil")


@upgrades("Scan", before=9)
def _scan_with_a_batch_axis(r: Rewrite) -> None:
    """A scan over the batch, whose body is the scan over one sequence."""
    lengths, *operands = r.node.inputs
    states = len(operands) - r.attributes["num_scan_inputs"]
    require(0 <= states < len(operands), "num_scan_inputs does not fit its inputs")
    attributes: dict[str, Any] = dict(r.attributes)
    if "directions" in attributes:
        attributes["scan_input_directions"] = attributes.pop("directions")

    body = Rewrite(r.node)
    inputs, outputs = [Value() for _ in operands], [Value() for _ in r.node.outputs]
    scanned, results = list(inputs), list(outputs)
    if lengths is not None:
        inputs.append(Value())
        length = body.Unsqueeze(inputs[-1], [0])
        pads = body.Concat([0], body.Sub(body.Shape(scanned[-1], end=1), length), axis=0)
        scanned[states:] = [body.Slice(sequence, [0], length) for sequence in scanned[states:]]
        results[states:] = [body.Pad(output, pads, None, [0]) for output in outputs[states:]]
    body.add("Scan", scanned, outputs, attributes).captures = r.node.captures

    r.node.inputs = operands if lengths is None else [*operands, lengths]
    r.node.attributes = {"body": Graph(inputs, results, order.in_order(body.nodes)), "num_scan_inputs": len(inputs)}
