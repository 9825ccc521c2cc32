"""ONNX's backend interface (`onnx.backend.base`), which its test suite and some converters drive."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from onnxjit.api.options import RunOptions, SessionOptions
from onnxjit.api.session import InferenceSession
from onnxjit.errors import InvalidArgument


class BackendRep(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` are a list in the model's order, a dict by name, or one array. Keywords set `RunOptions`."""
        names = [port.name for port in self.session.get_inputs()]
        outputs = self.session.run(None, _by_name(names, inputs), _configured(RunOptions(), kwargs))
        return base.namedtupledict("Outputs", [port.name for port in self.session.get_outputs()])(*outputs)


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        return cls.supports_device(device)

    @classmethod
    def prepare(
        cls, model: onnx.ModelProto | str | os.PathLike[str] | bytes, device: str = "CPU", **kwargs: Any
    ) -> BackendRep:
        """Keywords set `SessionOptions`."""
        if not cls.supports_device(device):
            raise InvalidArgument(f"the backend runs on 'CPU', not on {device!r}")
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        return BackendRep(InferenceSession(source, _configured(SessionOptions(), kwargs)))

    @classmethod
    def run_model(cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs, **kwargs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Run one node on tensors. The keyword `opset_version` is that of its domain, by default the newest."""
        feed = _by_name([name for name in node.input if name], inputs)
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


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) > len(names):
        raise InvalidArgument(f"{len(values)} values were given for the inputs {names}")
    return dict(zip(names, values, strict=False))


def _value_info(name: str, tensor: np.ndarray[Any, Any]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.shape)


def _configured(options: Any, keywords: Mapping[str, Any]) -> Any:
    """Callers pass the same keywords to every backend, so those that are no option here are ignored."""
    for name, value in keywords.items():
        if name in vars(options):
            setattr(options, name, value)
    return options


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run = run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
