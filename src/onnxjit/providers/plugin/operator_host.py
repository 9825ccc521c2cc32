"""The functions that an operator library calls, beyond those of `host`. Positions in the table are as there."""

import ctypes
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from onnxjit import limits
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array, DType
from onnxjit.providers.plugin import abi, catching
from onnxjit.providers.plugin.abi import Address, Object, Table
from onnxjit.providers.plugin.host import (
    API,
    API_VERSION,
    HOST_MEMORY,
    VERSION_TEXT,
    Call,
    Logger,
    Tensor,
    Typed,
    copy_out,
)

# Any version is served: a library asks for the one that it was built against, and crashes on a refusal.
BASE = Table("OrtApiBase", 2)
BASE.plain(0)(lambda: API.address)
BASE.plain(1)(lambda: VERSION_TEXT)

_LOGGER = Logger()
_LEAST_SPARE_ELEMENTS, _MOST_SPARE_ELEMENTS = 1 << 9, 1 << 16


class Domain(Object):
    def __init__(self, name: bytes) -> None:
        super().__init__()
        self.name, self.operators = name.decode(), list[int]()


class Registration(Object):
    """Stands for the session options that a library adds its domains to."""

    def __init__(self) -> None:
        super().__init__()
        self.domains: list[Domain] = []
        self.entries: dict[bytes, bytes] = {}


@API.query(26)
def _create_domain(name: bytes) -> int:
    return Domain(name).given_away()


@API.action(27)
def _add_operator(domain: Domain, operator: Address) -> None:
    domain.operators.append(operator)


@API.action(28)
def _add_domain(registration: Registration, domain: Domain) -> None:
    registration.domains.append(domain)


API.ignore(101)  # libraries release their domains as the process exits


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


class Strings(Typed):
    def __init__(self, shape: Sequence[int], items: list[Any]) -> None:
        super().__init__(dtypes.STRING, shape)
        self.items = items

    @property
    def array(self) -> Array:
        texts = [bytes(item).decode(errors="surrogateescape") for item in self.items]
        return np.array(texts, object).reshape(self.shape)


def tensor_of(array: Array) -> Tensor | Strings:
    return Strings(array.shape, [*map(_encoded, array.flat)]) if array.dtype == dtypes.STRING else Tensor(array)


@API.action(52)
def _fill_strings(tensor: Strings, strings: Address, count: int) -> None:
    if count != len(tensor.items):
        raise ValueError(f"the tensor has {len(tensor.items)} strings, not {count}")
    tensor.items = [*map(ctypes.string_at, abi.fetch(strings, c_size_t, count))]


API.getter(53, c_size_t, lambda tensor: sum(map(len, tensor.items)))


@API.action(54)
def _get_strings(tensor: Strings, out: Address, room: int, offsets: Address, count: int) -> None:
    if count != len(tensor.items):
        raise ValueError(f"the tensor has {len(tensor.items)} strings, not {count}")
    copy_out(b"".join(tensor.items), out, room)
    abi.store(offsets, c_size_t, [*itertools.accumulate(map(len, tensor.items), initial=0)][:-1])


@API.query(127, c_size_t)
def _get_string_length(tensor: Strings, index: int) -> int:
    return len(tensor.items[index])


@API.action(128)
def _get_string(tensor: Strings, room: int, index: int, out: Address) -> None:
    copy_out(bytes(tensor.items[index]), out, room)


@API.action(129)
def _fill_string(tensor: Strings, string: bytes, index: int) -> None:
    tensor.items[index] = string


@API.query(252)
def _resize_string(tensor: Strings, index: int, length: int) -> int:
    tensor.items[index] = ctypes.create_string_buffer(length)
    return ctypes.addressof(tensor.items[index])


class KernelInfo(Object):
    """A node, as its kernel is made. Of its inputs' types, only the elements and the ranks hold for later runs."""

    def __init__(
        self,
        name: str,
        attributes: Mapping[str, Any],
        inputs: Sequence[tuple[str, Typed | None]],
        outputs: Sequence[tuple[str, Typed]],
        constants: Mapping[int, Tensor | Strings],
    ) -> None:
        super().__init__()
        self.name, self.inputs, self.outputs, self.constants = name, inputs, outputs, constants
        self._attributes = {_encoded(key): value for key, value in attributes.items()}

    def attribute(self, name: bytes, kind: type, item_kind: type = object) -> Any:
        value = self._attributes.get(name)
        items = value if isinstance(value, list) else []
        if not isinstance(value, kind) or not all(isinstance(item, item_kind) for item in items):
            raise ValueError(f"there is no attribute {name.decode(errors='replace')} of this type")
        return value


