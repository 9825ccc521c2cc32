import pickle
import queue
import threading

import numpy as np
import pytest
from api_models import TWO_OUTPUTS, X, errors_of, save_scaling, start
from support import assert_same, parse

import onnxjit

CPU = "CPUExecutionProvider"


@pytest.mark.parametrize(
    ("names", "expected"),
    [(None, [-X, 2 * X]), ([], [-X, 2 * X]), (["doubled"], [2 * X]), (("doubled", "negated"), [2 * X, -X])],
)
def test_outputs_are_chosen_by_name(runtime, names, expected):
    outputs = start(runtime).run(names, {"x": X})
    assert type(outputs) is list
    assert_same(outputs, expected)


def test_an_output_asked_for_twice_comes_in_two_arrays():
    first, second = start(onnxjit).run(["negated", "negated"], {"x": X})
    first[...] = 0
    assert_same(second, -X)


def test_bad_output_names_are_refused(runtime):
    session = start(runtime)
    with pytest.raises(errors_of(runtime).InvalidArgument, match="ghost"):
        session.run(["ghost"], {"x": X})
    with pytest.raises(TypeError):
        session.run("negated", {"x": X})


def test_a_model_is_a_string_a_path_or_bytes(runtime, tmp_path):
    path = save_scaling(tmp_path / "model.onnx", 3)
    for model, model_path in ((str(path), str(path)), (path, str(path)), (path.read_bytes(), None)):
        session = runtime.InferenceSession(model)
        assert session._model_path == model_path
        assert_same(session.run(None, {"x": X}), [3 * X])
    with pytest.raises(TypeError):
        runtime.InferenceSession(bytearray(path.read_bytes()))
    with pytest.raises(errors_of(runtime).NoSuchFile):
        runtime.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(errors_of(runtime).InvalidProtobuf):
        runtime.InferenceSession(b"<html></html>")


def test_inputs_and_outputs_are_described(runtime):
    text = "(float[n,3,?] x, seq(int64[2]) s) => (float[n,3,?] y, int64 count) { y = Neg(x) count = SequenceLength(s) }"
    session = start(runtime, text)
    described = [(port.name, port.type, port.shape) for port in (*session.get_inputs(), *session.get_outputs())]
    assert described == [
        ("x", "tensor(float)", ["n", 3, None]),
        ("s", "seq(tensor(int64))", []),
        ("y", "tensor(float)", ["n", 3, None]),
        ("count", "tensor(int64)", []),
    ]
    assert str(session.get_inputs()[0]) == "NodeArg(name='x', type='tensor(float)', shape=['n', 3, None])"


def test_metadata(runtime):
    model = parse(TWO_OUTPUTS)
    model.producer_name, model.domain, model.doc_string, model.model_version = "maker", "org", "about", 7
    model.graph.doc_string = "the graph"
    model.metadata_props.add(key="character", value="a\né")
    meta = runtime.InferenceSession(model.SerializeToString()).get_modelmeta()
    assert (meta.producer_name, meta.domain, meta.description, meta.version) == ("maker", "org", "about", 7)
    assert (meta.graph_name, meta.graph_description) == ("g", "the graph")
    assert meta.custom_metadata_map == {"character": "a\né"}


def test_an_initializer_can_be_overridden(runtime):
    model = parse("(float[n,3] x, float[3] w) => (float[n,3] y) { y = Mul(x, w) }", w=np.float32([2, 2, 2]))
    session = runtime.InferenceSession(model.SerializeToString())
    assert [port.name for port in session.get_inputs()] == ["x"]
    assert [port.name for port in session.get_overridable_initializers()] == ["w"]
    assert_same(session.run(None, {"x": X, "w": np.float32([5, 5, 5])}), [5 * X])
    assert_same(session.run(None, {"x": X}), [2 * X])


@pytest.mark.parametrize("providers", [None, [], [CPU], [(CPU, {"arena_extend_strategy": "kSameAsRequested"})]])
def test_the_cpu_is_always_a_provider(runtime, providers):
    session = start(runtime, providers=providers)
    assert session.get_providers() == session._providers == [CPU]
    assert session.get_provider_options() == session._provider_options == {CPU: {}}


def test_an_unavailable_provider_warns_and_is_skipped(runtime):
    with pytest.warns(UserWarning, match="'CoreMLExecutionProvider' is not in available provider names"):
        session = start(runtime, providers=["CoreMLExecutionProvider", CPU], provider_options=[{"a": 1}, {}])
    assert session.get_providers() == [CPU]
    with pytest.warns(UserWarning, match="Duplicate provider"):
        session.set_providers([CPU, CPU])
    assert_same(session.run(["negated"], {"x": X}), [-X])


@pytest.mark.parametrize(("providers", "options"), [([3], None), ([CPU], [{}, {}]), ([(CPU, {})], [{}]), ([CPU], [1])])
def test_malformed_providers_are_refused(runtime, providers, options):
    with pytest.raises(ValueError, match="provider"):
        start(runtime, providers=providers, provider_options=options, enable_fallback=0)


def test_run_async(runtime):
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 2
    session, calls = start(runtime, options=options), queue.Queue()

    def callback(*arguments):
        calls.put((*arguments, threading.get_ident()))

    session.run_async(["negated"], {"x": X}, callback, "mine")
    outputs, user_data, error, thread = calls.get(timeout=60)
    assert_same(outputs, [-X])
    assert (user_data, error) == ("mine", "")
    assert thread != threading.get_ident()

    session.run_async(["ghost"], {"x": X}, callback, "mine")
    outputs, _, error, _ = calls.get(timeout=60)
    assert outputs == []
    assert "ghost" in error
    with pytest.raises(ValueError, match="missing"):
        session.run_async(None, {}, callback, None)


def test_terminate_stops_a_run(runtime):
    session, options = start(runtime), runtime.RunOptions()
    options.terminate = True
    with pytest.raises(errors_of(runtime).Fail, match="terminate"):
        session.run(None, {"x": X}, options)
    options.terminate = False
    assert_same(session.run(["negated"], {"x": X}, options), [-X])


class Labelled(onnxjit.InferenceSession):
    def __init__(self, model, label):
        super().__init__(model)
        self.label = label


def test_a_subclass_pickles_with_its_attributes():
    restored = pickle.loads(pickle.dumps(Labelled(parse(TWO_OUTPUTS).SerializeToString(), "mine")))
    assert (type(restored), restored.label) == (Labelled, "mine")
    assert_same(restored.run(["negated"], {"x": X}), [-X])


def test_a_pickle_keeps_the_options_and_finds_its_file_from_another_folder(tmp_path, monkeypatch):
    path = save_scaling(tmp_path / "models" / "model.onnx", 3, external=True)
    options = onnxjit.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_free_dimension_override_by_name("n", 2)
    monkeypatch.chdir(path.parent)
    pickled = pickle.dumps(onnxjit.InferenceSession("model.onnx", options))
    assert path.read_bytes() not in pickled
    monkeypatch.chdir(tmp_path)
    restored = pickle.loads(pickled)
    assert restored.get_session_options().intra_op_num_threads == 1
    assert_same(restored.run(None, {"x": X}), [3 * X])


@pytest.mark.parametrize("external", [False, True])
def test_a_pickle_refuses_a_model_that_changed(tmp_path, external):
    session = onnxjit.InferenceSession(save_scaling(tmp_path / "model.onnx", 3, external))
    save_scaling(tmp_path / "model.onnx", 4, external)
    with pytest.raises(onnxjit.Fail, match=r"model\.onnx or its weights changed"):
        pickle.loads(pickle.dumps(session))
