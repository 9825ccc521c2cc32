"""Builds an ONNX decoder from the safetensors weights of a Llama-style model with tied embeddings."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

EMBEDDING, HEAD = "embedding", "logits"  # the two nodes that share the table of tokens
ELEMENT_TYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}


def read_safetensors(path: str | Path) -> dict[str, np.ndarray]:
    content = np.memmap(path, np.uint8, "r")
    start = 8 + int(content[:8].view("<u8")[0])
    header = json.loads(content[8:start].tobytes())
    header.pop("__metadata__", None)
    return {
        name: content[start:][slice(*entry["data_offsets"])].view(ELEMENT_TYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in header.items()
    }


class Decoder:
    """The graph takes new tokens and a cache, and gives their logits and the longer cache."""

    def __init__(self, config: dict[str, Any], weights: dict[str, np.ndarray]) -> None:
        self.config, self.weights = config, weights
        self.head_size = config["hidden_size"] // config["num_attention_heads"]
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        self.model: ModelProto = helper.make_model(helper.make_graph([], "decoder", [], []), opset_imports=opsets)
        self.model.ir_version = helper.find_min_ir_version_for(opsets, ignore_unknown=True)
        self.graph = self.model.graph

    def build(self) -> ModelProto:
        self.graph.input.append(helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "new"]))
        self.graph.input.append(helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch", "total"]))
        logits_shape = ["batch", "new", self.config["vocab_size"]]
        self.graph.output.append(helper.make_tensor_value_info(HEAD, TensorProto.FLOAT, logits_shape))
        table = self.weight("model.embed_tokens")
        positions = [*self.lengths(), *self.rotations()]

        x = self.node("Gather", table, "input_ids", name=EMBEDDING)
        for layer in range(self.config["num_hidden_layers"]):
            prefix = f"model.layers.{layer}"
            x = self.node("Add", x, self.attention(self.norm(x, f"{prefix}.input_layernorm"), layer, positions))
            x = self.node("Add", x, self.mlp(self.norm(x, f"{prefix}.post_attention_layernorm"), f"{prefix}.mlp"))
        self.node("MatMul", self.norm(x, "model.norm"), self.node("Transpose", table), name=HEAD)
        return self.model

    def lengths(self) -> list[str]:
        """The position of each sequence's last token, and the length of the cache after this step."""
        one = self.constant("one", np.array([1], np.int64))
        last = self.node("Sub", self.node("ReduceSum", "attention_mask", one, keepdims=0), one)
        total = self.node("Squeeze", self.node("Shape", "attention_mask", start=1))
        return [self.node("Cast", length, to=TensorProto.INT32) for length in (last, total)]

    def rotations(self) -> list[str]:
        frequencies = float(self.config["rope_theta"]) ** -(np.arange(0, self.head_size, 2) / self.head_size)
        angles = np.outer(np.arange(self.config["max_position_embeddings"]), frequencies)
        return [self.constant(wave.__name__, wave(angles).astype(np.float32)) for wave in (np.cos, np.sin)]

    def attention(self, x: str, layer: int, positions: list[str]) -> str:
        prefix, kv_heads = f"model.layers.{layer}.self_attn", self.config["num_key_value_heads"]
        past = [f"past_key_values.{layer}.{part}" for part in ("key", "value")]
        present = [f"present.{layer}.{part}" for part in ("key", "value")]
        for ports, names, length in ((self.graph.input, past, "past"), (self.graph.output, present, "total")):
            shape = ["batch", kv_heads, length, self.head_size]
            ports.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in names)
        packed = self.linear(x, *(f"{prefix}.{part}_proj" for part in "qkv"))
        attention = helper.make_node(
            "GroupQueryAttention",
            [packed, "", "", *past, *positions],
            [prefix, *present],
            domain="com.microsoft",
            num_heads=self.config["num_attention_heads"],
            kv_num_heads=kv_heads,
            do_rotary=1,
        )
        self.graph.node.append(attention)
        return self.linear(prefix, f"{prefix}.o_proj")

    def mlp(self, x: str, prefix: str) -> str:
        gate, up = self.linear(x, f"{prefix}.gate_proj"), self.linear(x, f"{prefix}.up_proj")
        gated = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
        return self.linear(gated, f"{prefix}.down_proj")

    def norm(self, x: str, module: str) -> str:
        return self.node("RMSNormalization", x, self.weight(module), epsilon=self.config["rms_norm_eps"])

    def linear(self, x: str, *modules: str) -> str:
        return self.node("MatMul", x, self.node("Transpose", self.weight(*modules)))

    def weight(self, *modules: str) -> str:
        stacked = np.concatenate([self.weights[f"{module}.weight"].astype(np.float32) for module in modules])
        return self.constant(f"{modules[0]}.weight", stacked)

    def constant(self, name: str, array: np.ndarray) -> str:
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def node(self, op: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        name = name or f"{op}_{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name
