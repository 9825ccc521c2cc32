"""The optimiser, and the tools that are run with `python -m`."""

import importlib
import sys

import numpy as np
import onnx
import pytest
import support

from onnxjit.errors import InvalidArgument
from onnxjit.quantization import quant_pre_process
from onnxjit.transformers.optimizer import optimize_model

RANDOM = np.random.default_rng(0)
FEEDS = {"x": RANDOM.standard_normal((2, 3, 5, 5), np.float32)}


def network(outputs="float[n, 4, 5, 5] y"):
    text = f"""(float[n, 3, 5, 5] x) => ({outputs}) {{
        shape = Constant<value = int64[4] {{4, 3, 1, 1}}>()
        w = Reshape(flat, shape)
        c = Conv(x, w)
        unused = Neg(c)
        b = Conv(x, w, shift)
        y = BatchNormalization(b, scale, shift, mean, variance)
    }}"""
    vectors = {name: RANDOM.uniform(0.5, 2, 4).astype(np.float32) for name in ("scale", "shift", "mean", "variance")}
    return support.parse(text, 13, flat=RANDOM.standard_normal(12, np.float32), **vectors)


def operators(model):
    return [node.op_type for node in model.graph.node]


def assert_equivalent(path, original, tolerance=1e-5):
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    for outputs in (support.session(model).run(None, FEEDS), support.peer(model, FEEDS)):
        np.testing.assert_allclose(outputs, support.peer(original, FEEDS), rtol=tolerance, atol=tolerance)
    return model


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(module, arguments, model):
        onnx.save(model, "in.onnx")
        monkeypatch.setattr(sys, "argv", [module, *arguments.split()])
        importlib.import_module(f"onnxjit.{module}").main()
        return onnx.load("out.onnx")

    return run


@pytest.mark.parametrize("apart", [False, True])
def test_the_optimiser_folds_converts_and_saves(apart, tmp_path):
    model, path = network(), tmp_path / "new" / "model.onnx"
    optimised = optimize_model(model, "bert", num_heads=12, hidden_size=384)
    assert optimised.get_operator_statistics() == {"Conv": 1}
    assert not optimised.is_fully_optimized()
    optimised.save_model_to_file(path, apart, size_threshold=0)
    assert len(assert_equivalent(path, model).graph.initializer) == 2
    optimised.model = str(path)  # as optimum does with a large model
    optimised.convert_float_to_float16()
    optimised.save_model_to_file(path, apart)
    assert operators(assert_equivalent(path, model, 0.02)) == ["Cast", "Conv", "Cast"]


def test_a_result_that_others_read_is_not_normalised():
    model = network("float[n, 4, 5, 5] y, float[n, 4, 5, 5] b")
    assert operators(optimize_model(model).model) == ["Conv", "BatchNormalization"]


def test_what_may_be_fed_drawn_or_shared_is_not_folded():
    text = """(float[2] fed) => (y, z) {
        a = Neg(fed) r = RandomUniformLike(small) y = Add(a, r) t = Transpose(tied) z = MatMul(t, tied)
    }"""
    model = support.parse(text, fed=np.ones(2, "f"), small=np.ones(2, "f"), tied=np.ones((40, 40), "f"))
    assert operators(optimize_model(model).model) == operators(model)


def test_optimiser_command(run):
    model = support.parse("(int64[n] i) => (float[n] y) { y = Gather(w, i) }", w=np.arange(3, dtype=np.float32))
    arguments = "--input in.onnx --output out.onnx --model_type gpt2 --disable_gelu --float16 --input_int32"
    result = run("transformers.optimizer", arguments, model)
    assert result.graph.initializer[0].data_type == onnx.TensorProto.FLOAT16
    assert support.peer(result, {"i": np.array([2, 1], np.int32)})[0].tolist() == [2, 1]


@pytest.mark.parametrize(("skip", "count"), [("False", 1), ("True", 6)])
def test_preprocess(run, skip, count):
    model = network()
    result = run("quantization.preprocess", f"--input in.onnx --output out.onnx --skip_optimization {skip}", model)
    assert len(result.graph.node) == len(result.graph.value_info) == count
    assert_equivalent("out.onnx", model)


def test_inferred_shapes_with_a_named_file_of_weights(run, tmp_path):
    model, apart = network(), "--save_as_external_data --external_data_size_threshold 40 --external_data_location"
    assert run("tools.symbolic_shape_infer", f"--input in.onnx --output out.onnx {apart} w.bin", model).graph.value_info
    assert (tmp_path / "w.bin").stat().st_size
    assert_equivalent("out.onnx", model)


@pytest.mark.parametrize("choice", ["--dim_param n --dim_value 2", "--input_name x --input_shape 2,3,5,5"])
def test_fixing_a_shape(run, choice):
    result = run("tools.make_dynamic_shape_fixed", f"{choice} in.onnx out.onnx", network("float[?, ?, ?, ?] y"))
    assert [dim.dim_value for dim in result.graph.output[0].type.tensor_type.shape.dim] == [2, 4, 5, 5]


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("--dim_param batch --dim_value 2", "not among"),
        ("--dim_param n --input_shape 2", "with --dim_value"),
        ("--input_name x --input_shape 2,3", "rank 4"),
        ("--input_name x --input_shape 2,3,6,5", "already fixed"),
    ],
)
def test_a_shape_that_does_not_fit(run, choice, message, capsys, tmp_path):
    with pytest.raises(SystemExit):
        run("tools.make_dynamic_shape_fixed", f"{choice} in.onnx out.onnx", network())
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out.onnx").exists()


def test_updating_the_opset(run):
    model = network()
    assert run("tools.update_onnx_opset", "--opset 17 in.onnx out.onnx", model).opset_import[0].version == 17
    assert_equivalent("out.onnx", model)


def test_removing_weights_from_the_inputs(run):
    model = support.parse("(float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }", w=np.ones(2, np.float32))
    result = run("tools.remove_initializer_from_input", "--input in.onnx --output out.onnx", model)
    assert [info.name for info in result.graph.input] == ["x"]


def test_the_inputs_weights_are_not_overwritten(tmp_path):
    onnx.save(network(), tmp_path / "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    before = (tmp_path / "weights").read_bytes()
    with pytest.raises(InvalidArgument, match="holds weights"):
        quant_pre_process(tmp_path / "m.onnx", tmp_path / "weights")
    assert (tmp_path / "weights").read_bytes() == before
