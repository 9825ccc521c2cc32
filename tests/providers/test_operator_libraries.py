"""Operator libraries, with onnxruntime-extensions as the library and onnxruntime, in this process, as the oracle."""

import json
import pickle
import string
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from support import assert_same, extensions_library, parse, single_node

import onnxjit

LIBRARY = extensions_library()
TEXTS = np.array(["Hello, the world!", "", "héllo the  cat"], object)
WORDS = "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "the", "wor", "##ld", ",", "!"])
_BYTES = [chr(byte if 33 <= byte <= 126 or 161 <= byte != 173 else 0) for byte in range(256)]
_SPARE = iter(range(256, 512))
_TOKENS = [letter if letter != "\0" else chr(next(_SPARE)) for letter in _BYTES] + ["th", "the", "<|endoftext|>"]
PAIRS = {"vocab": json.dumps({token: n for n, token in enumerate(_TOKENS)}), "merges": "#version: 0.2\nt h\nth e\n"}


def sentencepiece_model():
    """Its protobuf message: each piece has a text, a score and a kind."""
    pieces = [("<unk>", 2), ("<s>", 3), ("</s>", 3), *((x, 1) for x in ["▁", "▁the", "llo", *string.ascii_letters])]
    fields = [(text.encode(), b"\x15" + struct.pack("<f", -1) + bytes([0x18, kind])) for text, kind in pieces]
    return b"".join(bytes([10, len(text) + 9, 10, len(text)]) + text + rest for text, rest in fields)


def opened(model, runtime=onnxjit):
    options = runtime.SessionOptions()
    options.register_custom_ops_library(LIBRARY)
    return runtime.InferenceSession(model.SerializeToString(), options)


def contrib(text, **weights):
    model = parse(text, **weights)
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    return model


def upper():
    return contrib("(string[n] x) => (string[n] y) { y = ai.onnx.contrib.StringUpper(x) }")


