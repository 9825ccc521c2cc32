"""Calibrated ranges in files, in the formats that onnxruntime and TensorRT read."""

import json
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxjit.errors import InvalidArgument
from onnxjit.files import write_atomically
from onnxjit.quantization.calibrate import CalibrationMethod, TensorData, TensorsData
from onnxjit.tools.model_file import FilePath

_BOUNDS = ("lowest", "highest")


def save_tensors_data(tensors_data: TensorsData, path: FilePath) -> None:
    def entry(data: TensorData) -> dict[str, Any]:
        arrays = ({"CLS": "numpy.array", "dtype": each.dtype.name, "data": [each.item()]} for each in data.range_value)
        return {"CLS": "TensorData", **dict(zip(_BOUNDS, arrays, strict=True))}

    method = {"CLS": "CalibrationMethod", "value": f"CalibrationMethod.{tensors_data.calibration_method}"}
    entries = {name: entry(TensorData.of(data)) for name, data in tensors_data.items()}
    text = json.dumps({"CLS": "TensorsData", "calibration_method": method, "data": entries})
    write_atomically(Path(path), [text.encode()])


def load_tensors_data(path: FilePath) -> TensorsData:
    try:
        saved = json.loads(Path(path).read_bytes())
        method = CalibrationMethod.from_string(saved["calibration_method"]["value"].rpartition(".")[2])
        ranges = {
            name: [np.array(entry[bound]["data"], entry[bound]["dtype"]) for bound in _BOUNDS]
            for name, entry in saved["data"].items()
        }
        return TensorsData(method, ranges)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InvalidArgument(f"{path} does not hold calibrated ranges: {error!r}") from error


def write_calibration_table(calibration_cache: Mapping[str, Any], dir: FilePath = ".") -> None:  # noqa: A002
    """`calibration.json` has the ranges. `.cache` and `.flatbuffers` have each tensor's greatest magnitude."""
    ranges = TensorsData(getattr(calibration_cache, "calibration_method", CalibrationMethod.MinMax), calibration_cache)
    if broken := [name for name in ranges if "\n" in name]:
        raise InvalidArgument(f"the name {broken[0]!r} does not fit on one line of a calibration table")
    reaches = {name: str(np.abs(ranges[name].range_value).max().item()) for name in sorted(ranges)}
    lines = (f"{name} {reach}\n".encode() for name, reach in reaches.items())
    save_tensors_data(ranges, Path(dir, "calibration.json"))
    write_atomically(Path(dir, "calibration.cache"), lines)
    write_atomically(Path(dir, "calibration.flatbuffers"), [_flat_table(reaches)])


def _flat_table(pairs: Mapping[str, str]) -> bytes:
    """A FlatBuffer whose root has one field: a vector of tables, each of two strings.

    A table starts with the distance back to its layout, and each other offset counts from where it is stored.
    """
    row_layout, root_layout, root = 4, 12, 20
    head = struct.pack("<I4H3H2xiII", root, *(8, 12, 4, 8), *(6, 8, 4), root - root_layout, 4, len(pairs))
    vector, rows = bytearray(), bytearray()
    for key, value in (map(_flat_string, pair) for pair in pairs.items()):
        start = len(head) + 4 * len(pairs) + len(rows)
        vector += struct.pack("<I", start - len(head) - len(vector))
        rows += struct.pack("<iII", start - row_layout, 8, 4 + len(key)) + key + value
    return head + vector + rows


def _flat_string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<I", len(data)) + data + bytes(4 - len(data) % 4)
