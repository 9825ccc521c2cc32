"""Initializers, external files and dims that a session's options give."""

import pickle

import numpy as np
import onnx
import pytest
from api_models import X, errors_of, save_scaling, start
from support import assert_same, parse

import onnxjit


def row(factor):
    return np.full(3, factor, np.float32)


def giving(runtime, way, array):
    options = runtime.SessionOptions()
    if way == "file":
        options.add_external_initializers_from_files_in_memory(["./weights.bin"], [array], [array.nbytes])
        return options, array
    value = runtime.OrtValue.ortvalue_from_numpy(array)
    if way == "initializer":
        options.add_initializer("w", value)
    else:
        options.add_external_initializers(["w"], [value])
    return options, value


def scaled(session):
    return session.run(None, {"x": X})


@pytest.fixture(params=["initializer", "external", "file"])
def way(request):
    return request.param


@pytest.fixture
def model(tmp_path, way):
    return save_scaling(tmp_path / "model.onnx", 3, external=way != "initializer")


def test_each_session_has_the_weights_that_it_was_given(runtime, way, model, empty_cache):
    for factor in (5, None, 7, 5):
        options, _kept = giving(runtime, way, row(factor)) if factor else (None, None)
        assert_same(scaled(runtime.InferenceSession(model, options)), [(factor or 3) * X])


def test_weights_are_taken_as_they_are_when_a_session_is_made(way, model, empty_cache, compilations):
    options, _ = giving(onnxjit, way, array := row(5))
    first = onnxjit.InferenceSession(model, options)
    array[:] = 7
    second = onnxjit.InferenceSession(model, options)
    array[:] = 9
    assert_same(scaled(first) + scaled(second), [5 * X, 7 * X])
    assert_same(scaled(pickle.loads(pickle.dumps(first))), [5 * X])
    assert len(compilations) == 2


def test_given_weights_stay_off_the_disk_unless_a_cache_is_named(way, model, monkeypatch):
    monkeypatch.delenv("ONNXJIT_CACHE_DIR")
    assert onnxjit.InferenceSession(model)._source.is_cached
    assert not onnxjit.InferenceSession(model, giving(onnxjit, way, row(5))[0])._source.is_cached


def test_equal_bytes_for_other_weights_are_another_model(empty_cache):
    text = "(float[n,3] x) => (float[n,3] y) { p = Mul(x, a) y = Add(p, b) }"
    model = parse(text, a=row(2), b=row(3)).SerializeToString()
    for name, expected in (("a", 5 * X + 3), ("b", 2 * X + 5)):
        options = onnxjit.SessionOptions()
        options.add_initializer(name, onnxjit.OrtValue.ortvalue_from_numpy(row(5)))
        assert_same(scaled(onnxjit.InferenceSession(model, options)), [expected])


def test_a_saved_model_has_the_given_weights(runtime, way, model, tmp_path):
    options, _ = giving(onnxjit, way, row(5))
    options.optimized_model_filepath = tmp_path / "saved.onnx"
    onnxjit.InferenceSession(model, options)
    assert_same(scaled(runtime.InferenceSession(tmp_path / "saved.onnx")), [5 * X])


def test_weights_that_do_not_fit_are_refused(runtime, tmp_path):
    model = save_scaling(tmp_path / "model.onnx", 3, external=True)
    for way, array in (("external", row(5)[:2]), ("external", row(5).astype(np.int32)), ("file", row(5)[:2])):
        options, _kept = giving(runtime, way, array)
        with pytest.raises(errors_of(runtime).Fail):
            scaled(runtime.InferenceSession(model, options))
    options, value = giving(runtime, "external", row(5))
    with pytest.raises(errors_of(runtime).Fail, match=r"\bw\b"):
        start(runtime, options=options)
    with pytest.raises(RuntimeError):
        options.add_external_initializers(["a", "b"], [value])
    with pytest.raises(RuntimeError):
        options.add_initializer("a", row(5))


def test_an_initializer_that_the_model_lacks_gets_a_warning(empty_cache):
    with pytest.warns(UserWarning, match=r"\['w'\], which this model does not have"):
        start(onnxjit, options=giving(onnxjit, "initializer", row(5))[0])


