"""Saving a session's model, for `optimized_model_filepath`.

Optimisation happens when a model is compiled, and its result is machine code in the cache.
What is saved is therefore the model itself, which any runtime can load.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxjit import errors
from onnxjit.files import write_atomically
from onnxjit.model.source import ModelSource


def save_model(source: ModelSource, external_files: Sequence[str], path: Path) -> None:
    if path.suffix.lower() == ".ort":
        raise errors.NotImplemented(f"cannot save {path}: onnxjit does not write the ORT format; use a .onnx name")
    if not external_files:
        write_atomically(path, source.main.pieces())
        return
    # Weights are named by their content and written first, so no model ever lies beside the wrong ones.
    renamed = {}
    for location in external_files:
        weights = source.external(location)
        renamed[location] = f"{path.name}.{weights.digest[:16]}.data"
        write_atomically(path.with_name(renamed[location]), weights.pieces())
    write_atomically(path, [_with_locations(source.read(), renamed)])


def _with_locations(serialised: bytes, renamed: Mapping[str, str]) -> bytes:
    import onnx

    model = onnx.ModelProto.FromString(serialised)
    for tensor in messages_in(model):
        for entry in tensor.external_data if isinstance(tensor, onnx.TensorProto) else ():
            if entry.key == "location":
                entry.value = renamed.get(entry.value, entry.value)
    return model.SerializeToString()


def messages_in(message: Any) -> Iterator[Any]:
    """A protobuf message and all those inside it: tensors occur in attributes, subgraphs and functions too."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from messages_in(inner)
