"""Calibration as a step of its own, and the files that keep its ranges."""

import numpy as np
import pytest
from onnxruntime import quantization as theirs
from onnxruntime.quantization.CalTableFlatBuffers.TrtTable import TrtTable
from quantising import perceptron

from onnxjit import quantization
from onnxjit.errors import InvalidArgument
from onnxjit.quantization import calibrate


@pytest.mark.parametrize("kind", [calibrate.MinMaxCalibrater, calibrate.EntropyCalibrater])
def test_a_calibrater_is_made_directly_and_leaves_nothing_in_the_cache(kind, empty_cache):
    model, feeds = perceptron()
    calibrater = kind(model, ["MatMul"], "unused.onnx", symmetric=True, use_external_data_format=False)
    calibrater.augment_graph()
    calibrater.create_inference_session()
    calibrater.collect_data([feeds])
    ranges, reach = calibrater.compute_data(), np.abs(feeds["x"]).max()
    assert (list(ranges), ranges["x"].range_value) == (["x", "h"], (-reach, reach))
    assert not list(empty_cache.rglob("*"))
    assert isinstance(quantization.create_calibrator(model, calibrate_method=kind.method), kind)


def test_ranges_for_each_channel_are_refused():
    with pytest.raises(InvalidArgument, match="per_channel"):
        quantization.create_calibrator(perceptron()[0], extra_options={"per_channel": True})


def test_tables_are_read_by_onnxruntime(tmp_path):
    quantization.write_calibration_table({"bias": (-3, 2), "a": (0, 0.5)}, tmp_path)
    assert (tmp_path / "calibration.cache").read_text() == "a 0.5\nbias 3.0\n"
    table = TrtTable.GetRootAs((tmp_path / "calibration.flatbuffers").read_bytes())
    rows = map(table.Dict, range(table.DictLength()))
    assert [(row.Key(), row.Value()) for row in rows] == [(b"a", b"0.5"), (b"bias", b"3.0")]
    theirs.save_tensors_data(theirs.load_tensors_data(tmp_path / "calibration.json"), tmp_path / "theirs.json")
    assert quantization.load_tensors_data(tmp_path / "theirs.json")["bias"].range_value == (-3, 2)


def test_bad_tables(tmp_path):
    with pytest.raises(InvalidArgument, match="one line"):
        quantization.write_calibration_table({"a 1\nb": (0, 1)}, tmp_path)
    (tmp_path / "other.json").write_text("[]")
    with pytest.raises(InvalidArgument, match="does not hold"):
        quantization.load_tensors_data(tmp_path / "other.json")
