"""Compiling and running graphs with the `openvino` package."""

import functools
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxjit.codegen import processors
from onnxjit.errors import InvalidArgument
from onnxjit.graph.dims import concrete
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Graph, Node
from onnxjit.providers.interface import Unusable
from onnxjit.providers.plugin import wire
from onnxjit.providers.plugin.provider import KEPT_SHAPES, Compiled, positive
from onnxjit.providers.plugin.vetting import Limits

_TELEMETRY = "openvino_telemetry"
_PRECISIONS = {"FP32": "f32", "ACCURACY": "f32", "FP16": "f16"}
_OPTIONS = ("device_type", "precision", "num_of_threads", "num_streams", "cache_dir", "load_config", KEPT_SHAPES)


@functools.cache
def _openvino() -> Any:
    """Importing the package reports usage, unless its telemetry module cannot be imported."""
    modules: dict[str, Any] = sys.modules
    previous, modules[_TELEMETRY] = modules.get(_TELEMETRY), None
    try:
        import openvino
    finally:
        del modules[_TELEMETRY]
        if previous:
            modules[_TELEMETRY] = previous
    return openvino


class OpenVinoBackend:
    channels_last = False

    def __init__(self, options: Mapping[str, str]) -> None:
        for name in options.keys() - _OPTIONS:
            raise InvalidArgument(f"OpenVINO has no option {name!r}; it has {', '.join(_OPTIONS)}")
        self._core = _openvino().Core()
        self._device = options.get("device_type", "CPU")
        try:
            hardware = self._core.get_property(self._device.partition(":")[0], "FULL_DEVICE_NAME")
        except RuntimeError as error:
            found = ", ".join(self._core.available_devices)
            raise Unusable(f"OpenVINO has no device {self._device!r} here, only {found}") from error
        self._config = _config(self._device, options)
        self.limits = Limits(half_precision=self._config["INFERENCE_PRECISION_HINT"] != "f32")
        self.identity = f"{_openvino().get_version()} {hardware}"

    def declined(self, graph: Graph) -> Mapping[Node, str]:
        return {}  # it has every operator that is offered

    def compile(self, graph: Graph) -> Compiled:
        model = self._core.read_model(wire.serialise(graph))
        request = self._core.compile_model(model, self._device, self._config).create_infer_request()
        types = [(value.dtype, [*map(concrete, value.shape)]) for value in graph.outputs]

        def run(inputs: Sequence[Array]) -> list[Array]:
            results = request.infer(list(inputs), share_outputs=True).to_tuple()
            return [
                np.array(result, dtype).reshape(shape) for result, (dtype, shape) in zip(results, types, strict=True)
            ]

        return run


def _byte_products_saturate() -> bool:
    """OpenVINO's 8-bit products do, on x86 without VNNI."""
    return processors.this().architecture == processors.X86 and "vnni" not in processors.this().name


def _config(device: str, options: Mapping[str, str]) -> dict[str, Any]:
    precision = options.get("precision", "FP16" if device.startswith("NPU") else "FP32")
    if precision not in _PRECISIONS:
        raise InvalidArgument(f"the option precision must be one of {', '.join(_PRECISIONS)}, not {precision!r}")
    config: dict[str, Any] = {"INFERENCE_PRECISION_HINT": _PRECISIONS[precision]}
    if device == "CPU":
        config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"  # it would quantise the floats that meet quantised weights
        if _byte_products_saturate():
            config["LP_TRANSFORMS_MODE"] = False  # quantised operators are then computed in float32
    for option, name in (("num_of_threads", "INFERENCE_NUM_THREADS"), ("num_streams", "NUM_STREAMS")):
        if option in options:
            config[name] = str(positive(option, options[option]))
    if "cache_dir" in options:
        config["CACHE_DIR"] = options["cache_dir"]
    try:
        return config | json.loads(options.get("load_config", "{}")).get(device, {})
    except (ValueError, AttributeError, TypeError) as error:
        raise InvalidArgument(
            f"the option load_config must be JSON that maps devices to properties: {error}"
        ) from error
