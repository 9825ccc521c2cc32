"""Small float models, and checks that hold for whatever the tools write."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import support

from onnxjit import quantization
from onnxjit.tools.protos import all_graphs


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def perceptron(opset=17, dtype=np.float32, **weights):
    kind = {np.float32: "float", np.float16: "float16"}[dtype]
    text = f"""({kind}[n, 48] x) => ({kind}[n, 10] y) {{
        [first] h = MatMul(x, w)
        r = Relu(h)
        [second] y = Gemm<transB = 1>(r, v, b)
    }}"""
    defaults = {"w": normal(48, 40, dtype=dtype), "v": normal(10, 40, dtype=dtype), "b": normal(10, dtype=dtype)}
    return support.parse(text, opset, **defaults | weights), {"x": normal(16, 48, dtype=dtype)}


def residual_network(opset=17, **weights):
    text = """(float[n, 3, 8, 8] x) => (float[n, 5] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, w, b)
        r = Relu(c)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
        d = Conv(p, v)
        s = Add(d, p)
        t = Relu(s)
        g = GlobalAveragePool(t)
        f = Flatten(g)
        y = Gemm(f, u, a)
    }"""
    defaults = {"w": normal(8, 3, 3, 3), "b": normal(8), "v": normal(8, 8, 1, 1), "u": normal(8, 5), "a": normal(5)}
    return support.parse(text, opset, **defaults | weights), {"x": normal(4, 3, 8, 8)}


def dynamic(model, path, feeds, **settings):
    quantization.quantize_dynamic(model, path, **settings)


def static(model, path, feeds, **settings):
    quantization.quantize_static(model, path, [feeds], **settings)


def weights_only(model, path, feeds, **settings):
    quantization.quantize_weights(model, path, **{"bits": 8} | settings)


TOOLS = (dynamic, static, weights_only)


def error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def operators(model):
    return Counter(node.op_type for graph in all_graphs(model.graph) for node in graph.node)


def stored(model, name):
    return next(onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer if tensor.name == name)


def exact_peer(model, feeds):
    """By default, onnxruntime's 8-bit products saturate on processors that lack VNNI."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # That mode cannot load integer operators whose activations are signed.
    signed = {tensor.name for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.INT8}
    if not any(
        node.op_type in ("QGemm", "QLinearConv", "QLinearMatMul") and node.input[2] in signed
        for node in model.graph.node
    ):
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def checked(path, original, feeds, tolerance=0.03):
    """The saved model, once it is seen to be valid and to give nearly the original's results on both runtimes."""
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    want = support.peer(original, feeds)
    for outputs in (support.session(model).run(None, feeds), exact_peer(model, feeds)):
        for got, exact in zip(outputs, want, strict=True):
            assert (got.dtype, got.shape) == (exact.dtype, exact.shape)
            assert error(got, exact) < tolerance
    return model
