"""Turning strings into numbers, so that generated code can move them, compare them and look them up.

The strings that a model names get codes. A fed string is looked up among them once, and is -1 if it is none of them.
Codes are all that a look-up needs, and strings that can only be the model's own are decoded where they leave. Any
other string that must stay one is moved in Python.

This comes before specialisation, and knows only the types that are declared or that operators imply.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import INT64, STRING, Array
from onnxjit.graph.ir import Graph, Node, Value
from onnxjit.graph.operator import REJECTIONS
from onnxjit.ops.ml.categories import CategoryMapper, LabelEncoder, Translation

_LABEL_ENCODER = "ai.onnx.ml.LabelEncoder"
# The attribute that lists what each operator looks for, in its forms for strings and for integers.
_POOLS = {
    "ai.onnx.ml.OneHotEncoder": ("cats_strings", "cats_int64s"),
    "TfIdfVectorizer": ("pool_strings", "pool_int64s"),
}
_MOVE_FIRST = (
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice", "Split"),
    *("Gather", "GatherElements", "GatherND", "ai.onnx.ml.ArrayFeatureExtractor"),
)
# Which inputs each operator only moves.
_MOVED = dict.fromkeys(_MOVE_FIRST, slice(1)) | {"Concat": slice(None), "Where": slice(1, None)}
# Their first result is strings.
_TEXT_OPERATORS = frozenset({"StringConcat", "StringNormalizer", "StringSplit", "com.microsoft.Tokenizer"})


def encode_strings(graph: Graph) -> Graph:
    """`graph` keeps its meaning, and shares its values with the result."""
    survey = _Survey(graph)
    return replace(graph, nodes=_Coder(graph, survey).nodes) if survey.strings or survey.operands else graph


class _Survey:
    """Which values are strings, and in which form each is read."""

    def __init__(self, graph: Graph) -> None:
        # Those that can only hold the model's own strings, and all.
        self.closed = {v for node in graph.nodes for v in node.reads() if v.is_constant and v.dtype == STRING}
        self.strings = self.closed | {value for value in graph.inputs if value.declared.dtype is STRING}
        # The nodes that can work on codes, with their operands that are strings.
        self.operands: dict[Node, list[Value]] = {}
        self.translations: dict[Node, Translation] = {}
        for node in graph.nodes:
            self._follow(node)

        self.as_codes: set[Value] = set()
        self.as_text = set(graph.outputs)
        for node in reversed(graph.nodes):
            self._demand(node)

    def _follow(self, node: Node) -> None:
        inputs = list(node.reads())
        if len(inputs) < len(node.inputs[:1]) or not node.outputs:
            return
        if node.op in _MOVED:
            moved = node.inputs[_MOVED[node.op]]
            if moved and self.strings.issuperset(moved):
                self.operands[node] = [value for value in moved if value]
                self._note_strings(node.outputs, is_closed=self.closed.issuperset(moved))
        elif translation := self._translation(node):
            self.translations[node], self.operands[node] = (
                translation,
                inputs if translation.keys.dtype == STRING else [],
            )
            if translation.values.dtype == STRING:
                self._note_strings(node.outputs, is_closed=True)
        elif self._reads_codes(node, inputs):
            self.operands[node] = inputs
        elif node.op in _TEXT_OPERATORS or (node.op == "Cast" and node.attributes["to"] == dtypes.element(STRING).code):
            self._note_strings(node.outputs[:1], is_closed=False)

    def _note_strings(self, values: Iterable[Value], *, is_closed: bool) -> None:
        self.strings.update(values)
        self.closed.update(values if is_closed else ())

    def _translation(self, node: Node) -> Translation | None:
        """Of a look-up that has strings on either side."""
        with contextlib.suppress(*REJECTIONS):  # its evaluation says what is wrong
            if node.op == "ai.onnx.ml.CategoryMapper" and node.input(0) in self.strings:
                return CategoryMapper(**node.attributes).from_strings
            if node.op == _LABEL_ENCODER:
                translation = LabelEncoder(**node.attributes).translation
                return translation if STRING in (translation.keys.dtype, translation.values.dtype) else None
        return None

    def _reads_codes(self, node: Node, inputs: list[Value]) -> bool:
        if node.op in _POOLS:
            strings, integers = map(node.attributes.get, _POOLS[node.op])
            return bool(strings) and not integers
        # Two unknown strings have one code, so one side of a comparison must be the model's own.
        is_comparison = node.op == "Equal" and not self.closed.isdisjoint(inputs)
        return (is_comparison or node.op in ("Shape", "Size")) and self.strings.issuperset(inputs)

    def _demand(self, node: Node) -> None:
        if node not in self.operands:
            self.as_text.update(node.reads())
            return
        self.as_text.update(value for value in node.reads() if value not in self.operands[node])
        self.as_codes.update(value for value in node.outputs if value in self.closed and value in self.as_text)
        if self.runs_on_codes(node):
            self.as_codes.update(self.operands[node])
        if self.runs_on_text(node):
            self.as_text.update(self.operands[node])

    def runs_on_codes(self, node: Node) -> bool:
        return node.output not in self.strings or not self.as_codes.isdisjoint(node.outputs)

    def runs_on_text(self, node: Node) -> bool:
        is_open = node.output in self.strings and node.output not in self.closed
        return is_open and not self.as_text.isdisjoint(node.outputs)


class _Coder:
    def __init__(self, graph: Graph, survey: _Survey) -> None:
        self._survey = survey
        self.nodes: list[Node] = []
        self._numbers: dict[str, int] = {}
        self._vocabulary: list[str] = []  # the nodes share it, and it is filled in at the end
        self._codes: dict[Value, Value] = {}
        # One node encodes all of these, so that there is one table to build.
        self._fed = [value for value in graph.inputs if value in survey.as_codes]
        for node in graph.nodes:
            self._add(node)
        self._vocabulary += self._numbers

    def _add(self, node: Node) -> None:
        survey = self._survey
        if node.op == "com.microsoft.MurmurHash3" and node.input(0) in survey.strings:
            self.nodes.append(utf8 := Node("onnxjit.Utf8", node.inputs, [Value(), Value()], {}, node.label))
            self.nodes.append(Node("onnxjit.HashBytes", [*utf8.outputs], node.outputs, node.attributes, node.label))
            return
        if node not in survey.operands:
            self.nodes.append(node)
            return
        if survey.runs_on_text(node):
            self.nodes.append(_moving_strings(node, survey.operands[node]))
        if not survey.runs_on_codes(node):
            return
        inputs = [self._coded(v, node.label) if v and v in survey.operands[node] else v for v in node.inputs]
        gives_codes = node.output in survey.strings
        outputs = [self._codes.setdefault(value, Value()) for value in node.outputs] if gives_codes else node.outputs
        op, attributes = self._on_codes(node)
        self.nodes.append(Node(op, inputs, outputs, attributes, node.label))
        for value in node.outputs:
            if value in survey.closed and value in survey.as_text:
                self._convert("onnxjit.Decode", [self._codes[value]], [value], node.label)

    def _on_codes(self, node: Node) -> tuple[str, dict[str, Any]]:
        if node in self._survey.translations:
            keys, values = (self._numbered(x) if x.dtype == STRING else x for x in self._survey.translations[node])
            return _LABEL_ENCODER, {"keys_tensor": keys, "values_tensor": values[:-1], "default_tensor": values[-1:]}
        if node.op in _POOLS:
            strings, integers = _POOLS[node.op]
            pool = self._numbered(np.array(node.attributes[strings], STRING))
            return node.op, node.attributes | {strings: None, integers: pool.tolist()}
        return node.op, node.attributes

    def _coded(self, value: Value, label: str) -> Value:
        if value not in self._codes and value.is_constant and value.dtype == STRING:
            self._codes[value] = Value.of(self._numbered(value.known()))
        elif value not in self._codes:
            sources = self._fed if value in self._fed else [value]
            self._convert("onnxjit.Encode", sources, [self._codes.setdefault(x, Value()) for x in sources], label)
        return self._codes[value]

    def _numbered(self, strings: Array) -> Array:
        numbers = self._numbers
        return np.array([numbers.setdefault(text, len(numbers)) for text in strings.flat], INT64).reshape(strings.shape)

    def _convert(self, op: str, inputs: list[Value], outputs: list[Value], label: str) -> None:
        self.nodes.append(Node(op, [*inputs], outputs, {"vocabulary": self._vocabulary}, label))


def _moving_strings(node: Node, moved: list[Value]) -> Node:
    others = node.inputs[len(moved) :]
    if node.op in ("Identity", "Where") or len(node.outputs) > 1 or any(v and not v.is_constant for v in others):
        return node
    attributes = {"op": node.op, "attributes": node.attributes, "constants": [v and v.constant for v in others]}
    return Node("onnxjit.MoveStrings", [*moved], node.outputs, attributes, node.label)
