"""Registering provider libraries, and choosing providers by device."""

import numpy as np
import pytest
from support import assert_same, parse

import onnxjit

CPU, QNN = "CPUExecutionProvider", "QNNExecutionProvider"
MODEL = parse("(float[2,3] x) => (y) { y = Add(x, x) }").SerializeToString()
X = np.float32([[1, -2, 3], [-4, 5, 6]])


def test_the_cpu_is_the_first_device(runtime):
    cpu, options = runtime.get_ep_devices()[0], runtime.SessionOptions()
    assert (cpu.ep_name, cpu.ep_options, cpu.device.type) == (CPU, {}, runtime.OrtHardwareDeviceType.CPU)
    options.add_provider_for_devices([cpu], {})
    assert options.has_providers()


def test_mistakes_with_libraries_are_named(tmp_path):
    with pytest.raises(onnxjit.NoSuchFile, match="absent"):
        onnxjit.register_execution_provider_library("a", tmp_path / "absent.so")
    (tmp_path / "text.so").write_text("no library")
    with pytest.raises(onnxjit.EPFail, match=r"text\.so"):
        onnxjit.register_execution_provider_library("a", tmp_path / "text.so")
    with pytest.raises(onnxjit.InvalidArgument, match="'a'"):
        onnxjit.unregister_execution_provider_library("a")
    with pytest.raises(onnxjit.InvalidArgument, match="one provider"):
        onnxjit.SessionOptions().add_provider_for_devices([], {})


def test_a_session_runs_on_a_device_of_a_registered_library():
    plugin, options = pytest.importorskip("onnxruntime_qnn"), onnxjit.SessionOptions()
    onnxjit.register_execution_provider_library(QNN, plugin.get_library_path())
    try:
        assert QNN in onnxjit.get_available_providers()
        options.add_provider_for_devices([device for device in onnxjit.get_ep_devices() if device.ep_name == QNN], {})
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        session = onnxjit.InferenceSession(MODEL, options)
    finally:
        onnxjit.unregister_execution_provider_library(QNN)
    assert [device.ep_name for device in onnxjit.get_ep_devices()] == [CPU]
    assert_same(session.run(None, {"x": X}), [2 * X], rtol=2e-3)
    assert [piece.ep_name for piece in session.get_provider_graph_assignment_info()] == [QNN]
