"""Text generation, with onnxruntime-genai's Python API.

import onnxjit.genai as og

model = og.Model("folder")
tokenizer, generator = og.Tokenizer(model), og.Generator(model, og.GeneratorParams(model))
generator.append_tokens(tokenizer.encode("Once upon a time"))
while not generator.is_done():
    generator.generate_next_token()
print(tokenizer.decode(generator.get_sequence(0)))
"""

from onnxjit.api.devices import register_execution_provider_library, unregister_execution_provider_library
from onnxjit.api.environment import disable_telemetry_events, enable_telemetry_events
from onnxjit.genai.config import Config
from onnxjit.genai.environment import (
    get_current_gpu_device_id,
    is_cuda_available,
    is_dml_available,
    is_openvino_available,
    is_qnn_available,
    is_webgpu_available,
    set_current_gpu_device_id,
    set_log_callback,
    set_log_options,
)
from onnxjit.genai.generator import Generator, GeneratorParams
from onnxjit.genai.model import Model
from onnxjit.genai.tensor import Tensor
from onnxjit.genai.tokenizer import Tokenizer, TokenizerStream
from onnxjit.genai.unsupported import CLASSES as _UNSUPPORTED

# Programs name these in annotations and imports, so they exist, and refuse to be used.
globals().update(_UNSUPPORTED)

__all__ = [
    "Config",
    "Generator",
    "GeneratorParams",
    "Model",
    "Tensor",
    "Tokenizer",
    "TokenizerStream",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_current_gpu_device_id",
    "is_cuda_available",
    "is_dml_available",
    "is_openvino_available",
    "is_qnn_available",
    "is_webgpu_available",
    "register_execution_provider_library",
    "set_current_gpu_device_id",
    "set_log_callback",
    "set_log_options",
    "unregister_execution_provider_library",
]
__all__ += _UNSUPPORTED
