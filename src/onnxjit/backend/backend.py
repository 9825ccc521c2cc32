"""Preparing models and nodes."""

import os
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from onnxjit.api.misuse import Misuse
from onnxjit.api.options import SessionOptions
from onnxjit.api.session import InferenceSession
from onnxjit.backend.backend_rep import BackendRep, by_name, configured

_Model = onnx.ModelProto | str | os.PathLike[str] | bytes | InferenceSession | BackendRep


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str | None) -> bool:
        return device is None or device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str | None = None, **kwargs: Any) -> bool:
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: _Model, device: str | None = None, **kwargs: Any) -> BackendRep:
        """Keywords set `SessionOptions`."""
        if not cls.supports_device(device):
            raise Misuse(f"the backend runs on 'CPU', not on {device!r}")
        if isinstance(model, BackendRep):
            return model
        if isinstance(model, InferenceSession):
            return BackendRep(model)
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        return BackendRep(InferenceSession(source, configured(SessionOptions(), kwargs)))

    @classmethod
    def run_model(cls, model: _Model, inputs: Any, device: str | None = None, **kwargs: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs, **kwargs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str | None = None, outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Run one node on tensors. The keyword `opset_version` is that of its domain, by default the newest."""
        feed = by_name([name for name in node.input if name], inputs)
        tensors = {name: np.asarray(value) for name, value in feed.items()}
        graph = helper.make_graph(
            [node],
            node.op_type,
            [_value_info(name, tensor) for name, tensor in tensors.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        versions = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
        versions[node.domain] = kwargs.get("opset_version", versions.get(node.domain, 1))
        imports = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
        return cls.run_model(helper.make_model(graph, opset_imports=imports), tensors, device, **kwargs)


def _value_info(name: str, tensor: np.ndarray[Any, Any]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.shape)


OnnxRuntimeBackend, OnnxRuntimeBackendRep = Backend, BackendRep
is_compatible = Backend.is_compatible
prepare = Backend.prepare
run = run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
