"""ONNX's own inference of a model's output types, which only informs the manifest.

It is native code that trusts its input, so it runs in a process of its own: there, a malformed model can neither
crash nor hang the caller. The child loads just the extension module, which takes a few hundredths of a second.
"""

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from google.protobuf.message import DecodeError

from onnxjit.model.official import EXTENSION_FILE, GraphProto, ModelProto, TensorShapeProto, TypeProto
from onnxjit.model.protobuf import text

_TIMEOUT_SECONDS = 5
_CHILD = """
import importlib.util, os, sys
if sys.platform == "linux":
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if not 0 <= soft <= 4 << 30:
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, hard))
if sys.platform == "win32" and os.path.isdir(libraries := os.path.dirname(sys.argv[1]) + ".libs"):
    os.add_dll_directory(libraries)
spec = importlib.util.spec_from_file_location("onnx_cpp2py_export", sys.argv[1])
extension = importlib.util.module_from_spec(spec)
spec.loader.exec_module(extension)
sys.stdout.buffer.write(extension.shape_inference.infer_shapes(sys.stdin.buffer.read(), False, False, False))
sys.stdout.flush()
os._exit(0)
"""


def output_types(model: ModelProto, fixed_dims: Mapping[str, int]) -> list[TypeProto] | None:
    """What the nodes imply, whatever shapes the outputs state. None if that cannot be found."""
    # In a frozen or embedded application, the executable is the application itself.
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
        return None
    prepared = _prepared(model, fixed_dims)
    command = [sys.executable, "-I", "-S", "-c", _CHILD, EXTENSION_FILE]
    try:
        child = subprocess.run(command, input=prepared, capture_output=True, timeout=_TIMEOUT_SECONDS, check=True)
        types = [info.type for info in ModelProto.FromString(child.stdout).graph.output]
    except (OSError, subprocess.SubprocessError, DecodeError):
        return None
    if len(types) != len(model.graph.output):
        return None
    known_names = {dim.dim_param for dim in _stated_dims(model.graph)}
    for inferred in types:
        for dim in inferred.tensor_type.shape.dim:
            if text(dim.dim_param).startswith("unk__") and dim.dim_param not in known_names:
                dim.Clear()  # inference invents a name for each size that it does not know
    return types


def _prepared(model: ModelProto, fixed_dims: Mapping[str, int]) -> bytes:
    """A copy is cheap, since large weights were cut out before parsing."""
    copy = ModelProto()
    copy.CopyFrom(model)
    for info in copy.graph.output:
        if info.type.HasField("tensor_type"):
            info.type.tensor_type.ClearField("shape")
    for dim in _stated_dims(copy.graph):
        if dim.dim_param in fixed_dims:
            dim.dim_value = fixed_dims[dim.dim_param]
        elif dim.dim_value < 0:
            dim.Clear()
    return copy.SerializeToString()


def _stated_dims(graph: GraphProto) -> list[TensorShapeProto.Dimension]:
    return [dim for info in (*graph.input, *graph.output, *graph.value_info) for dim in info.type.tensor_type.shape.dim]
