"""Valid models with valid inputs, from which the mutations start."""

import functools
import warnings
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from ort_files import converted
from random_control import ControlGraph
from support import parse

# ONNX spells some functions out in hundreds of nodes, which take long to compile and add little.
MAX_NODES = 40


class Seed(NamedTuple):
    name: str
    model: onnx.ModelProto
    feeds: dict


def choose(random):
    draw = random.random()
    if draw < 0.03:  # each has many plans, so these few take a fair share of the time
        return control_flow(random.randrange(1 << 32))
    return random.choice(networks() if draw < 0.28 else random.choice(node_tests()))


def control_flow(number):
    """A random graph with loops, branches, sequences and sizes from data."""
    graph = ControlGraph(number)
    return Seed(f"control_flow_{number}", graph.model(), graph.feeds(0))


@functools.cache
def node_tests():
    """A list of seeds for each operator, so that one with many tests is not chosen more often than the others."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow on purpose
        cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    by_operator = {}
    for case in cases:
        graph = case.model.graph
        if len(graph.node) <= MAX_NODES:
            feeds = {port.name: _as_feed(x) for port, x in zip(graph.input, case.data_sets[0][0], strict=False)}
            by_operator.setdefault(graph.node[-1].op_type, []).append(Seed(case.name, case.model, feeds))
    return list(by_operator.values())


@functools.cache
def ort_files():
    """Seeds with their bytes in onnxruntime's own format."""
    kept = ("convolutions", "regions", "transformer", "trees")
    chosen = [seed for seed in networks() if seed.name in kept] + [control_flow(number) for number in (0, 4)]
    return [(seed, converted(seed.model, "ORT_ENABLE_ALL")) for seed in chosen]


def _as_feed(value):
    if isinstance(value, list):
        return [_as_feed(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


@functools.cache
def networks():
    """Small networks that reach fusion, the specialised kernels and the operators that ONNX has no tests for."""
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    def network(name, body, feeds, **weights):
        types = {"float32": "float", "int64": "int64", "int32": "int32"}
        inputs = ", ".join(f"{types[x.dtype.name]}[{','.join('?' * x.ndim)}] {key}" for key, x in feeds.items())
        model = parse(f"({inputs}) => (y) {{ {body} }}", **weights)
        if "nchwc" in body:
            model.opset_import.add(domain="com.microsoft.nchwc", version=1)
        return Seed(name, model, feeds)

    return [
        network(
            "convolutions",
            """a = Conv<pads=[1,1,1,1], strides=[1,1], dilations=[1,1]>(x, w, bias) b = Relu(a)
            c = Conv<group=16, pads=[1,1,1,1], strides=[2,2]>(b, each) d = MaxPool<kernel_shape=[2,2]>(c)
            e = ConvTranspose<strides=[2,2], pads=[0,0,0,0]>(d, w) y = GlobalAveragePool(e)""",
            {"x": normal(1, 16, 11, 13)},
            w=normal(16, 16, 3, 3),
            bias=normal(16),
            each=normal(16, 1, 3, 3),
        ),
        network(
            "blocked",
            """a = com.microsoft.nchwc.ReorderInput(x) b = com.microsoft.nchwc.Conv<activation="Relu">(a, w)
            c = com.microsoft.nchwc.MaxPool<kernel_shape=[2,2]>(b) d = com.microsoft.nchwc.Upsample<scales=[1,1,2,2]>(c)
            y = com.microsoft.nchwc.ReorderOutput<channels=5>(d)""",
            {"x": normal(1, 12, 4, 5)},
            w=normal(16, 16, 1, 1),
        ),
        network(
            "transformer",
            """e = Gather(table, ids) n = LayerNormalization<axis=-1>(e, gain) p = MatMul(n, w) h = Reshape(p, heads)
            q = Transpose<perm=[0,2,1,3]>(h) k = Transpose<perm=[0,2,3,1]>(h) s = MatMul(q, k) m = Add(s, mask)
            a = Softmax<axis=-1>(m) v = MatMul(a, q) y = Gelu(v)""",
            {"ids": rng.integers(0, 20, (2, 7)), "mask": normal(2, 1, 1, 7)},
            table=normal(20, 24),
            gain=normal(24),
            w=normal(24, 24),
            heads=np.int64([0, 0, 3, 8]),
        ),
        network(
            "views",
            """a = Pad<mode="reflect">(x, pads) b = Slice(a, starts, ends, axes, steps) c = Concat<axis=1>(b, b)
            d = Resize<mode="linear">(c, , scales) e = CumSum(d, one) f, g = TopK(e, k)
            y = GatherElements<axis=3>(d, g)""",
            {"x": normal(1, 2, 5, 9)},
            pads=np.int64([0, 0, 1, 2, 0, 0, 2, 1]),
            starts=np.int64([1, -1]),
            ends=np.int64([6, 0]),
            axes=np.int64([2, 3]),
            steps=np.int64([2, -1]),
            scales=np.float32([1, 1, 2, 1.5]),
            one=np.int64(1),
            k=np.int64([3]),
        ),
        network(
            "regions",
            """a = Relu(x) i = NonZero(a) t = Transpose(i) v = GatherND(x, t) s = ScatterND(a, t, v)
            r = ReduceMax(i) n = Squeeze(r) steps = Range(zero, n, one) y = Gather<axis=1>(s, steps)""",
            {"x": normal(4, 9)},
            zero=np.int64(0),
            one=np.int64(1),
        ),
        network(
            "recurrent",
            """a = LSTM<hidden_size=5, direction="bidirectional">(x, w, r, , lengths) y = ReduceMean(a, axes)""",
            {"x": normal(4, 2, 3), "lengths": np.int32([4, 2])},
            w=normal(2, 20, 3),
            r=normal(2, 20, 5),
            axes=np.int64([1]),
        ),
        network(
            "quantised",
            """q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, w, z) f = Cast<to=1>(p) g = Mul(f, s)
            y = com.microsoft.MatMulNBits<K=32, N=5, bits=4, block_size=16, accuracy_level=4>(g, packed, scales)""",
            {"x": normal(3, 19)},
            w=rng.integers(-128, 128, (19, 32), np.int8),
            packed=rng.integers(0, 256, (5, 2, 8), np.uint8),
            scales=normal(5, 2),
        ),
        network(
            "fused",
            """a = com.microsoft.SkipLayerNormalization(x, x, gain) b = com.microsoft.BiasGelu(a, gain)
            c = com.microsoft.MultiHeadAttention<num_heads=2>(b, a, x)
            y, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>(
                c, b, a, past, past, last, total)""",
            {"x": normal(1, 1, 16), "past": normal(1, 2, 3, 8), "last": np.int32([3])},
            gain=normal(16),
            total=np.int32(4),
        ),
        network(
            "trees",
            """y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=2, nodes_treeids=[0,0,0,0,0], nodes_nodeids=[0,1,2,3,4],
            nodes_featureids=[0,2,0,0,0], nodes_values=[0.0,0.5,0.0,0.0,0.0], nodes_truenodeids=[1,3,0,0,0],
            nodes_falsenodeids=[2,4,0,0,0], nodes_modes=["BRANCH_LEQ","BRANCH_LEQ","LEAF","LEAF","LEAF"],
            target_treeids=[0,0,0], target_nodeids=[2,3,4], target_ids=[0,1,0], target_weights=[1.0,2.0,3.0]>(x)""",
            {"x": normal(11, 3)},
        ),
    ]
