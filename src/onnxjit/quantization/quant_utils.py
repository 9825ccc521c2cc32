"""The enumerations that the tools take, with onnxruntime's names and values."""

import enum
from typing import Self

from onnxjit.errors import InvalidArgument


class Choice(enum.Enum):
    def __str__(self) -> str:
        return self.name

    @classmethod
    def from_string(cls, name: str) -> Self:
        if name not in cls.__members__:
            raise ValueError(f"{name!r} is not a {cls.__name__}; choose from {', '.join(cls.__members__)}")
        return cls[name]

    @classmethod
    def require(cls, argument: str, given: object, *supported: Self) -> None:
        if given not in supported:
            choices = " or ".join(f"{cls.__name__}.{choice}" for choice in supported)
            raise InvalidArgument(f"{argument} = {given} is not supported; use {choices}")


class QuantType(Choice):
    QInt8 = 0
    QUInt8 = 1
    QFLOAT8E4M3FN = 2
    QInt16 = 3
    QUInt16 = 4
    QInt4 = 5
    QUInt4 = 6


BYTE_TYPES = (QuantType.QInt8, QuantType.QUInt8)
INTEGER_TYPES = (*BYTE_TYPES, QuantType.QInt16, QuantType.QUInt16, QuantType.QInt4, QuantType.QUInt4)


class QuantFormat(Choice):
    QOperator = 0
    QDQ = 1


class QuantizationMode(Choice):
    IntegerOps = 0
    QLinearOps = 1
