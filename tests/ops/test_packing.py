import numpy as np
import pytest
from layer_support import check, check_rejected, integers, reference
from support import plain, single_node

from onnxjit.ops.gguf import FORMATS


@pytest.mark.parametrize("output_type", [2, 12])
@pytest.mark.parametrize("length", [0, 1, 23])
@pytest.mark.parametrize("code", [{"bits": 3}, {"radix": 3, "group_size": 5}, {"radix": 7, "group_size": 22}])
def test_packing_and_unpacking(code, length, output_type):
    inputs = {"x": np.random.default_rng(0).integers(0, code.get("radix", 8), (2, length, 3), np.uint8)}
    check("Pack", inputs, axis=1, output_type=output_type, oracle=reference, **code)
    (words,) = plain(single_node("Pack", inputs, axis=1, output_type=output_type, **code), inputs)
    check("Unpack", {"x": words, "count": np.int64(length)}, axis=1, oracle=[inputs["x"]], **code)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", FORMATS)
def test_gguf_formats(name):
    elements, size, _ = FORMATS[name]
    inputs = {"x": integers(np.random.default_rng(0), np.uint8, 12 * size)}
    check("DequantizePacked", inputs, format=name, shape=[4, 3 * elements], oracle=reference, tolerance=0)


def test_misfits_are_rejected():
    x = np.uint8([255])
    check_rejected("below 4", "Pack", {"x": x}, bits=2)
    check_rejected("either bits", "Pack", {"x": x}, bits=2, radix=3)
    check_rejected("take 2 words", "Unpack", {"x": x, "count": np.int64(3)}, bits=3)
    check_rejected("5 digits", "Unpack", {"x": x, "count": np.int64(5)}, radix=3, group_size=5)
    check_rejected("payload", "DequantizePacked", {"x": x}, format="gguf:q4_0", shape=[32])
