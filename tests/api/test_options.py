import gc
import json
import pickle
from pathlib import Path

import onnxruntime
import pytest
from api_models import X, errors_of, save_scaling, start
from support import assert_same, parse

import onnxjit
from onnxjit.api.options import engine_settings
from onnxjit.api.trace import Trace
from onnxjit.labels import Label
from onnxjit.settings import Settings, StepEvent

CPU = "CPUExecutionProvider"


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_every_option_of_onnxruntime_exists_with_its_default(name):
    theirs, ours = getattr(onnxruntime, name)(), getattr(onnxjit, name)()
    options = [option for option in dir(theirs) if option[0] != "_" and not callable(getattr(theirs, option))]
    assert options
    for option in options:
        default = getattr(theirs, option)
        assert getattr(ours, option) == getattr(default, "value", default), option


@pytest.mark.parametrize("name", ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"])
def test_enumerations_match(name):
    theirs = {key: int(member) for key, member in getattr(onnxruntime, name).__members__.items()}
    assert dict(getattr(onnxjit, name).__members__) == theirs


def test_mistakes_are_refused(runtime):
    for options in (runtime.SessionOptions(), runtime.RunOptions()):
        with pytest.raises(AttributeError):
            options.threads = 2
        with pytest.raises(TypeError):
            options.log_severity_level = "3"
    with pytest.raises(TypeError):
        runtime.SessionOptions().graph_optimization_level = 57


def test_config_entries(runtime):
    session_options, run_options = runtime.SessionOptions(), runtime.RunOptions()
    for add, get in (
        (session_options.add_session_config_entry, session_options.get_session_config_entry),
        (run_options.add_run_config_entry, run_options.get_run_config_entry),
    ):
        add("some.key", "1")
        assert get("some.key") == "1"
        with pytest.raises(RuntimeError, match="absent"):
            get("absent")
        with pytest.raises(TypeError):
            add("some.key", 1)


def test_options_reach_the_engine():
    options = onnxjit.SessionOptions()
    assert engine_settings(options, {CPU: {}}, []) == Settings()
    options.intra_op_num_threads = 3
    options.graph_optimization_level = onnxjit.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_free_dimension_override_by_name("n", 2)
    options.add_session_config_entry("onnxjit.target", "baseline")
    options.add_session_config_entry("optimization.disable_specified_optimizers", "ConstantFolding;fuse, GeluFusion")
    assert engine_settings(
        pickle.loads(pickle.dumps(options)), {CPU: {}}, ["CommonSubexpressionElimination"]
    ) == Settings(
        optimise=False,
        disabled_rules=frozenset({"fold_constants", "merge_common_subexpressions", "fuse", "GeluFusion"}),
        threads=3,
        fixed_dims=(("n", 2),),
        target="baseline",
    )


def test_onnxruntimes_optimisers_may_be_disabled(runtime):
    session = start(runtime, disabled_optimizers=["ConstantFolding", "GeluFusion"])
    assert_same(session.run(["negated"], {"x": X}), [-X])


def test_a_session_copies_its_options(runtime):
    options = runtime.SessionOptions()
    options.logid = "first"
    session = start(runtime, options=options)
    options.logid = "second"
    assert session.get_session_options().logid == "first"


def test_a_free_dim_can_be_fixed(runtime):
    options = runtime.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    session = start(runtime, options=options)
    assert session.get_inputs()[0].shape == [2, 3]
    with pytest.raises(errors_of(runtime).InvalidArgument):
        session.run(None, {"x": X[:1]})


def test_a_model_in_bytes_may_have_external_weights(runtime, tmp_path):
    model = save_scaling(tmp_path / "model.onnx", 3, external=True).read_bytes()
    options = runtime.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    assert_same(runtime.InferenceSession(model, options).run(None, {"x": X}), [3 * X])


@pytest.mark.parametrize("external", [False, True])
def test_the_saved_model_stands_alone_and_harms_no_neighbour(runtime, tmp_path, external):
    original = save_scaling(tmp_path / "from" / "model.onnx", 3, external)
    neighbour = save_scaling(tmp_path / "to" / "model.onnx", 4, external)
    options = onnxjit.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "to" / "saved.onnx")
    onnxjit.InferenceSession(original, options)
    for file in original.parent.iterdir():
        file.unlink()
    assert_same(runtime.InferenceSession(options.optimized_model_filepath).run(None, {"x": X}), [3 * X])
    assert_same(runtime.InferenceSession(neighbour).run(None, {"x": X}), [4 * X])


