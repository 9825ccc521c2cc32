import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
from support import assert_same, parse, plain, session

import onnxjit
from onnxjit.compiler import parts, pipeline
from onnxjit.compiler.plan import control
from onnxjit.graph.operator import OPERATORS
from onnxjit.runtime.cache import DiskCache

X = np.arange(-3, 9, dtype=np.float32).reshape(3, 4)
BRANCH_ON_DATA = """(float[n,4] x) => (y) {
    s = ReduceSum<keepdims=0>(x) c = Greater(s, zero)
    y = If(c) <then_branch = a () => (p) { p = MatMul(x, w) }, else_branch = b () => (q) { q = Neg(x) }>
}"""
BRANCH_IN_LATER_REGION = """(float[n,4] x) => (y) {
    r = Relu(x) i = NonZero(r) s = Size(i) limit = Constant<value_int=10>() c = Greater(s, limit)
    y = If(c) <then_branch = a () => (p) { p = MatMul(x, w) }, else_branch = b () => (q) { q = Neg(x) }>
}"""
BRANCH_IN_LOOP = """(float[n,4] x, int64 count) => (y) {
    y = Loop(count, , x) <body = g (int64 i, bool go, float[n,4] v) => (again, u) {
        again = Identity(go) s = ReduceSum<keepdims=0>(v) c = Greater(s, zero)
        u = If(c) <then_branch = a () => (p) { p = MatMul(v, w) }, else_branch = b () => (q) { q = Sub(v, x) }>
    }>
}"""
WITH_NUMPY_STEP = "(float[n,4] x) => (y) { p = MatMul(x, w) y = Unique(p) }"
WEIGHTS = {"w": np.eye(4, dtype=np.float32) * 2, "zero": np.float32(0)}


def check(model, compiled, **feed):
    assert_same(compiled.run(None, {port.name: feed[port.name] for port in compiled.get_inputs()}), plain(model, feed))


@pytest.mark.parametrize(
    ("text", "also_spared"),
    [
        ("(float[n,4] x) => (y) { y = MatMul(x, w) }", ["onnxjit.ops"]),
        (BRANCH_IN_LATER_REGION, ["onnxjit.ops"]),
        (WITH_NUMPY_STEP, []),
    ],
    ids=["kernels alone", "control flow", "with a NumPy step"],
)
def test_a_warm_start_imports_no_compiler(empty_cache, tmp_path, text, also_spared):
    onnx.save(parse(text, **WEIGHTS), tmp_path / "model.onnx")
    code = f"""if True:
        import sys, numpy, onnxjit
        session = onnxjit.InferenceSession({str(tmp_path / "model.onnx")!r})
        assert session.run(None, {{"x": numpy.ones((int(sys.argv[1]), 4), "float32")}})[0].min() == 2
        print(*sys.modules)
    """
    cold, warm = (set(subprocess.check_output([sys.executable, "-c", code, n], text=True).split()) for n in "79")
    assert not {"onnx", "ml_dtypes"} & (cold | warm)
    slow = {"google.protobuf", "onnxjit.compiler.pipeline", *also_spared}
    assert slow <= cold
    assert not slow & warm


@pytest.mark.parametrize("text", [BRANCH_IN_LATER_REGION, BRANCH_ON_DATA, BRANCH_IN_LOOP], ids=["region", "if", "loop"])
def test_a_later_part_compiles_after_a_warm_start(empty_cache, compilations, monkeypatch, text):
    monkeypatch.setattr(control, "_SMALL_BRANCH", 0)
    model, count = parse(text, **WEIGHTS), np.array(2)
    check(model, session(model), x=X, count=count)
    compilations.clear()
    warm = session(model)
    check(model, warm, x=X, count=count)
    assert not compilations
    check(model, warm, x=-X[:2], count=count)
    assert len(compilations) == 1
    check(model, session(model), x=-X, count=count)
    assert len(compilations) == 1


def test_a_long_series_of_regions_is_cut_into_parts(empty_cache, monkeypatch):
    monkeypatch.setattr(pipeline, "_REGIONS_BEFORE_PARTS", 2)
    monkeypatch.setattr(parts, "_NODES_IN_PART", 7)
    block = "a{0} = NonZero(v{0}) b{0} = Cast<to=1>(a{0}) c{0} = ReduceSum(b{0}) d{0} = Sin(c{0}) v{1} = Add(x, d{0})"
    body = " ".join(block.format(i, i + 1) for i in range(8))
    model = parse(f"(float[n,m] x) => (v8, v3, x, w) {{ v0 = Mul(x, w) {body} }}", w=np.float32(2))
    for x in (X, X[:1], X.T):
        check(model, session(model), x=x)


