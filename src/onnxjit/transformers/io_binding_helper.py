"""Translating between the names that ONNX, NumPy and PyTorch have for element types."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from onnxjit.api.metadata import NodeArg
from onnxjit.api.session import InferenceSession
from onnxjit.graph import dtypes

_ELEMENTS = {f"tensor({element.onnx_name})": element for element in dtypes.ELEMENTS}


class TypeHelper:
    """An "ORT type" is a string such as "tensor(float)". A type with no counterpart raises ValueError."""

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(name, ort_session.get_inputs())

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(name, ort_session.get_outputs())

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return _element(ort_type).code

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return _scalar_type(_element(ort_type).numpy_name)

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return _torch_type(_element(ort_type).numpy_name)

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        return _torch_type(np.dtype(numpy_type).name)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> type:
        name = str(torch_type).removeprefix("torch.")
        if all(element.numpy_name != name for element in dtypes.ELEMENTS):
            raise ValueError(f"{torch_type} is not an ONNX element type")
        return _scalar_type(name)

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return _by_name(ort_session, TypeHelper.ort_type_to_onnx_type)

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, type]:
        return _by_name(ort_session, TypeHelper.ort_type_to_numpy_type)

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return _by_name(ort_session, TypeHelper.ort_type_to_torch_type)


def _type_of(name: str, ports: Iterable[NodeArg]) -> str:
    types = {port.name: port.type for port in ports}
    if name not in types:
        raise ValueError(f"{name!r} is not among {list(types)}")
    return types[name]


def _by_name(session: InferenceSession, translate: Callable[[str], Any]) -> dict[str, Any]:
    return {port.name: translate(port.type) for port in (*session.get_inputs(), *session.get_outputs())}


def _element(ort_type: str) -> dtypes.Element:
    if ort_type not in _ELEMENTS:
        raise ValueError(f"{ort_type} is not a tensor type")
    return _ELEMENTS[ort_type]


def _scalar_type(numpy_name: str) -> type:
    return bool if numpy_name == "bool" else dtypes.from_name(numpy_name).type


def _torch_type(numpy_name: str) -> Any:
    """PyTorch names its types as NumPy does. A caller that wants them has imported it, so we need not."""
    if "torch" not in sys.modules:
        raise ValueError("import torch before asking for its types")
    if not hasattr(sys.modules["torch"], numpy_name):
        raise ValueError(f"PyTorch has no type for {numpy_name}")
    return getattr(sys.modules["torch"], numpy_name)
