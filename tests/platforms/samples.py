"""The models that every platform runs: two trained networks, and some that reach the other kinds of kernel."""

import json
import re
import shutil
from typing import NamedTuple

import numpy as np
import onnx
from comparing import full_range, normal
from support import assert_same, parse, plain

from platforms.machines import INSTALLED, THIS_PYTHON


class Sample(NamedTuple):
    model: onnx.ModelProto
    feeds: list[dict]

    def check(self, feed, outputs):
        """Integers must be exact."""
        for got, want in zip(outputs, plain(self.model, feed), strict=True):
            assert_same(got, want, rtol=1e-4, atol=1e-5 * float(np.abs(want).max()))


def text_direction():
    """PaddleOCR's MobileNetV3."""
    model = onnx.load(INSTALLED / "networks/rapidocr/models/ch_ppocr_mobile_v2.0_cls_mobile.onnx")
    return Sample(model, [{"x": normal(2, 3, 48, 192)}])


def voice_activity():
    """Silero's detector, which has convolutions, an LSTM and branches."""
    model = onnx.load(INSTALLED / "networks/silero_vad/data/silero_vad_16k_op15.onnx")
    return Sample(model, [{"input": normal(2, 576) / 4, "state": normal(2, 2, 128) / 4, "sr": np.array(16000)}])


def quantised():
    """Products of bytes over their whole range, and of 4-bit weights, with partial tiles."""
    text = """(uint8[n,70] u, int8[n,70] s, uint8[1,32,9,9] image, float[n,96] x) => (a, b, c, d, float[n,40] e) {
        a = MatMulInteger(u, w, zero)
        b = MatMulInteger(s, w)
        c = ConvInteger<pads=[1,1,1,1]>(image, filters, zero)
        d = QLinearMatMul(u, unit, zero, w, unit, signed_zero, scale, zero)
        e = com.microsoft.MatMulNBits<K=96, N=40, bits=4, block_size=32, accuracy_level=4>(x, nibbles, scales)
    }"""
    weights = {"w": full_range(np.int8, 70, 45), "filters": full_range(np.int8, 32, 32, 3, 3)}
    weights |= {"zero": np.uint8(121), "signed_zero": np.int8(0), "unit": np.float32(1), "scale": np.float32(1024)}
    weights |= {"nibbles": full_range(np.uint8, 40, 3, 16), "scales": normal(40, 3)}

    def feed(rows):
        # With 127 in every block, quantising these to 8 bits changes nothing.
        x = np.random.default_rng(rows).integers(-127, 128, (rows, 96)).astype(np.float32)
        x[:, ::16] = 127
        bytes_ = {"u": full_range(np.uint8, rows, 70), "s": full_range(np.int8, rows, 70)}
        return bytes_ | {"image": full_range(np.uint8, 1, 32, 9, 9), "x": x}

    return Sample(parse(text, **weights), [feed(1), feed(29)])


def layers():
    """A transformer's layer, a wide convolution, and conversions that some processors have no instruction for."""
    text = """(int64[n] ids, float[1,32,10,10] image, double[n] d) => (y, best, places, features, narrow, whole) {
        rows = Gather(table, ids) x = Cast<to=1>(rows) normed = LayerNormalization(x, gain)
        q = MatMul(normed, w) k = Transpose(normed) scores = MatMul(q, k) shares = Softmax(scores)
        mixed = MatMul(shares, x) y = Gelu(mixed)
        best, places = TopK(x, three)
        features = Conv<pads=[1,1,1,1]>(image, filters)
        narrow = Cast<to=10>(image) rounded = Round(d) whole = Cast<to=7>(rounded)
    }"""
    weights = {"table": normal(50, 48).astype(np.float16), "gain": normal(48), "w": normal(48, 48) / 48}
    weights |= {"three": np.array([3]), "filters": normal(32, 32, 3, 3)}
    feed = {"ids": np.arange(37), "image": normal(1, 32, 10, 10), "d": 100 * normal(37).astype(np.float64)}
    return Sample(parse(text, **weights), [feed])


def functions():
    """Every function that generated code may take from the C library."""
    unary = "Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Atanh Exp Log Erf Elu Softplus"
    calls = [
        *(f"{op}(x)" for op in unary.split()),
        "Acosh(above_one)",
        "Pow(above_one, x)",
        "Mod<fmod=1>(above_one, x)",
    ]
    nodes = "".join(f" y{number} = {call}" for number, call in enumerate(calls))
    results = ", ".join(f"y{number}" for number in range(len(calls)))
    body = f"above_one = Reciprocal(x) {nodes} y = Sum({results})"
    narrow = re.sub(r"\b(x|y\d*|above_one)\b", r"narrow_\1", body)
    x = np.linspace(0.11, 0.93, 21)
    model = parse(f"(double[21] x, float[21] narrow_x) => (y, narrow_y) {{ {body} {narrow} }}")
    return Sample(model, [{"x": x, "narrow_x": x.astype(np.float32)}])


ALL = text_direction, voice_activity, quantised, layers, functions


class Folder:
    """Some samples as files, where `serve.py` runs them."""

    def __init__(self, path, makers=ALL):
        self.path, self._samples = path, {make.__name__: make() for make in makers}
        for name, sample in self._samples.items():
            onnx.save(sample.model, path / f"{name}.onnx")
            for number, feed in enumerate(sample.feeds):
                np.savez(path / f"{name}.{number}.npz", **feed)

    def precompile(self, processor, python=THIS_PYTHON):
        """Gives the environment of a process that may run only this code."""
        python.run("-m", "platforms.precompile", processor, folder=self.path)
        return {"ONNXJIT_PRECOMPILED": "compiled", "ONNXJIT_COMPILE": "never"}

    def check(self, python, **environment):
        """Run them all and check their outputs. Gives what `serve.py` reports of its process."""
        shutil.rmtree(self.path / "outputs", ignore_errors=True)
        printed = python.run("-m", "platforms.serve", folder=self.path, ONNXJIT_CACHE_DIR="cache", **environment)
        for name, sample in self._samples.items():
            for number, feed in enumerate(sample.feeds):
                with np.load(self.path / "outputs" / f"{name}.{number}.npz") as outputs:
                    sample.check(feed, outputs.values())
        return json.loads(printed)
