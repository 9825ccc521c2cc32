"""A program: everything that one piece of a graph needs to run on a GPU, as plain data that is cached.

A `Number` is an index into the dims that each run is given. A `Slot` is an index into the program's
buffers: the status, then the weights, then those that values take turns in.
"""

from typing import TypeAlias, TypedDict

from onnxjit.graph.dtypes import Array

Number: TypeAlias = int
Slot: TypeAlias = int
Type: TypeAlias = tuple[str, list[Number]]  # a dtype and a shape

STATUS: Slot = 0


class Shader(TypedDict):
    code: str | Array  # WGSL, or a cubin
    writes: list[bool]  # for each buffer


class Launch(TypedDict):
    shader: int | None  # None for a product by the device's library
    groups: Number
    slots: list[Slot]
    parameters: list[Number]


class Program(TypedDict):
    shaders: list[Shader]
    weights: list[Array]
    sizes: list[Number]  # in bytes, of each slot after the weights
    launches: list[Launch]
    inputs: list[Slot]
    outputs: list[tuple[Slot, Type]]
    failures: list[tuple[str, list[Type], str]]  # a node's label, its operands, and the cause
