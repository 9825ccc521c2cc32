"""`QNNExecutionProvider`: Qualcomm's NPU, through the plugin in the `onnxruntime-qnn` package."""

from __future__ import annotations

import importlib
import importlib.util
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from onnxjit.graph.ir import Node
from onnxjit.providers.interface import Provider, Unusable

if TYPE_CHECKING:
    from onnxjit.providers.plugin.library import Device

NAME = "QNNExecutionProvider"
MAX_RANK = 4  # HTP accepts five axes, but several of its operators then crash or give wrong results
_PACKAGE = "onnxruntime_qnn"
_EMULATED_CHIP = "57"  # Snapdragon 8 Gen 3. The emulator's own default has no floats.


def _is_emulated() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def is_available() -> bool:
    """The emulator is far slower than the CPU, so it has to be asked for by name."""
    return not _is_emulated() and importlib.util.find_spec(_PACKAGE) is not None


def create(options: Mapping[str, str]) -> Provider:
    from onnxjit.providers.plugin import hosted

    return hosted.provider(_installed_device(), options)


def _installed_device() -> Device:
    from onnxjit.providers.plugin import library

    try:
        package = importlib.import_module(_PACKAGE)
    except ImportError as error:
        raise Unusable("its plugin is not installed: pip install --no-deps onnxruntime-qnn") from error
    devices = library.load(package.get_library_path(), NAME)
    if not devices:
        raise Unusable("its plugin found no device to run on")
    return max(devices, key=lambda device: device.type == "NPU")


def with_defaults(options: Mapping[str, str], folder: Path) -> dict[str, str]:
    # The plugin would leave the first QuantizeLinear and the last DequantizeLinear to the host.
    defaults = {"offload_graph_io_quantization": "0"}
    if _is_emulated() and "htp_arch" not in options:
        defaults["soc_model"] = _EMULATED_CHIP
    completed = defaults | dict(options)
    if "backend_type" not in completed:
        backend = completed.get("backend_path", "QnnHtp.dll" if platform.system() == "Windows" else "libQnnHtp.so")
        completed["backend_path"] = str(folder / backend) if (folder / backend).is_file() else backend
    return completed


def fault(node: Node) -> str | None:
    """What HTP accepts, and then gets wrong, crashes on or cannot compile."""
    stated = node.attributes
    if node.op == "AveragePool" and (any(stated["pads"] or ()) or stated["auto_pad"].startswith("SAME")):
        return "HTP averages padded windows wrongly"
    if node.op == "MaxPool":
        steps = zip(stated["strides"] or (), stated["kernel_shape"], strict=False)
        if any(stride > size for stride, size in steps):
            return "HTP can crash on a pool whose stride is longer than its window"
    if node.op == "Conv":
        widths = zip(stated["pads"] or (), node.input(1).shape[2:] * 2, strict=False)
        if any(pad >= size for pad, size in widths):
            return "HTP gets a convolution wrong if its padding is as wide as its kernel"
    if node.op == "ConvTranspose" and any(stated["output_padding"] or ()):
        return "HTP gets output_padding wrong"
    if node.op == "ConvTranspose" and any(dilation != 1 for dilation in stated["dilations"] or ()):
        return "HTP has no dilated ConvTranspose"
    return None