_SAMPLING = {"best": np.int64([0]), "alpha": np.float32([0]), **{name: np.bool([name != "c"]) for name in "abc"}}
CASES = {
    "BertTokenizer": ({"x": TEXTS[:1]}, 3, {"vocab_file": WORDS, "do_lower_case": 1}),
    "BertTokenizer/pair": ({"x": TEXTS[::2]}, 4, {"vocab_file": WORDS}),
    "GPT2Tokenizer": ({"x": TEXTS}, 2, PAIRS),
    "GPT2Tokenizer/one output": ({"x": TEXTS}, 1, PAIRS | {"padding_length": 20}),
    "SentencepieceTokenizer": ({"x": TEXTS, **_SAMPLING}, 2, {"model": sentencepiece_model()}),
    "SentencepieceDecoder": ({"x": np.int64([4, 3, 6, 5])}, 1, {"model": sentencepiece_model()}),
    "StringSplit": ({"x": TEXTS, "at": np.array([" "], object), "skip": np.bool([True])}, 3, {}),
    "StringJoin": ({"x": np.stack([TEXTS] * 2), "by": np.array(["+"], object), "axis": np.int64([1])}, 1, {}),
    "StringLength": ({"x": TEXTS[:0]}, 1, {}),
    "NegPos": ({"x": np.float32([[1, -2, 3]]).T}, 2, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_results_are_onnxruntimes(case):
    feeds, outputs, attributes = CASES[case]
    model = single_node(f"ai.onnx.contrib.{case.partition('/')[0]}", feeds, outputs, **attributes)
    assert_same(opened(model).run(None, feeds), opened(model, onnxruntime).run(None, feeds))


def test_compiled_nodes_read_what_a_library_gives_at_any_size_and_on_any_thread():
    model = contrib(
        """(string[1] x) => (y) { ids, kinds, mask = ai.onnx.contrib.BertTokenizer<vocab_file="">(x)
        rows = Gather(table, ids) y = ReduceSum(rows, first) }""",
        table=np.arange(44, dtype=np.float32).reshape(11, 4),
        first=np.int64([0]),
    )
    model.graph.node[0].attribute[0].s = WORDS.encode()
    ours, theirs = opened(model), opened(model, onnxruntime)
    feeds = [{"x": np.array(["the world " * count], object)} for count in range(20)]
    with ThreadPoolExecutor(4) as pool:
        assert_same([*pool.map(lambda x: ours.run(None, x), feeds)], [theirs.run(None, x) for x in feeds])


def test_only_sessions_that_registered_a_library_have_its_operators(empty_cache):
    assert opened(upper()).run(None, {"x": ["ab"]})[0].tolist() == ["AB"]
    with pytest.raises(onnxjit.NotImplemented, match=r"ai\.onnx\.contrib\.StringUpper"):
        onnxjit.InferenceSession(upper().SerializeToString())
    with pytest.raises(onnxjit.NotImplemented, match="LibraryCall"):
        opened(single_node("onnxjit.LibraryCall", {"x": TEXTS}))


@pytest.mark.parametrize(("outputs", "operands", "cause"), [(1, 4, "4 inputs"), (2, 3, "2 outputs")])
def test_the_constructor_counts_operands(outputs, operands, cause):
    model = single_node("ai.onnx.contrib.StringJoin", dict.fromkeys("abcd"[:operands], TEXTS), outputs)
    with pytest.raises(onnxjit.InvalidGraph, match=f"StringJoin node.*{cause}"):
        opened(model)


@pytest.mark.parametrize(
    ("op", "feeds", "attributes", "cause"),
    [
        ("StringUpper", {"x": np.float32([1])}, {}, "no kernel for these types"),
        ("StringJoin", CASES["StringJoin"][0] | {"axis": np.int64([7])}, {}, "axis must be"),
        ("BertTokenizer", {"x": TEXTS}, {"vocab_file": WORDS}, "one or two"),  # thrown by the kernel
        ("BertTokenizer", {"x": TEXTS[:1]}, {}, "vocab_file"),  # thrown by its constructor
    ],
)
def test_a_failure_names_the_node_and_ends_nothing(op, feeds, attributes, cause):
    session = opened(single_node(f"ai.onnx.contrib.{op}", feeds, 3 if "Bert" in op else 1, **attributes))
    for _ in range(2):
        with pytest.raises(onnxjit.Fail, match=f"{op} node 'y0'.*{cause}"):
            session.run(None, feeds)


def test_what_is_not_an_operator_library_is_refused(tmp_path):
    (tmp_path / "text.so").write_text("text")
    for path in (tmp_path / "absent.so", tmp_path / "text.so", np._core._multiarray_umath.__file__):
        with pytest.raises(onnxjit.Fail, match="cannot be loaded as an operator library"):
            onnxjit.SessionOptions().register_custom_ops_library(str(path))


def test_another_process_uses_a_pickle_and_the_cache_and_operators_in_python(empty_cache):
    session = opened(upper())
    session.run(None, {"x": ["a"]})
    twice = contrib("(float[n] x) => (float[n] y) { y = ai.onnx.contrib.Twice(x) }").SerializeToString()
    program = """
import os, pickle, sys, onnxjit
onnxjit.replace_onnxruntime()
os.environ["ONNXJIT_COMPILE"] = "never"
session, twice = pickle.load(sys.stdin.buffer)
print(session.run(None, {"x": ["b"]})[0])
os.environ["ONNXJIT_COMPILE"] = "auto"
import onnxruntime_extensions as extensions
extensions.onnx_op(op_type="Twice")(lambda x: 2 * x)
options = onnxjit.SessionOptions()
options.register_custom_ops_library(extensions.get_library_path())
print(onnxjit.InferenceSession(twice, options).run(None, {"x": [4.0]})[0])
"""
    child = subprocess.run([sys.executable, "-c", program], input=pickle.dumps((session, twice)), capture_output=True)
    assert (child.returncode, child.stdout.split()) == (0, [b"['B']", b"[8.]"]), child.stderr.decode()
