"""Decoders as onnxruntime-genai's model builder writes them: making one with random weights, and lengthening one."""

import shutil
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

BLOCK = 32  # weights that share a scale
EPSILON = 1e-5


class Shape(NamedTuple):
    layers: int
    width: int
    feed_forward: int
    heads: int
    key_heads: int
    vocabulary: int


# Llama 3.2 1B's layers with Llama 2's vocabulary: 1.04 billion weights.
BILLION = Shape(layers=16, width=2048, feed_forward=8192, heads=32, key_heads=8, vocabulary=32000)


class _Writer:
    """Collects a graph. Weights go straight to their file, so that only one is in memory at a time."""

    def __init__(self, data: BinaryIO) -> None:
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []
        self._data, self._rng = data, np.random.default_rng(0)

    def node(self, operator: str, inputs: list[str], outputs: list[str], **attributes: object) -> str:
        domain, _, name = operator.rpartition(".")
        self.nodes.append(helper.make_node(name, inputs, outputs, outputs[0], domain=domain, **attributes))
        return outputs[0]

    def constant(self, name: str, value: np.ndarray) -> str:
        return self.node("Constant", [], [name], value=numpy_helper.from_array(value))

    def weight(self, name: str, array: np.ndarray) -> str:
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, data_type=element, dims=array.shape, data_location=TensorProto.EXTERNAL)
        place = {"location": Path(self._data.name).name, "offset": self._data.tell(), "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self._data.write(array.data)
        self.weights.append(tensor)
        return name

    def gain(self, name: str, width: int) -> str:
        return self.weight(f"{name}.weight", self._rng.uniform(0.8, 1.2, width).astype(np.float32))

    def matrix(self, name: str, depth: int, columns: int) -> list[str]:
        """Scaled so that a product is about as large as its input."""
        blocks = (columns, depth // BLOCK)
        pairs = self._rng.bit_generator.random_raw(columns * depth // 16).view(np.uint8).reshape(*blocks, BLOCK // 2)
        # Scales have either sign, as the builder's do. That also cancels the mean of -0.5 that 4-bit integers have.
        scales = self._rng.uniform(-1, 1, blocks) * 0.37 / np.sqrt(depth)
        return [self.weight(f"{name}.weight_Q4", pairs), self.weight(f"{name}.weight_scales", np.float32(scales))]

    def product(self, name: str, x: str, depth: int, columns: int, matrix: list[str] | None = None) -> str:
        operands = [x, *(matrix or self.matrix(name, depth, columns))]
        layout = {"K": depth, "N": columns, "bits": 4, "block_size": BLOCK, "accuracy_level": 4}
        return self.node("com.microsoft.MatMulNBits", operands, [name], **layout)

    def add_and_normalise(self, name: str, residual: str, x: str, width: int) -> tuple[str, str]:
        operands, total = [residual, x, self.gain(name, width)], f"{name}.sum"
        self.node("com.microsoft.SkipSimplifiedLayerNormalization", operands, [name, "", "", total], epsilon=EPSILON)
        return name, total


def write_random(shape: Shape, positions: int, path: Path) -> None:
    """With 4-bit weights, and embeddings that are tied to the last layer."""
    with path.with_name(f"{path.name}.data").open("wb") as data:
        writer = _Writer(data)
        _decoder(writer, shape, positions)
    size = shape.width // shape.heads
    slots = [f"{layer}.{part}" for part in ("key", "value") for layer in range(shape.layers)]
    declare, floats = helper.make_tensor_value_info, TensorProto.FLOAT
    inputs = [
        declare("input_ids", TensorProto.INT64, ["batch", "new"]),
        declare("attention_mask", TensorProto.INT64, ["batch", "total"]),
        *(declare(f"past_key_values.{slot}", floats, ["batch", shape.key_heads, "past", size]) for slot in slots),
    ]
    outputs = [
        declare("logits", floats, ["batch", "new", shape.vocabulary]),
        *(declare(f"present.{slot}", floats, ["batch", shape.key_heads, "total", size]) for slot in slots),
    ]
    graph = helper.make_graph(writer.nodes, "llama", inputs, outputs, writer.weights)
    opsets = [helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)]
    path.write_bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())


def _decoder(w: _Writer, shape: Shape, positions: int) -> None:
    width, size = shape.width, shape.width // shape.heads
    tables = _rotary_tables(500_000.0 ** -(np.arange(0, size, 2) / size), positions)
    shared = [*_lengths(w), *(w.weight(name, table) for name, table in tables.items())]
    heads = {"num_heads": shape.heads, "kv_num_heads": shape.key_heads, "scale": size**-0.5, "do_rotary": 1}

    tied = pairs, scales = w.matrix("lm_head", width, shape.vocabulary)
    rows = w.node("Reshape", [pairs, w.constant("rows.shape", np.int64([shape.vocabulary, width // 2]))], ["rows"])
    layout = {"bits": 4, "block_size": BLOCK, "gather_axis": 0, "quantize_axis": 1}
    residual = w.node("com.microsoft.GatherBlockQuantized", [rows, "input_ids", scales], ["embeddings"], **layout)
    x = w.node("SimplifiedLayerNormalization", [residual, w.gain("norm", width)], ["norm"], axis=-1, epsilon=EPSILON)
    for layer in range(shape.layers):
        name = f"layers.{layer}"
        packed = w.product(f"{name}.qkv_proj", x, width, width + 2 * shape.key_heads * size)
        past = [f"past_key_values.{layer}.{part}" for part in ("key", "value")]
        results = [f"{name}.attention", f"present.{layer}.key", f"present.{layer}.value"]
        x = w.node("com.microsoft.GroupQueryAttention", [packed, "", "", *past, *shared], results, **heads)
        x = w.product(f"{name}.o_proj", x, width, width)
        x, residual = w.add_and_normalise(f"{name}.attention_norm", residual, x, width)
        gate, up = (w.product(f"{name}.{part}_proj", x, width, shape.feed_forward) for part in ("gate", "up"))
        silu = w.node("Mul", [gate, w.node("Sigmoid", [gate], [f"{name}.sigmoid"])], [f"{name}.silu"])
        x = w.product(f"{name}.down_proj", w.node("Mul", [silu, up], [f"{name}.gated"]), shape.feed_forward, width)
        x, residual = w.add_and_normalise(f"{name}.norm", residual, x, width)
    w.product("logits", x, width, shape.vocabulary, list(tied))


def _lengths(w: _Writer) -> list[str]:
    """Each sequence's last position, and the mask's width."""
    one = w.constant("one", np.int64([1]))
    counts = w.node("ReduceSum", ["attention_mask", one], ["counts"], keepdims=0)
    last = w.node("Sub", [counts, one], ["last"])
    sizes = w.node("Shape", ["attention_mask"], ["sizes"])
    total = w.node("Gather", [sizes, w.constant("axis", np.array(1, np.int64))], ["total"])
    return [w.node("Cast", [name], [f"{name}.int32"], to=TensorProto.INT32) for name in (last, total)]


def _rotary_tables(frequencies: np.ndarray, positions: int) -> dict[str, np.ndarray]:
    angles = np.outer(np.arange(positions), frequencies)
    return {"cos_cache": np.float32(np.cos(angles)), "sin_cache": np.float32(np.sin(angles))}


def write_lengthened(source: Path, positions: int, path: Path) -> None:
    """A copy whose rotary tables reach `positions`. Past its training it writes nonsense, but at the same cost."""
    model = onnx.load(source, load_external_data=False)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    cos, sin = (numpy_helper.to_array(weights[name], str(source.parent)) for name in ("cos_cache", "sin_cache"))
    frequencies = np.arctan2(sin[1], cos[1], dtype=np.float64)
    for name, table in _rotary_tables(frequencies, max(positions, len(cos))).items():
        weights[name].CopyFrom(numpy_helper.from_array(table, name))
    path.write_bytes(model.SerializeToString())
    shutil.copy(source.with_name(f"{source.name}.data"), path.parent)
