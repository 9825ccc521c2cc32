"""Each failure is caught both by the class that onnxruntime raises and by the one that our docs name."""

import pickle

import numpy as np
import onnxruntime
import pytest
from api_models import X, errors_of, save_scaling, start
from support import parse

import onnxjit

PORTS = "(float[n,3] x) => (float[n,3] y)"


def loading(body):
    return lambda runtime, folder: start(runtime, f"{PORTS} {{ {body} }}")


def running(node, indices, bound=False):
    def run(runtime, folder):
        session = start(runtime, f"(float[] x, int64[] i) => (float[] y) {{ y = {node} }}")
        feed = {"x": X, "i": np.asarray(indices)}
        if not bound:
            session.run(None, feed)
        binding = session.io_binding()
        for item in feed.items():
            binding.bind_cpu_input(*item)
        binding.bind_output("y")
        session.run_with_iobinding(binding)

    return run


def missing_weights(runtime, folder):
    model = save_scaling(folder / "model.onnx", 3, external=True)
    (folder / "weights.bin").unlink()
    runtime.InferenceSession(model)


def empty_file(runtime, folder):
    (folder / "empty.onnx").touch()
    runtime.InferenceSession(folder / "empty.onnx")


def no_opset(runtime, folder):
    model = parse(f"{PORTS} {{ y = Neg(x) }}")
    model.ClearField("opset_import")
    runtime.InferenceSession(model.SerializeToString())


def bad_number(runtime, folder):
    start(runtime, "(string[1] x) => (float[1] y) { y = Cast<to=1>(x) }").run(None, {"x": ["a"]})


def bound_misfit(runtime, folder):
    session = start(runtime)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X[0])
    binding.bind_output("negated")
    session.run_with_iobinding(binding)


FAILURES = {
    "unknown standard operator": (loading("y = Nothing(x)"), "NotImplemented"),
    "unknown contrib operator": (loading("y = com.microsoft.Nothing(x)"), "NotImplemented"),
    "undefined input": (loading("y = Add(x, z)"), "InvalidGraph"),
    "too few inputs": (loading("y = Add(x)"), "InvalidGraph"),
    "cycle": (loading("a = Neg(y) y = Neg(a)"), "InvalidGraph"),
    "defined twice": (loading("y = Neg(x) y = Abs(x)"), "InvalidGraph"),
    "missing model": (lambda runtime, folder: runtime.InferenceSession(folder / "absent.onnx"), "NoSuchFile"),
    "missing weights": (missing_weights, "NoSuchFile"),
    "damaged": (lambda runtime, folder: runtime.InferenceSession(b"abc"), "InvalidProtobuf"),
    "empty": (empty_file, "InvalidProtobuf"),
    "no opset": (no_opset, "InvalidProtobuf"),
    "index": (running("Gather(x, i)", [9]), "Fail"),
    "expand": (running("Expand(x, i)", [5, 5]), "Fail"),
    "reshape": (running("Reshape(x, i)", [5]), "Fail"),
    "number": (bad_number, "Fail"),
    "bound index": (running("Gather(x, i)", [9], bound=True), "Fail"),
    "bound misfit": (bound_misfit, "InvalidArgument"),
}


@pytest.mark.parametrize("case", FAILURES)
def test_both_handlers_catch(case, tmp_path):
    provoke, documented = FAILURES[case]
    with pytest.raises(Exception, match=r".") as theirs:
        provoke(onnxruntime, tmp_path)
    with pytest.raises(getattr(onnxjit, documented)) as ours:
        provoke(onnxjit, tmp_path)
    matching = theirs.type if theirs.type is RuntimeError else getattr(errors_of(onnxjit), theirs.type.__name__)
    assert isinstance(pickle.loads(pickle.dumps(ours.value)), matching)


def test_every_class_of_onnxruntime_can_be_named_in_a_handler():
    theirs = vars(errors_of(onnxruntime))
    for name in (name for name, item in theirs.items() if isinstance(item, type) and issubclass(item, Exception)):
        assert issubclass(getattr(errors_of(onnxjit), name), onnxjit.Error)


def test_a_bad_feed_or_path_is_no_failure_of_the_model(runtime, tmp_path):
    for provoke in (lambda: start(runtime).run(None, {"x": X[0]}), lambda: runtime.InferenceSession(tmp_path / "no")):
        with pytest.raises((errors_of(runtime).InvalidArgument, errors_of(runtime).NoSuchFile)) as caught:
            provoke()
        assert not isinstance(caught.value, errors_of(runtime).Fail)


def test_a_load_can_be_cancelled(runtime):
    options = runtime.SessionOptions()
    options.set_load_cancellation_flag(True)
    with pytest.raises(errors_of(runtime).ModelLoadCanceled):
        start(runtime, options=options)


def test_set_providers_refuses_only_a_name_that_no_runtime_has(runtime, recwarn):
    session = start(runtime)
    session.set_providers(["TensorrtExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(RuntimeError, match="Unknown Provider Type: NoExecutionProvider"):
        session.set_providers(["NoExecutionProvider"])
