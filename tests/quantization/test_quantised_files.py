"""The tools never damage their input, and never leave part of a file."""

import errno
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from quantising import TOOLS, checked, dynamic, perceptron

from onnxjit import errors, quantization

every_tool = pytest.mark.parametrize("tool", TOOLS)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def saved_apart(folder, location="weights"):
    onnx.save(perceptron(opset=11)[0], folder / "float.onnx", save_as_external_data=True, location=location)
    return folder / "float.onnx"


@every_tool
@pytest.mark.parametrize("apart", [False, True])
def test_external_weights_named_like_the_outputs(tool, apart, path):
    model, feeds = perceptron()
    source = saved_apart(path.parent, f"{path.name}.data")
    before = contents(path.parent)
    tool(source, path, feeds, use_external_data_format=apart, nodes_to_exclude=["second"])
    after = contents(path.parent)
    assert before.items() <= after.items()
    assert len(after) == len(before) + 1 + apart
    for name in before:
        path.with_name(name).unlink()
    checked(path, model, feeds)


@every_tool
@pytest.mark.parametrize("name", ["float.onnx", "weights", "link"])
def test_output_may_not_be_part_of_the_input(tool, name, tmp_path):
    source = saved_apart(tmp_path)
    (tmp_path / "link").symlink_to(source)
    before = contents(tmp_path)
    with pytest.raises(errors.InvalidArgument, match="part of the input"):
        tool(source, tmp_path / name, perceptron()[1])
    assert contents(tmp_path) == before


@every_tool
@pytest.mark.parametrize("apart", [False, True])
def test_weights_inside_a_file_survive_opset_conversion(tool, apart, path):
    model, feeds = perceptron(opset=9)
    onnx.save(model, source := path.with_name("float.onnx"))
    tool(source, path, feeds, use_external_data_format=apart, nodes_to_exclude=["first"])
    checked(path, model, feeds)


@every_tool
def test_message_is_not_changed(tool, path):
    model, feeds = perceptron(opset=9)
    before = model.SerializeToString()
    tool(model, path, feeds)
    assert model.SerializeToString() == before


@pytest.mark.parametrize("apart", [False, True])
def test_failed_write_leaves_the_earlier_output(apart, path, monkeypatch):
    model, feeds = perceptron()
    dynamic(model, path, feeds, use_external_data_format=apart)
    before, replace = contents(path.parent), Path.replace

    def fail_on_the_model(draft, target):
        if target == path:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(draft, target)

    monkeypatch.setattr(Path, "replace", fail_on_the_model)
    with pytest.raises(errors.Fail, match="No space left"):
        dynamic(model, path, feeds, use_external_data_format=apart, reduce_range=True)
    assert contents(path.parent) == before


def test_bad_files_are_explained(path, tmp_path):
    source = saved_apart(tmp_path)
    with pytest.raises(errors.InvalidArgument, match="folder that exists"):
        quantization.quantize_dynamic(source, tmp_path / "missing" / "model.onnx")
    with pytest.raises(errors.InvalidArgument, match="not loaded"):
        quantization.quantize_dynamic(onnx.load(source, load_external_data=False), path)
    (tmp_path / "weights").write_bytes(b"short")
    with pytest.raises(errors.InvalidGraph, match="cannot read the weight 'w'"):
        quantization.quantize_dynamic(source, path)
    source.write_text("<html>")
    with pytest.raises(errors.InvalidProtobuf, match="HTML"):
        quantization.quantize_dynamic(source, path)
    assert not path.exists()


def test_pre_process_adds_shapes(path):
    quantization.quant_pre_process(saved_apart(path.parent), path)
    assert {info.name for info in checked(path, *perceptron(), tolerance=1e-6).graph.value_info} == set("hry")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_shown_on_a_terminal(is_terminal, path, monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    model, feeds = perceptron()
    quantization.quantize_static(model, path, iter([feeds]))
    shown = capsys.readouterr()
    assert not shown.out
    assert ("Calibrating" in shown.err, "Quantising" in shown.err) == (is_terminal, is_terminal)


def test_imports_under_onnxruntimes_name():
    script = """if True:
        import onnxjit
        onnxjit.replace_onnxruntime()
        from onnxruntime.quantization import CalibraterBase, QuantizationMode
        from onnxruntime.quantization.calibrate import create_calibrator
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
        from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer
        from onnxruntime.quantization.qdq_quantizer import QDQQuantizer
        from onnxruntime.quantization.registry import IntegerOpsRegistry, QDQRegistry, QLinearOpsRegistry
        from onnxruntime.quantization.shape_inference import quant_pre_process
        print(QDQQuantizer.__module__)
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).startswith("onnxjit.")
