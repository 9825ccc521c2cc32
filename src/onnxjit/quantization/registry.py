"""The operators that each tool quantises, and how the static tool treats them."""

import enum
from typing import NamedTuple


class Kind(enum.Enum):
    PRODUCT = enum.auto()  # always quantised
    MOVE = enum.auto()  # quantised if its input is, and then on the same grid
    FOLLOWER = enum.auto()  # quantised if all its inputs are, or if its type is asked for
    ON_REQUEST = enum.auto()  # quantised only if its type is asked for


class Role(NamedTuple):
    kind: Kind
    data: slice = slice(1)  # which inputs are data; the rest are shapes, indices, biases and the like


ANY_OPERATOR = Role(Kind.ON_REQUEST, slice(None))

_MOVES = ("Flatten", "Gather", "GatherElements", "MaxPool", "Reshape", "Slice", "Split", "Squeeze", "Transpose")
_NORMALISATIONS = ("BatchNormalization", "InstanceNormalization", "LayerNormalization")

ROLES = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), Role(Kind.PRODUCT, slice(2))),
    **dict.fromkeys((*_MOVES, "Unsqueeze"), Role(Kind.MOVE)),
    **dict.fromkeys(("Add", "Concat"), Role(Kind.FOLLOWER, slice(None))),
    **dict.fromkeys(("AveragePool", "Clip", "GlobalAveragePool", "Pad", "Relu", "Resize"), Role(Kind.FOLLOWER)),
    **dict.fromkeys((*_NORMALISATIONS, "Dropout", "Pow", "Upsample"), Role(Kind.ON_REQUEST)),
}

_MICROSOFTS = ("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid", "Softmax")
# The operators of the QOperator format.
INTEGER_FORMS = {
    "Conv": "QLinearConv",
    "MatMul": "QLinearMatMul",
    "Gemm": "com.microsoft.QGemm",
    **{op: f"com.microsoft.QLinear{op}" for op in _MICROSOFTS},
}

# Under onnxruntime's names: libraries read their keys as the default operator types.
IntegerOpsRegistry = {op: ROLES[op] for op in ("Conv", "Gather", "Gemm", "MatMul")}
QDQRegistry = {
    op: role for op, role in ROLES.items() if role.kind in (Kind.PRODUCT, Kind.MOVE) or op in ("Clip", "Relu")
}
QLinearOpsRegistry = {op: role for op, role in QDQRegistry.items() if op != "ConvTranspose"}