def _give_sized(contents: bytes, item_bytes: int, out: int, size: int) -> None:
    """Callers ask first for the size alone."""
    (room,) = abi.fetch(size, c_size_t, 1)
    abi.store(size, c_size_t, [len(contents) // item_bytes])
    if out:
        copy_out(contents, out, room * item_bytes)


def _give_text(text: str, out: int, size: int) -> None:
    _give_sized(_encoded(text) + b"\0", 1, out, size)


@API.action(85)
def _get_float(info: KernelInfo, name: bytes, out: Address) -> None:
    c_float.from_address(out).value = info.attribute(name, float)


@API.query(86, c_int64)
def _get_integer(info: KernelInfo, name: bytes) -> int:
    return info.attribute(name, int)


@API.action(87)
def _get_text(info: KernelInfo, name: bytes, out: Address, size: Address) -> None:
    _give_text(info.attribute(name, str), out, size)


@API.action(162)
def _get_floats(info: KernelInfo, name: bytes, out: Address, size: Address) -> None:
    _give_sized(np.array(info.attribute(name, list, float), np.float32).tobytes(), 4, out, size)


@API.action(163)
def _get_integers(info: KernelInfo, name: bytes, out: Address, size: Address) -> None:
    _give_sized(np.array(info.attribute(name, list, int), np.int64).tobytes(), 8, out, size)


@API.query(236)
def _get_tensor(info: KernelInfo, name: bytes, _allocator: Address) -> int:
    return tensor_of(info.attribute(name, np.ndarray).copy()).given_away()


API.getter(217, c_void_p, lambda info: info)  # a copy, which lives as long as the kernel
API.ignore(218)
API.getter(230, c_size_t, lambda info: len(info.inputs))
API.getter(231, c_size_t, lambda info: len(info.outputs))
API.getter(245, c_void_p, lambda _: _LOGGER)
API.getter(246, c_void_p, lambda _: _LOGGER)


def _serve_ports(name_slot: int, type_slot: int, ports: Callable[[KernelInfo], Sequence[tuple[str, Any]]]) -> None:
    @API.action(name_slot)
    def get_name(info: KernelInfo, index: int, out: Address, size: Address) -> None:
        _give_text(ports(info)[index][0], out, size)

    @API.query(type_slot)
    def get_type(info: KernelInfo, index: int) -> Typed:
        return ports(info)[index][1]


_serve_ports(232, 234, lambda info: info.inputs)
_serve_ports(233, 235, lambda info: info.outputs)


@API.action(244)
def _get_node_name(info: KernelInfo, out: Address, size: Address) -> None:
    _give_text(info.name, out, size)


@API.action(249)
def _get_constant(info: KernelInfo, index: int, is_constant: Address, out: Address) -> None:
    abi.store(is_constant, c_int, [index in info.constants])
    abi.store(out, c_void_p, [info.constants.get(index)])


class KernelCall(Call):
    """One run of a kernel, which chooses its outputs' shapes. An operand that the node lacks is a null pointer."""

    def __init__(self, inputs: Sequence[Array | None], output_dtypes: Sequence[DType]) -> None:
        super().__init__([], [])
        self.inputs = [None if array is None else tensor_of(array) for array in inputs]
        self.outputs, self._dtypes = [None] * len(output_dtypes), output_dtypes
        self.scratch: list[Array] = []

    def input(self, index: int) -> Typed | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def output(self, index: int, shape: list[int]) -> Typed | None:
        if index >= len(self.outputs):
            return None
        dtype, size = self._dtypes[index], math.prod(shape)
        if min(shape, default=0) < 0 or len(shape) > limits.MAX_RANK or size * dtype.itemsize > limits.MAX_TENSOR_BYTES:
            raise ValueError(f"output {index} cannot have the shape {shape}")
        if self.outputs[index] is None:
            self.outputs[index] = _new_output(dtype, shape)
        return super().output(index, shape)


def _new_output(dtype: DType, shape: Sequence[int]) -> Tensor | Strings:
    size = math.prod(shape)
    if dtype == dtypes.STRING:
        return Strings(shape, [b""] * size)
    # Some kernels write past the end, as BertTokenizer does with its offsets, and onnxruntime's arena forgives them.
    spare = min(size, _MOST_SPARE_ELEMENTS) + _LEAST_SPARE_ELEMENTS
    return Tensor(np.zeros(size + spare, dtype)[:size].reshape(shape))


API.getter(193, c_void_p, lambda _: None)  # there is no stream


@API.action(274)
def _parallel_for(_call: KernelCall, function: Address, total: int, _batches: int, data: Address) -> None:
    for index in range(total):
        catching.call(function, data, index)


@API.query(277)
def _get_scratch(call: KernelCall, _memory: Address, size: int) -> int:
    call.scratch.append(np.empty(size, np.uint8))
    return call.scratch[-1].ctypes.data


_ALLOCATOR = Table("OrtAllocator", 7, without_status=range(7))
c_size_t.from_address(_ALLOCATOR.address).value = API_VERSION
_blocks: dict[int, Array] = {}


@API.query(75)
@_ALLOCATOR.plain(1, 4)
def _allocate(_allocator: Address, size: int) -> int:
    block = np.empty(size, np.uint8)
    _blocks[block.ctypes.data] = block
    return block.ctypes.data


@API.action(76)
@_ALLOCATOR.plain(2)
def _free(_allocator: Address, address: Address) -> None:
    _blocks.pop(address, None)


_ALLOCATOR.plain(3)(lambda: HOST_MEMORY)
API.query(78)(lambda: _ALLOCATOR.address)
API.ignore(132)  # releasing the allocator


@API.query(77)
def _get_allocator_memory(_allocator: Address) -> Object:
    return HOST_MEMORY


@API.query(253)
@API.query(278)
def _get_allocator(_owner: Object, _memory: Address) -> int:
    return _ALLOCATOR.address
