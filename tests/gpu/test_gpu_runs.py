"""What a run costs, where values live, and what happens at a device's limits."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from comparing import whole
from gpu_support import check, gpu_of, on_gpu, reasons, spy
from support import assert_same, parse, plain

from onnxjit import GraphOptimizationLevel, InferenceSession, OrtValue, SessionOptions
from onnxjit.errors import EPFail, RuntimeException

SCALE = whole(6)
MODEL = parse("(float[n,6] x) => (y) { p = Mul(x, w) y = Concat<axis = 0>(p, x) }", w=SCALE)


def expected(x):
    return np.concatenate([x * SCALE, x])


def test_a_run_is_one_submission_and_a_new_length_compiles_nothing(provider, monkeypatch):
    session = check(provider, MODEL, {"x": whole(9, 6)})
    calls = {name: spy(monkeypatch, gpu_of(provider), name) for name in ("load", "bind", "allocate", "submit", "write")}
    for length in (4, 4, 4):
        assert_same(session.run(None, {"x": whole(length, 6)}), [expected(whole(length, 6))])
    counts = {name: len(made) for name, made in calls.items()}
    assert counts == {"load": 0, "bind": 0, "allocate": 0, "submit": 3, "write": 4}  # the inputs, and the new sizes
    assert_same(session.run(None, {"x": whole(500, 6)}), [expected(whole(500, 6))])
    assert not calls["load"]


def test_a_second_session_takes_its_plan_from_the_cache(provider, empty_cache, compilations):
    for _ in range(2):
        check(provider, MODEL, {"x": whole(9, 6)})
    assert len(compilations) == 1


def test_bound_values_stay_on_the_device(provider, monkeypatch):
    gpu, session, x = gpu_of(provider), on_gpu(provider, MODEL), whole(3, 6)
    first = value = OrtValue.ortvalue_from_numpy(x, gpu.kind)
    submissions = spy(monkeypatch, gpu, "submit")
    for _ in range(2):
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", value)
        binding.bind_output("y", gpu.kind)
        session.run_with_iobinding(binding)
        (value,) = binding.get_outputs()
    assert not any(reads for *_, reads in submissions)
    assert value.device_name() == gpu.kind
    assert_same([first.numpy(), value.numpy()], [x, expected(expected(x))])


def test_an_output_is_written_into_a_given_value(provider):
    kind, session = gpu_of(provider).kind, on_gpu(provider, MODEL)
    x, y = (OrtValue.ortvalue_from_shape_and_type([rows, 6], np.float32, kind) for rows in (3, 6))
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    for contents in (whole(3, 6), -whole(3, 6)):
        x.update_inplace(contents)
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        assert_same(y.numpy(), expected(contents))


@pytest.mark.parametrize("array", [np.int8([1, -2, 3]), np.zeros((0, 2), np.float32), np.array(True)], ids=str)
def test_arrays_of_any_size_come_back(provider, array):
    assert_same(OrtValue.ortvalue_from_numpy(array, gpu_of(provider).kind).numpy(), array)


def test_threads_share_a_session(provider):
    session, inputs = on_gpu(provider, MODEL), [whole(length, 6) for length in range(2, 18)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: session.run(None, {"x": x})[0], inputs))
    assert_same(results, [*map(expected, inputs)])


def test_float64_is_left_to_the_cpu(provider):
    model = parse("(double[3] x) => (y) { n = Neg(x) y = Add(n, x) }")
    assert "float64" in reasons(check(provider, model, {"x": np.float64([0.1, 2, 3])}, strict=False))["Neg"]


def test_a_tensor_that_outgrows_a_buffer_moves_to_the_cpu(provider, monkeypatch):
    gpu = gpu_of(provider)
    monkeypatch.setattr(gpu, "traits", gpu.traits._replace(max_bytes=1 << 20))
    session = check(provider, MODEL, {"x": whole(9, 6)}, strict=False)
    assert not reasons(session)
    assert_same(session.run(None, {"x": whole(50_000, 6)}), [expected(whole(50_000, 6))])
    assert "too large" in reasons(session)["Concat"]


def test_kernels_keep_to_the_limit_on_bindings(provider, monkeypatch):
    gpu, feeds = gpu_of(provider), {f"x{number}": whole(5) + number for number in range(20)}
    monkeypatch.setattr(gpu, "traits", gpu.traits._replace(max_buffers=8))
    bound = spy(monkeypatch, gpu, "bind")
    ports = ", ".join(f"float[5] {name}" for name in feeds)
    check(provider, parse(f"({ports}) => (y) {{ y = Sum({', '.join(feeds)}) }}"), feeds)
    assert max(len(buffers) for *_, buffers in bound) <= 8


@pytest.mark.parametrize(
    ("raised", "reported", "message"),
    [(MemoryError, RuntimeException, "is out of memory"), (RuntimeError, EPFail, "failed or was lost")],
)
def test_a_failed_allocation_is_reported_and_survived(provider, monkeypatch, raised, reported, message):
    def refuse(size):
        raise raised("no")

    session = check(provider, MODEL, {"x": whole(9, 6)})
    with monkeypatch.context() as patch:
        patch.setattr(gpu_of(provider), "allocate", refuse)
        with pytest.raises(reported, match=message):
            session.run(None, {"x": whole(90, 6)})
    assert_same(session.run(None, {"x": whole(9, 6)}), [expected(whole(9, 6))])


@pytest.mark.parametrize(
    ("level", "disabled", "kernels"),
    [("ORT_ENABLE_ALL", [], 1), ("ORT_DISABLE_ALL", [], 3), ("ORT_ENABLE_ALL", ["fuse"], 3)],
)
def test_fusion_can_be_switched_off(provider, monkeypatch, level, disabled, kernels):
    model = parse("(float[9,8] x) => (y) { p = MatMul(x, w) q = Relu(p) y = Neg(q) }", w=whole(8, 8))
    options, feed = SessionOptions(), {"x": whole(9, 8)}
    options.graph_optimization_level = getattr(GraphOptimizationLevel, level)
    session = InferenceSession(model.SerializeToString(), options, [provider], disabled_optimizers=disabled)
    launches = spy(monkeypatch, gpu_of(provider), "bind")
    assert_same(session.run(None, feed), plain(model, feed))
    assert len(launches) == kernels
