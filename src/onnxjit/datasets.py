"""The three small models that onnxruntime's tutorials open, with the same names and results."""

import functools
import tempfile
from pathlib import Path

import onnx.parser

from onnxjit.files import write_atomically

_OPSETS = '<ir_version: 3, opset_import: ["": 9, "ai.onnx.ml": 1], producer_name: "onnxjit">'
_GRAPHS = {
    "sigmoid.onnx": "sigmoid (float[3,4,5] x) => (float[3,4,5] y) { y = Sigmoid (x) }",
    "mul_1.onnx": "mul (float[3,2] X) => (float[3,2] Y) <float[3,2] W = {1, 2, 3, 4, 5, 6}> { Y = Mul (X, W) }",
    # The fitted numbers are those of onnxruntime's model.
    "logreg_iris.onnx": """
        iris (float[3,2] float_input) => (int64[3] label, seq(map(int64, float[])) probabilities) {
            label, scores = ai.onnx.ml.LinearClassifier <
                classlabels_ints = [0, 1, 2],
                coefficients = [0.38574114, 1.3805406, -2.13145, -0.9928048, 0.6427745, -1.7489388],
                intercepts = [0.2496292, 0.5820278, -0.94161665],
                post_transform = "LOGISTIC"
            > (float_input)
            shares = ai.onnx.ml.Normalizer <norm = "L1"> (scores)
            probabilities = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1, 2]> (shares)
        }""",
}


def get_example(name: str) -> str:
    """The path of a file that lasts as long as this process."""
    if name not in _GRAPHS:
        raise FileNotFoundError(f"there is no example {name!r}, only {list(_GRAPHS)}")
    path = Path(_folder().name, name)
    write_atomically(path, [onnx.parser.parse_model(_OPSETS + _GRAPHS[name]).SerializeToString()])
    return str(path)


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="onnxjit-examples-")
