"""`Model`: a decoder that any number of generators share."""

import copy
import os
from pathlib import PurePath

from onnxjit.api.misuse import Misuse
from onnxjit.api.options import LOGITS, WEIGHTS_FOLDER, GraphOptimizationLevel, SessionOptions
from onnxjit.api.session import InferenceSession
from onnxjit.errors import Error
from onnxjit.genai import unsupported
from onnxjit.genai.config import FILE, LIBRARY, Config
from onnxjit.genai.decoder import Signature
from onnxjit.genai.options import SearchOptions
from onnxjit.providers import registry

_SESSION = "model.decoder.session_options"
# The entries of the config that ask for more than one decoder of text.
_UNSUPPORTED = {
    "model.vision": unsupported.IMAGES,
    "model.speech": unsupported.AUDIO,
    "model.encoder": "an encoder, as for audio or translation",
    "model.embedding": "a separate model for embeddings",
    "model.decoder.pipeline": "a pipeline of decoders",
    "model.decoder.inputs.block_table": "paged attention",
    "model.decoder.sliding_window.slide_inputs": "inputs of a fixed length",
}
_DEVICE_TYPES = {"cuda": "CUDA", "dml": "DirectML", "openvino": "OpenVINO", "qnn": "QNN", "webgpu": "WebGPU"}


class Model:
    def __init__(self, config: Config | str | os.PathLike[str]) -> None:
        self._config = config = copy.deepcopy(config) if isinstance(config, Config) else Config(config)
        for path, feature in _UNSUPPORTED.items():
            parent, _, key = path.rpartition(".")
            if config._get(parent, dict, {}).get(key):
                unsupported.refuse(f"{path} in {config._folder / FILE}", feature)
        self._context_length = config._get("model.context_length", int)
        given = {name: value for name, value in config._get("search", dict, {}).items() if value is not None}
        self._search = SearchOptions().updated(given | {"max_length": given.get("max_length") or self._context_length})
        try:
            self._session = _open(config)
        except Error as error:
            raise Misuse(f"cannot load the model in {config._folder}: {error}") from error
        self._signature = Signature(config, self._session)

    @property
    def type(self) -> str:
        return self._config._get("model.type", str, "")

    @property
    def device_type(self) -> str:
        name = registry.short_name(self._session.get_providers()[0])
        return _DEVICE_TYPES.get(name, name.upper())

    create_multimodal_processor = unsupported.method("Model.create_multimodal_processor", unsupported.MEDIA)
    create_streaming_processor = unsupported.method("Model.create_streaming_processor", unsupported.AUDIO)


def _open(config: Config) -> InferenceSession:
    filename = config._get("model.decoder.filename", str)
    if PurePath(filename).anchor or ".." in PurePath(filename).parts:
        raise Misuse(f"the file {filename!r} is outside the folder")
    path = config._folder / filename

    options = SessionOptions()
    options.intra_op_num_threads = config._get(f"{_SESSION}.intra_op_num_threads", int, 0)
    if config._get(f"{_SESSION}.graph_optimization_level", str, "") == "ORT_DISABLE_ALL":
        options.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry(LOGITS, config._get("model.decoder.outputs.logits", str, "logits"))
    if config._library:
        options.register_custom_ops_library(str(config._folder / config._library))
    elif named := config._get(LIBRARY, str, ""):
        raise Misuse(f"{LIBRARY} names {named!r}, which is native code; if you trust it, give it in Config.overlay")
    if filename in config._model_data:
        options.add_session_config_entry(WEIGHTS_FOLDER, str(path.parent))

    spellings = {spelling: name for name in registry.known() for spelling in (registry.short_name(name), name.lower())}
    providers = [(spellings.get(name, name), given) for name, given in config._providers.items()]
    return InferenceSession(config._model_data.get(filename, path), options, providers)
