"""Saving a session's model, for `optimized_model_filepath`.

Optimisation happens when a model is compiled, and its result is machine code in the cache.
What is saved is therefore the model itself, with any weights that its options gave, which any runtime can load.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxjit import errors
from onnxjit.api.options import SessionOptions
from onnxjit.files import write_atomically
from onnxjit.model.source import ModelSource

if TYPE_CHECKING:
    import onnx

WEIGHTS_FILE = "session.optimized_model_external_initializers_file_name"
LEAST_EXTERNAL_BYTES = "session.optimized_model_external_initializers_min_size_in_bytes"
_FORMAT = "session.save_model_format"
_ALIGNMENT = 64


def save_model(source: ModelSource, external_files: Collection[str], options: SessionOptions) -> None:
    path, weights_file = Path(options.optimized_model_filepath), options._config.get(WEIGHTS_FILE)
    wants_ort_format = path.suffix.lower() == ".ort" or options._config.get(_FORMAT) == "ORT"
    is_copy = not external_files and not weights_file and wants_ort_format == source.main.is_ort_format
    if wants_ort_format and not is_copy:
        raise errors.NotImplemented(f"cannot save {path}: onnxjit does not write the ORT format; save it as .onnx")
    if is_copy:
        write_atomically(path, source.main.pieces())
        return
    import onnx

    from onnxjit.model.ort_format import translate
    from onnxjit.model.overrides import replace_weights

    model = translate(source.main) if source.main.is_ort_format else onnx.ModelProto.FromString(source.read())
    replace_weights(model.graph, list(options._weights.values()))
    tensors = [message for message in messages_in(model) if isinstance(message, onnx.TensorProto)]
    if weights_file:
        least = options._config.get(LEAST_EXTERNAL_BYTES, "1024")
        if not least.isdecimal():
            raise errors.InvalidArgument(f"{LEAST_EXTERNAL_BYTES} must be a number of bytes, not {least!r}")
        destination = _weights_path(source, external_files, path, weights_file)
        large = ((tensor, data) for tensor, data in _inlined(source, tensors) if data and len(data) >= int(least))
        write_atomically(destination, moved_out(large, weights_file))
    else:
        _copy_external_files(source, external_files, tensors, path)
    write_atomically(path, [model.SerializeToString()])


def _copy_external_files(
    source: ModelSource, external_files: Collection[str], tensors: list[onnx.TensorProto], path: Path
) -> None:
    # Weights are named by their content and written first, so no model ever lies beside the wrong ones.
    renamed = {}
    for location in external_files:
        weights = source.external(location)
        renamed[location] = f"{path.name}.{weights.digest[:16]}.data"
        write_atomically(path.with_name(renamed[location]), weights.pieces())
    for entry in (entry for tensor in tensors for entry in tensor.external_data if entry.key == "location"):
        entry.value = renamed.get(entry.value, entry.value)


def _weights_path(source: ModelSource, external_files: Collection[str], model: Path, name: str) -> Path:
    if Path(name).anchor or ".." in Path(name).parts:
        raise errors.InvalidArgument(f"{WEIGHTS_FILE} must be a path inside the saved model's folder, not {name!r}")
    needed = [model]
    if source.path and os.path.realpath(source.path) != os.path.realpath(model):
        needed += [source.path, *(source.path.parent / location for location in external_files)]
    if os.path.realpath(model.parent / name) in map(os.path.realpath, needed):
        raise errors.InvalidArgument(f"{WEIGHTS_FILE} is {name!r}, which would overwrite a model or its weights")
    return model.parent / name


def _inlined(source: ModelSource, tensors: list[onnx.TensorProto]) -> Iterator[tuple[onnx.TensorProto, bytes]]:
    """Puts each tensor of numbers in the model as it is reached, and gives it with its bytes."""
    import onnx

    from onnxjit.model.tensors import TensorReader

    for tensor in tensors:
        if tensor.data_type != onnx.TensorProto.STRING:
            tensor.CopyFrom(onnx.numpy_helper.from_array(TensorReader(source).read(tensor), tensor.name))
            yield tensor, tensor.raw_data


def moved_out(weights: Iterable[tuple[onnx.TensorProto, bytes]], location: str) -> Iterator[bytes]:
    """The pieces of a file of external weights. Each tensor is left pointing at its own."""
    offset = 0
    for tensor, data in weights:
        tensor.ClearField("raw_data")
        tensor.ClearField("external_data")
        tensor.data_location = tensor.EXTERNAL
        for key, value in {"location": location, "offset": offset, "length": len(data)}.items():
            tensor.external_data.add(key=key, value=str(value))
        padding = bytes(-len(data) % _ALIGNMENT)
        yield from (data, padding)
        offset += len(data) + len(padding)


def messages_in(message: Any) -> Iterator[Any]:
    """A protobuf message and all those inside it: tensors occur in attributes, subgraphs and functions too."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from messages_in(inner)
