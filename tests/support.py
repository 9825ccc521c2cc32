"""Building small models, and evaluating them plainly and with onnxruntime."""

import os
from unittest import mock

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper, numpy_helper

import onnxjit
from onnxjit.graph.interpreter import interpret
from onnxjit.model.load import load
from onnxjit.model.source import ModelSource
from onnxjit.model.type_check import TypeChecker

IR_VERSION = 10


def _opsets(opset, ml_opset=3):
    return {"": opset, "ai.onnx.ml": ml_opset, "com.microsoft": 1}


def parse(text, opset=21, **weights):
    """A model from a graph in ONNX's text syntax, as in `(float[n] x) => (y) { y = Add(x, w) }`."""
    imports = ", ".join(f'"{domain}": {version}' for domain, version in _opsets(opset).items())
    name = "g " if text.lstrip().startswith("(") else ""
    model = onnx.parser.parse_model(f"<ir_version: {IR_VERSION}, opset_import: [{imports}]> {name}{text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), key) for key, array in weights.items())
    return model


def single_node(op, inputs, outputs=1, constants=(), opset=None, **attributes):
    """A model of one node, with untyped outputs y0, y1 and so on.

    `inputs` maps names to example arrays (a list of arrays is a sequence), or to None for one that is left out.
    Those named in `constants` become weights. `opset` is the version of the operator's own domain.
    """
    domain, _, op_type = op.rpartition(".")
    opsets = _opsets(23, ml_opset=5 if op_type == "TreeEnsemble" else 4)
    opsets[domain] = opset or opsets.get(domain, 1)
    if opset is None and not domain and onnx.defs.has(op_type) and not onnx.defs.has(op_type, opsets[""]):
        opsets[""] = onnx.defs.get_schema(op_type).since_version
    given = {name: example for name, example in inputs.items() if example is not None}
    results = [f"y{index}" for index in range(outputs)]
    attributes = {k: numpy_helper.from_array(v) if isinstance(v, np.ndarray) else v for k, v in attributes.items()}
    operands = [name if name in given else "" for name in inputs]
    graph = helper.make_graph(
        [helper.make_node(op_type, operands, results, domain=domain, **attributes)],
        "g",
        [helper.make_value_info(name, _type_of(example)) for name, example in given.items() if name not in constants],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(np.asarray(given[name]), name) for name in given if name in constants],
    )
    imports = [helper.make_opsetid(name, version) for name, version in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION)


def _type_of(example):
    if isinstance(example, list):
        code = helper.np_dtype_to_tensor_dtype(example[0].dtype) if example else onnx.TensorProto.FLOAT
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(code, None))
    array = np.asarray(example)
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def with_open_dims(model):
    """A copy in which no input or output has a fixed size."""
    opened = onnx.ModelProto()
    opened.CopyFrom(model)
    del opened.graph.value_info[:]
    for info in (*opened.graph.input, *opened.graph.output):
        for dim in info.type.tensor_type.shape.dim:
            dim.Clear()
    return opened


def with_unknown_types():
    """As where the constructor cannot tell a node's types, so that only its operator stands before the kernels."""
    return mock.patch.object(TypeChecker, "check_node", lambda *_: None)


def loaded(model, **options):
    return load(ModelSource(model.SerializeToString()), **options)


def plain(model, feeds):
    """The outputs by plain evaluation. Feeds that the model does not take are ignored."""
    graph = loaded(model).graph
    return interpret(graph, [_fed(feeds[value.name]) for value in graph.inputs])


def peer(model, feeds):
    """The outputs by onnxruntime, with its optimisations off. Feeds that the model does not take are ignored."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, {port.name: _fed(feeds[port.name]) for port in session.get_inputs()})


def extensions_library():
    """Importing that package sets a variable, which would give all later processes protobuf's slow implementation."""
    with mock.patch.dict(os.environ):
        return pytest.importorskip("onnxruntime_extensions").get_library_path()


def _fed(feed):
    if not isinstance(feed, np.ndarray | np.generic):
        return feed
    return np.asarray(feed, object if feed.dtype.kind == "U" else None)


def assert_same(got, want, rtol=1e-5, atol=1e-6):
    """Equal in structure, element type and shape; floats within the tolerances, and everything else exactly."""
    if want is None:
        assert got is None
    elif isinstance(want, dict):
        assert got.keys() == want.keys()
        assert_same([got[key] for key in want], list(want.values()), rtol, atol)
    elif isinstance(want, list | tuple):
        assert isinstance(got, list | tuple), f"expected a sequence, not {type(got).__name__}"
        assert len(got) == len(want), f"{len(got)} items, not {len(want)}"
        for got_item, want_item in zip(got, want, strict=True):
            assert_same(got_item, want_item, rtol, atol)
    else:
        got, want = _fed(np.asarray(got)), _fed(np.asarray(want))
        assert (got.dtype, got.shape) == (want.dtype, want.shape), (
            f"{got.dtype}{got.shape}, not {want.dtype}{want.shape}"
        )
        if "float" in want.dtype.name or want.dtype.kind == "c":
            wide = np.complex128 if want.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(got.astype(wide), want.astype(wide), rtol=rtol, atol=atol)
        else:
            np.testing.assert_array_equal(got, want)


def session(model, *, optimise=True, target=None, threads=0, disabled=()):
    options = onnxjit.SessionOptions()
    options.intra_op_num_threads = threads
    if not optimise:
        options.graph_optimization_level = onnxjit.GraphOptimizationLevel.ORT_DISABLE_ALL
    if target:
        options.add_session_config_entry("onnxjit.target", target)
    return onnxjit.InferenceSession(model.SerializeToString(), options, disabled_optimizers=disabled)


def run_with_kernels(compiled, feeds):
    """A session's outputs, and the kind of kernel of each step: "loop", "product", "numpy" and so on."""
    events, options = [], onnxjit.RunOptions()
    options.observe = events.append
    outputs = compiled.run(None, {port.name: feeds[port.name] for port in compiled.get_inputs()}, options)
    return outputs, [event.kernel.rpartition("_")[0] or event.kernel for event in events]