def test_a_shape_in_an_input_is_read_on_every_run():
    model = parse("(float[n,m] x, int64[2] s) => (y) { r = Reshape(x, s) y = Transpose(r) }")
    compiled, shape = session(model), np.int64([2, 6])
    for sizes in ([2, 6], [6, 2], [1, -1], [2, 6]):
        shape[:] = sizes
        check(model, compiled, x=X, s=shape)


def test_outputs_share_no_memory():
    body = "a = Neg(x) b = Identity(a) c = Flatten<axis=0>(a) d = Identity(x) e = SequenceConstruct(x, w, a)"
    compiled = session(parse(f"(float[n,4] x) => (a, b, c, d, w, e) {{ {body} }}", **WEIGHTS))
    arrays = [X]
    for _ in range(2):
        *tensors, sequence = compiled.run(None, {"x": X})
        arrays += tensors + sequence
    assert all(array.flags.writeable for array in arrays)
    assert not any(np.shares_memory(one, other) for i, one in enumerate(arrays) for other in arrays[:i])


def test_arrays_of_any_layout_or_class():
    compiled = session(parse("(float[n,m] x) => (y) { y = Neg(x) }"))
    unaligned = np.frombuffer(b"." + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    layouts = [X, X.T, X[::-1, ::2], np.broadcast_to(X[0], (3, 4)), X[:0], unaligned, X.astype(">f4")]
    for x in [*layouts, np.ma.array(X), X.view(np.recarray)]:
        (y,) = compiled.run(None, {"x": x})
        assert type(y) is np.ndarray
        np.testing.assert_array_equal(y, -np.asarray(x))


def test_kernels_never_read_a_result_of_the_wrong_size(empty_cache, monkeypatch):
    compiled = session(parse("(float[n,4] x) => (y) { a = Cast<to=17>(x) b = Cast<to=1>(a) y = Neg(b) }"))
    compiled.run(None, {"x": X})
    evaluation = OPERATORS["Cast"].evaluation
    monkeypatch.setattr(OPERATORS["Cast"], "evaluation", lambda x, **attributes: evaluation(x[:1], **attributes))
    with pytest.raises(SystemError, match="was planned"):
        compiled.run(None, {"x": X})


@pytest.mark.parametrize("entry", ["weights", "plan"])
def test_a_session_survives_ctrl_c_while_it_compiles(empty_cache, monkeypatch, entry):
    def interrupted(self, name, content):
        if name.startswith(entry):
            raise KeyboardInterrupt

    model = parse(BRANCH_ON_DATA, **WEIGHTS)
    compiled = session(model)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(DiskCache, "write", interrupted)
        compiled.run(None, {"x": X})
    check(model, compiled, x=X)


def test_a_run_does_not_wait_for_another_that_compiles(empty_cache, monkeypatch):
    monkeypatch.setattr(control, "_SMALL_BRANCH", 0)
    model = parse(BRANCH_ON_DATA, **WEIGHTS)
    compiled, plan, served = session(model), pipeline.plan, []
    check(model, compiled, x=X)

    def plan_after_another_run(*arguments):
        other = threading.Thread(target=lambda: served.append(compiled.run(None, {"x": X})), daemon=True)
        other.start()
        other.join(60)
        assert served
        return plan(*arguments)

    monkeypatch.setattr(pipeline, "plan", plan_after_another_run)
    check(model, compiled, x=-X)
    assert len(served) == 1


def test_a_tree_with_a_cycle_is_refused_by_the_first_run():
    text = """(float[n,4] x) => (y) {
        [forest] y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1, nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2],
        nodes_featureids=[0,0,0], nodes_values=[0.0,0.0,0.0], nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,2,0],
        nodes_modes=["BRANCH_LEQ","BRANCH_LEQ","LEAF"], target_treeids=[0], target_nodeids=[2], target_ids=[0],
        target_weights=[1.0]>(x)
    }"""
    with pytest.raises(onnxjit.Fail, match=r"TreeEnsembleRegressor node 'forest'.*cycle"):
        session(parse(text)).run(None, {"x": X})
