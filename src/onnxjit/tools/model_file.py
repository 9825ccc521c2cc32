"""A model that a tool is changing. Its large weights stay in their files until they are needed."""

import os
from pathlib import Path

import onnx
import onnx.inliner
import onnx.version_converter
import xxhash
from google.protobuf.message import EncodeError  # type: ignore[import-untyped,unused-ignore]
from onnx import ModelProto, TensorProto, helper, numpy_helper

from onnxjit.api.saving import moved_out
from onnxjit.errors import Fail, InvalidArgument, InvalidGraph
from onnxjit.files import write_atomically
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array
from onnxjit.model import protobuf
from onnxjit.model.source import ModelSource
from onnxjit.model.tensors import TensorReader
from onnxjit.tools.protos import all_tensors, opset_of, remove_named

FilePath = str | os.PathLike[str]

_MAX_INLINE_BYTES = 2000 << 20  # protobuf's limit of 2 GiB, less room for the graph
_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4


class ONNXModel:
    """Works on a copy: neither the file nor the message that it was given is ever changed."""

    def __init__(self, model: FilePath | ModelProto) -> None:
        if isinstance(model, ModelProto):
            self._source = ModelSource(b"")
            self.proto = ModelProto()
            self.proto.CopyFrom(model)
        elif isinstance(model, str | os.PathLike):
            self._source = ModelSource(model)
            self.proto = protobuf.parse(self._source.main)
        else:
            raise InvalidArgument(f"a model must be a path or an onnx.ModelProto, not {type(model).__name__}")
        if self.proto.functions:
            self.proto = onnx.inliner.inline_local_functions(self.proto)
        self._input_files = self._find_input_files()
        self._detach_initializers_from_inputs()

    @property
    def model(self) -> ModelProto:
        """The complete message, with every weight inside it."""
        for tensor in all_tensors(self.proto):
            if tensor.external_data:
                tensor.CopyFrom(self._inlined(tensor))
        return self.proto

    @property
    def has_external_files(self) -> bool:
        return len(self._input_files) > 1

    @property
    def tensors(self) -> TensorReader:
        return TensorReader(self._source)

    def read(self, tensor: TensorProto) -> Array:
        try:
            return self.tensors.read(tensor)
        except ValueError as error:
            raise InvalidGraph(f"cannot read the weight {tensor.name!r} of {self._source.name}: {error}") from error

    def require_opset(self, version: int) -> None:
        """Convert the model if its opset is older."""
        current = opset_of(self.proto) or version
        if current >= version:
            return
        try:
            self.proto = onnx.version_converter.convert_version(self.proto, version)
        except (RuntimeError, ValueError, EncodeError, onnx.version_converter.ConvertError) as error:
            need = f"these settings need opset {version}, and {self._source.name} cannot be converted from {current}"
            raise Fail(f"{need}: {error}") from error
        needed = helper.find_min_ir_version_for([helper.make_opsetid("", version)])
        self.proto.ir_version = max(self.proto.ir_version, needed)

    def check_destination(self, path: FilePath) -> None:
        path = Path(path)
        if path.is_dir() or not path.parent.is_dir():
            raise InvalidArgument(f"cannot write {path}: give a file name in a folder that exists")
        if path.exists() and any(file.exists() and path.samefile(file) for file in self._input_files):
            raise InvalidArgument(f"cannot write {path}: it is part of the input model; choose another name")

    def save_model_to_file(self, output_path: FilePath, use_external_data_format: bool = False) -> None:
        self.check_destination(output_path)
        self.save(output_path, use_external_data_format)

    def save(self, output_path: FilePath, apart: bool, location: str | None = None, least_bytes: int = 1024) -> None:
        """May replace the input. Weights go to a second file if asked, or if they do not fit in one."""
        if any(Path(output_path).resolve() == file.resolve() for file in self._input_files[1:]):
            raise InvalidArgument(f"cannot write {output_path}: it holds weights of the input model")
        size = sum(_stored_bytes(tensor) for tensor in all_tensors(self.proto))
        if apart or size > _MAX_INLINE_BYTES:
            self._save_apart(Path(output_path), location or f"{Path(output_path).name}.data", least_bytes)
        else:
            write_atomically(Path(output_path), [self.model.SerializeToString()])

    def _save_apart(self, path: Path, location: str, least_bytes: int) -> None:
        if Path(location).name != location or location == path.name:
            raise InvalidArgument(f"the weights of {path} need a file name of their own beside it, not {location!r}")
        saved = ModelProto()
        saved.CopyFrom(self.proto)
        large = [tensor for tensor in all_tensors(saved) if tensor.external_data or len(tensor.raw_data) >= least_bytes]
        weights = path.with_name(location)
        if os.path.lexists(weights):
            # A file of that name may belong to the input, or to the model that is about to be replaced.
            weights = weights.with_stem(f"{weights.stem}.{self._digest(large)}")
        is_new = not os.path.lexists(weights)
        try:
            write_atomically(weights, moved_out(((x, self._inlined(x).raw_data) for x in large), weights.name))
            write_atomically(path, [saved.SerializeToString()])
        except BaseException:
            if is_new:
                weights.unlink(missing_ok=True)
            raise

    def _digest(self, tensors: list[TensorProto]) -> str:
        state = xxhash.xxh3_64()
        for tensor in tensors:
            state.update(self._inlined(tensor).SerializeToString())
        return state.hexdigest()

    def _inlined(self, tensor: TensorProto) -> TensorProto:
        return numpy_helper.from_array(self.read(tensor), tensor.name) if tensor.external_data else tensor

    def _find_input_files(self) -> list[Path]:
        entries = (entry for tensor in all_tensors(self.proto) for entry in tensor.external_data)
        locations = {protobuf.text(entry.value) for entry in entries if entry.key == "location"}
        path = self._source.path
        if path is None:
            if locations:
                raise InvalidArgument("the model's external weights are not loaded; give its path instead")
            return []
        for location in locations:
            self._source.external(location)
        return [file.absolute() for file in (path, *(path.parent / location for location in locations))]

    def _detach_initializers_from_inputs(self) -> None:
        """The oldest format lists every weight as an input, which new weights would have to follow."""
        if self.proto.ir_version < _FIRST_IR_WITH_PLAIN_INITIALIZERS:
            self.proto.ir_version = _FIRST_IR_WITH_PLAIN_INITIALIZERS
            remove_named(self.proto.graph.input, {tensor.name for tensor in self.proto.graph.initializer})


def _stored_bytes(tensor: TensorProto) -> int:
    if tensor.external_data:
        return dtypes.packed_bytes(dtypes.from_code(tensor.data_type), tensor.dims)
    return tensor.ByteSize()
