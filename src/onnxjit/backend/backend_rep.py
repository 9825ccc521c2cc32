"""A model that the backend has prepared."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx.backend import base

from onnxjit.api.misuse import Misuse
from onnxjit.api.options import RunOptions
from onnxjit.api.session import InferenceSession


class BackendRep(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = self._session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` are a list in the model's order, a dict by name, or one array. Keywords set `RunOptions`."""
        names = [port.name for port in self.session.get_inputs()]
        outputs = self.session.run(None, by_name(names, inputs), configured(RunOptions(), kwargs))
        return base.namedtupledict("Outputs", [port.name for port in self.session.get_outputs()])(*outputs)


OnnxRuntimeBackendRep = BackendRep


def by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) > len(names):
        raise Misuse(f"{len(values)} values were given for the inputs {names}")
    return dict(zip(names, values, strict=False))


def configured(options: Any, keywords: Mapping[str, Any]) -> Any:
    """Callers pass the same keywords to every backend, so those that are no option here are ignored."""
    for name, value in keywords.items():
        if name in vars(options):
            setattr(options, name, value)
    return options
