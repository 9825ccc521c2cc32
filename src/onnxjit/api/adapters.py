"""LoRA adapters: files of tensors that a run feeds in place of the model's overridable initializers.

The numbers of fields are their positions in onnxruntime's adapter_schema.fbs.
"""

import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np

from onnxjit.api.misuse import Misuse
from onnxjit.api.values import OrtValue, unpacked_dtype
from onnxjit.errors import Error
from onnxjit.files import write_atomically
from onnxjit.model.flatbuffer import Table
from onnxjit.model.source import Content, ModelSource

_IDENTIFIER, _FORMAT_VERSION = b"TORT", 1


class AdapterFormat:
    """The contents of an .onnx_adapter file."""

    def __init__(self) -> None:
        self._adapter_version = self._model_version = 0
        self._parameters: dict[str, OrtValue] = {}

    @classmethod
    def read_adapter(cls, file_path: str | os.PathLike[str]) -> Self:
        adapter = cls()
        try:
            content = ModelSource(file_path).main
            if content.read(4, 4) != _IDENTIFIER or (root := Table.root(content)).number(0, "i") != _FORMAT_VERSION:
                raise ValueError(f"it is not an .onnx_adapter file of version {_FORMAT_VERSION}")
            adapter._adapter_version, adapter._model_version = root.number(1, "i"), root.number(2, "i")
            adapter._parameters = {table.string(0).decode(): _value(content, table) for table in root.tables(3)}
        except (Error, ValueError) as error:
            raise Misuse(f"cannot read the adapter {file_path}: {error}") from error
        return adapter

    def export_adapter(self, file_path: str | os.PathLike[str]) -> None:
        file = _Writer()
        *_, parameters = file.table(0, _FORMAT_VERSION, self._adapter_version, self._model_version, 0)
        first = file.vector(parameters, len(self._parameters), bytes(4 * len(self._parameters)))
        for position, (name, value) in enumerate(self._parameters.items()):
            array, text = value.numpy(), name.encode()
            unpacked_dtype(array.dtype)
            name_field, dims_field, _, data_field = file.table(first + 4 * position, 0, 0, value.element_type(), 0)
            file.vector(name_field, len(text), text + b"\0")
            file.vector(dims_field, array.ndim, struct.pack(f"<{array.ndim}q", *array.shape))
            file.vector(data_field, array.nbytes, array.tobytes())
        write_atomically(Path(file_path), [memoryview(file.data)])

    def get_format_version(self) -> int:
        return _FORMAT_VERSION

    def get_adapter_version(self) -> int:
        return self._adapter_version

    def set_adapter_version(self, adapter_version: int) -> None:
        self._adapter_version = adapter_version

    def get_model_version(self) -> int:
        return self._model_version

    def set_model_version(self, model_version: int) -> None:
        self._model_version = model_version

    def get_parameters(self) -> dict[str, OrtValue]:
        return dict(self._parameters)

    def set_parameters(self, params: Mapping[str, OrtValue]) -> None:
        self._parameters = dict(params)


class LoraAdapter:
    """For `RunOptions.add_active_adapter`."""

    def __init__(self) -> None:
        self.parameters: dict[str, OrtValue] = {}

    def Load(self, file_path: str | os.PathLike[str]) -> None:
        self.parameters = AdapterFormat.read_adapter(file_path).get_parameters()


def _value(content: Content, parameter: Table) -> OrtValue:
    place, shape = parameter.vector(3, 1), parameter.numbers(1, "q")
    if min(shape, default=0) < 0:
        raise ValueError(f"a parameter has the shape {list(shape)}")
    elements = content.view(place.start, len(place)).copy().view(unpacked_dtype(parameter.number(2, "i")))
    return OrtValue((elements.view(np.uint8) != 0 if elements.dtype == bool else elements).reshape(shape))


class _Writer:
    """A FlatBuffer, from front to back. Each part is given the position of the reference that is to lead to it."""

    def __init__(self) -> None:
        self.data = bytearray(bytes(4) + _IDENTIFIER)

    def table(self, reference: int, *fields: int) -> range:
        """One of four-byte fields. Gives their positions."""
        size = 4 + 4 * len(fields)
        layout = struct.pack(f"<{2 + len(fields)}H", 4 + 2 * len(fields), size, *range(4, size, 4))
        start = self._append(reference, layout, struct.pack(f"<{1 + len(fields)}i", len(layout), *fields))
        return range(start + 4, start + size, 4)

    def vector(self, reference: int, count: int, items: bytes) -> int:
        """Gives the position of its first item."""
        return self._append(reference, b"", struct.pack("<I", count) + items) + 4

    def _append(self, reference: int, prefix: bytes, part: bytes) -> int:
        # What follows a part's first word is aligned for any type.
        self.data += bytes(-(len(self.data) + len(prefix) + 4) % 8) + prefix
        start = len(self.data)
        self.data += part
        struct.pack_into("<I", self.data, reference, start - reference)
        return start
