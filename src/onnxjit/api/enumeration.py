"""The base of the API's enumerations."""

import enum


class Enumeration(enum.IntEnum):
    """Its members print by name, as onnxruntime's do."""

    __str__ = enum.Enum.__str__
    __format__ = enum.Enum.__format__