def test_a_misnamed_file_gets_a_warning_with_a_cached_model_too(tmp_path, empty_cache):
    path, options = save_scaling(tmp_path / "model.onnx", 3, external=True), onnxjit.SessionOptions()
    options.add_external_initializers_from_files_in_memory(["weihgts.bin"], [row(5)], [12])
    for _ in range(2):
        with pytest.warns(UserWarning, match="weihgts.bin"):
            onnxjit.InferenceSession(path, options)


def test_truncated_weights_are_refused_by_the_constructor_of_a_cached_model(tmp_path, empty_cache):
    path = save_scaling(tmp_path / "model.onnx", 3, external=True)
    onnxjit.InferenceSession(path)
    (tmp_path / "weights.bin").write_bytes(bytes(11))
    with pytest.raises(onnxjit.InvalidGraph, match=r"weights\.bin.* has 11"):
        onnxjit.InferenceSession(path)


def test_a_length_beyond_the_buffer_is_refused():
    with pytest.raises(RuntimeError, match="holds 2 bytes, not 3"):
        onnxjit.SessionOptions().add_external_initializers_from_files_in_memory(["a"], [b"ab"], [3])


def test_dims_are_fixed_by_denotation(runtime):
    model = parse("(float[n,3] x) => (float[n,3] y) { y = Abs(x) }")
    for dim, denotation in zip(model.graph.input[0].type.tensor_type.shape.dim, ("DATA_BATCH", "WIDE"), strict=True):
        dim.denotation = denotation
    options = runtime.SessionOptions()
    options.add_free_dimension_override_by_denotation("data_batch", 2)
    session = runtime.InferenceSession(model.SerializeToString(), options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [2, 3]
    with pytest.raises(errors_of(runtime).InvalidArgument):
        session.run(None, {"x": X[:1]})
    assert runtime.InferenceSession(model.SerializeToString()).get_inputs()[0].shape == ["n", 3]
    options.add_free_dimension_override_by_denotation("WIDE", 4)
    with pytest.raises(errors_of(runtime).InvalidArgument):
        runtime.InferenceSession(model.SerializeToString(), options)


def saving(path, weights_file, least):
    options = onnxjit.SessionOptions()
    options.optimized_model_filepath = path
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", weights_file)
    options.add_session_config_entry("session.optimized_model_external_initializers_min_size_in_bytes", str(least))
    return options


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("least", [12, 13])
def test_weights_are_saved_in_the_named_file(runtime, tmp_path, external, least):
    saved = tmp_path / "saved.onnx"
    onnxjit.InferenceSession(save_scaling(tmp_path / "from" / "m.onnx", 3, external), saving(saved, "w.bin", least))
    (weight,) = onnx.load(saved, load_external_data=False).graph.initializer
    assert onnx.external_data_helper.uses_external_data(weight) == (least == 12)
    assert_same(scaled(runtime.InferenceSession(saved)), [3 * X])


@pytest.mark.parametrize("name", ["weights.bin", "model.onnx", "saved.onnx", "../w.bin"])
def test_the_named_file_overwrites_nothing_that_is_needed(tmp_path, name):
    model = save_scaling(tmp_path / "model.onnx", 3, external=True)
    with pytest.raises(onnxjit.InvalidArgument, match="file_name"):
        onnxjit.InferenceSession(model, saving(tmp_path / "saved.onnx", name, 0))
    assert_same(scaled(onnxjit.InferenceSession(model)), [3 * X])


def test_a_subgraphs_initializer_and_an_overridable_one_are_replaced(empty_cache):
    model = parse(
        """(float[n,3] x, float[3] b, bool c) => (float[n,3] y) {
            p = If<
                then_branch = t () => (float[n,3] r) <float[3] w = {2, 2, 2}> { r = Mul(x, w) },
                else_branch = e () => (float[n,3] r) { r = Neg(x) }
            >(c)
            y = Add(p, b)
        }""",
        b=row(1),
    )
    for factor in (5, 7):
        options, value = giving(onnxjit, "initializer", row(factor))
        options.add_initializer("b", value)
        session = onnxjit.InferenceSession(model.SerializeToString(), options)
        assert_same(session.run(None, {"x": X, "c": True}), [factor * X + factor])
        assert_same(session.run(None, {"x": X, "c": True, "b": row(0)}), [factor * X])