def test_a_model_that_cannot_be_saved_leaves_nothing(tmp_path):
    (tmp_path / "taken").mkdir()
    options = onnxjit.SessionOptions()
    options.optimized_model_filepath = tmp_path / "taken"
    with pytest.raises(onnxjit.Fail, match=r"cannot write .*taken"):
        start(onnxjit, options=options)
    assert [file.name for file in tmp_path.iterdir()] == ["taken"]


def profiled(runtime, folder):
    options = runtime.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(folder / "profile")
    session = start(runtime, "(float[n,3] x) => (float[n,3] y) { [flip] y = Neg(x) }", options)
    session.run(None, {"x": X})
    return session


def test_a_profile_lists_runs_and_nodes(runtime, tmp_path):
    path = Path(profiled(runtime, tmp_path).end_profiling())
    assert path.match(str(tmp_path / "profile_*.json"))
    events = json.loads(path.read_text())
    assert {"session_initialization", "model_run"} <= {event["name"] for event in events}
    (node,) = [event for event in events if event["cat"] == "Node"]
    assert (node["name"], node["args"]["op_name"], node["args"]["provider"]) == ("flip_kernel_time", "Neg", CPU)
    assert start(runtime).end_profiling() == ""


def test_a_profile_that_is_not_ended_is_written_when_the_session_goes(tmp_path):
    profiled(onnxjit, tmp_path)
    gc.collect()
    (path,) = tmp_path.iterdir()
    assert "model_run" in path.read_text()


def test_a_trace_follows_the_run_options(tmp_path):
    trace, options, seen = Trace(), onnxjit.RunOptions(), []
    control = trace.watching(options)
    options.terminate, options.observe = True, seen.append
    step = StepEvent("gemm", CPU, [Label("MatMul", 'a "b"'), Label("Relu", "c")], 1.0, 0.002, 64)
    control.observe(step)
    assert control.terminate
    assert seen == [step]
    trace.write(tmp_path / "trace.json")
    (event,) = json.loads((tmp_path / "trace.json").read_text())
    assert (event["name"], event["dur"], event["args"]["nodes"]) == ('a "b"_kernel_time', 2000, step.nodes)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"provider": [CPU]}, "unknown keyword 'provider'; did you mean 'providers'"),
        ({"disabled_optimizers": ["winogard"]}, "no rewrite 'winogard' to disable; did you mean 'winograd'"),
        ({"disabled_optimizers": ["ConstantFoldng"]}, "did you mean 'ConstantFolding'"),
        ({"disabled_optimizers": ["everything"]}, "no rewrite 'everything' to disable$"),
    ],
)
def test_a_misspelt_name_warns(keywords, message):
    with pytest.warns(UserWarning, match=message):
        onnxjit.InferenceSession(parse("(float[2] x) => (y) { y = Neg(x) }").SerializeToString(), **keywords)


def test_onnx_is_never_saved_under_a_name_of_the_ort_format(tmp_path):
    options = onnxjit.SessionOptions()
    options.optimized_model_filepath = tmp_path / "model.ort"
    with pytest.raises(onnxjit.NotImplemented, match="ORT format"):
        onnxjit.InferenceSession(parse("(float[2] x) => (y) { y = Neg(x) }").SerializeToString(), options)
    assert not list(tmp_path.iterdir())
