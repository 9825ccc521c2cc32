"""Any device of a plugin library, as a provider."""

import os
from collections.abc import Mapping
from pathlib import Path

from onnxjit.graph.ir import Graph, Node
from onnxjit.providers.interface import Provider
from onnxjit.providers.plugin import qnn
from onnxjit.providers.plugin.instance import Instance
from onnxjit.providers.plugin.library import Device
from onnxjit.providers.plugin.provider import BackendProvider, Compiled
from onnxjit.providers.plugin.vetting import Limits


class PluginBackend:
    def __init__(self, device: Device, options: Mapping[str, str]) -> None:
        # Nothing in the interface tells a plugin's precision, and those for NPUs and GPUs default to float16.
        self.limits = Limits(half_precision=True)
        if device.ep_name == qnn.NAME:
            options = qnn.with_defaults(options, Path(device.library_path).parent)
            self.limits = self.limits._replace(max_rank=qnn.MAX_RANK, fault=qnn.fault)
        self._device, self._options = device, options
        file = os.stat(device.library_path)
        self.identity = f"{device.library_path} {file.st_size} {file.st_mtime_ns} {device.type} {device.device_id}"
        self.channels_last = Instance(device, options).wants_channels_last()

    def declined(self, graph: Graph) -> Mapping[Node, str]:
        return Instance(self._device, self._options).declined(graph)

    def compile(self, graph: Graph) -> Compiled:
        instance = Instance(self._device, self._options)
        instance.compile(graph)
        return instance.run


def provider(device: Device, options: Mapping[str, str]) -> Provider:
    return BackendProvider(lambda remaining: PluginBackend(device, remaining), options)
