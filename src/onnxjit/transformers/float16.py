"""Converting a model from float32 to float16."""

import functools
from collections.abc import Collection, Mapping

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from onnxjit.errors import InvalidArgument
from onnxjit.graph.dtypes import Array
from onnxjit.tools.halving import Choices, halve
from onnxjit.tools.model_file import FilePath, ONNXModel
from onnxjit.tools.protos import Names, name_set

# These count, rank or hold positions, for which 11 bits are too few. What cannot take float16 at all need not be named.
DEFAULT_OP_BLOCK_LIST = ["CumSum", "Max", "Min", "NonMaxSuppression", "Range", "RoiAlign", "TopK", "Upsample"]


def convert_np_to_float16(
    np_array: Array, min_positive_val: float = 5.96e-08, max_finite_val: float = 65504.0
) -> Array:
    """Magnitudes are held within the limits, so that no epsilon becomes zero and no mask becomes infinite."""
    held = np.copysign(np.clip(np.abs(np_array), min_positive_val, max_finite_val), np_array)
    return np.where(np.isfinite(np_array) & (np_array != 0), held, np_array).astype(np.float16)


def convert_tensor_float_to_float16(
    tensor: TensorProto, min_positive_val: float = 5.96e-08, max_finite_val: float = 65504.0
) -> TensorProto:
    """In place."""
    if tensor.data_type == TensorProto.FLOAT:
        narrow = convert_np_to_float16(numpy_helper.to_array(tensor), min_positive_val, max_finite_val)
        tensor.CopyFrom(numpy_helper.from_array(narrow, tensor.name))
    return tensor


def float_to_float16_max_diff(
    tensor: TensorProto, min_positive_val: float = 5.96e-08, max_finite_val: float = 65504.0
) -> float:
    wide = numpy_helper.to_array(tensor)
    return float(np.abs(wide - convert_np_to_float16(wide, min_positive_val, max_finite_val)).max(initial=0))


def convert_float_to_float16(
    model: FilePath | ModelProto,
    min_positive_val: float = 5.96e-08,
    max_finite_val: float = 65504.0,
    keep_io_types: bool | Collection[str] = False,
    disable_shape_infer: bool = False,
    op_block_list: Names = None,
    node_block_list: Names = None,
    force_fp16_initializers: bool = False,
    force_fp16_inputs: Mapping[str, Collection[int]] | None = None,
    use_bfloat16_as_blocked_nodes_dtype: bool = False,
) -> ModelProto:
    """A converted copy. Types are always inferred, since that works at any size and the result is wrong without."""
    if use_bfloat16_as_blocked_nodes_dtype:
        raise InvalidArgument("use_bfloat16_as_blocked_nodes_dtype is not supported; blocked nodes stay float32")
    if not 0 < min_positive_val <= max_finite_val <= np.finfo(np.float16).max.item():
        raise InvalidArgument(f"{min_positive_val} and {max_finite_val} are not limits within the range of float16")
    opened = ONNXModel(model)
    if isinstance(keep_io_types, bool):
        graph = opened.proto.graph
        keep_io_types = [info.name for info in (*graph.input, *graph.output) if keep_io_types]
    choices = Choices(
        kept_ports=name_set("keep_io_types", keep_io_types),
        blocked_ops=name_set("op_block_list", DEFAULT_OP_BLOCK_LIST if op_block_list is None else op_block_list),
        blocked_nodes=name_set("node_block_list", node_block_list),
        halves_all_weights=force_fp16_initializers,
        forced_ops=set(force_fp16_inputs or ()),
        narrow=functools.partial(
            convert_np_to_float16, min_positive_val=min_positive_val, max_finite_val=max_finite_val
        ),
    )
    halve(opened, choices)
    return opened.model
