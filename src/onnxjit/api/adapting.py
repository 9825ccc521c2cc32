"""Options that are settled only once the model is known: those that it stores, and a policy's choice of providers."""

import json
from collections.abc import Mapping, Sequence

from onnxjit.api.devices import OrtEpDevice, OrtHardwareDeviceType, get_ep_devices
from onnxjit.api.enumeration import Enumeration
from onnxjit.api.options import SessionOptions
from onnxjit.errors import Fail
from onnxjit.model.manifest import Manifest

_STORED_OPTIONS = (
    "intra_op_num_threads",
    "inter_op_num_threads",
    "execution_mode",
    "graph_optimization_level",
    "enable_profiling",
)
_MAX_SELECTIONS = 8


class OrtExecutionProviderDevicePolicy(Enumeration):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


_PREFERRED = {
    OrtExecutionProviderDevicePolicy.PREFER_GPU: OrtHardwareDeviceType.GPU,
    OrtExecutionProviderDevicePolicy.MAX_PERFORMANCE: OrtHardwareDeviceType.GPU,
    OrtExecutionProviderDevicePolicy.PREFER_NPU: OrtHardwareDeviceType.NPU,
    OrtExecutionProviderDevicePolicy.MAX_EFFICIENCY: OrtHardwareDeviceType.NPU,
    OrtExecutionProviderDevicePolicy.MIN_OVERALL_POWER: OrtHardwareDeviceType.NPU,
}


def apply_stored_options(options: SessionOptions, metadata: Mapping[str, str], model_name: str) -> None:
    try:
        stored = json.loads(metadata.get("ort_config", "{}")).get("session_options", {})
        for name in stored.keys() & _STORED_OPTIONS:
            setattr(options, name, stored[name])
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise Fail(f"the ort_config in the metadata of {model_name} is not valid: {error}") from error


def select_providers(options: SessionOptions, manifest: Manifest) -> None:
    """Replace the options' policy with the providers that it chooses."""
    policy, options._policy = options._policy, None
    devices = get_ep_devices()
    chosen: Sequence[OrtEpDevice]
    if callable(policy):
        chosen = policy(devices, _described(manifest), {}, _MAX_SELECTIONS)
        if not 0 < len(chosen) <= _MAX_SELECTIONS:
            raise Fail(f"the selection delegate must choose 1 to {_MAX_SELECTIONS} devices, not {len(chosen)}")
    else:
        chosen = [device for device in devices if device.device.type == _PREFERRED.get(policy)][:1]
    for name in dict.fromkeys(device.ep_name for device in chosen):
        options.add_provider_for_devices([device for device in chosen if device.ep_name == name], {})


def _described(manifest: Manifest) -> dict[str, str]:
    fields = ("producer_name", "graph_name", "graph_description", "domain", "description", "version")
    return {name: str(getattr(manifest, name)) for name in fields} | manifest.custom_metadata
