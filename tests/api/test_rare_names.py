"""onnxruntime's less usual names. Most of these tests run on both packages."""

import enum
import json

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from api_models import X, errors_of, start
from support import assert_same, parse

import onnxjit
from onnxjit import log
from onnxjit.api import environment

CPU = "CPUExecutionProvider"
# These are under "What is not there" in docs/migrating.md.
ABSENT = (
    "ModelCompiler",
    "ModelPackage",
    "OrtCompileApi",
    "OrtEpContext",
    "OrtExternalInitializer",
    "OrtSyncStream",
)


def public(owner):
    return {name for name in dir(owner) if not name.startswith("_")}


def test_every_class_and_function_is_there_with_its_members():
    for name in public(onnxruntime):
        theirs = getattr(onnxruntime, name)
        if not callable(theirs) or name.startswith(ABSENT):
            continue
        ours = getattr(onnxjit, name)
        assert name in onnxjit.__all__
        if hasattr(theirs, "__members__"):
            assert issubclass(ours, enum.IntEnum)
            assert dict(ours.__members__) == {key: int(member) for key, member in theirs.__members__.items()}
            assert {f"{x}" for x in ours} == {f"{x}" for x in theirs.__members__.values()}
        elif isinstance(theirs, type):
            methods = {member for member in public(theirs) if callable(getattr(theirs, member))}
            assert not methods - public(ours), name


def test_devices_and_memory_infos_match():
    def described(runtime):
        raw = errors_of(runtime).OrtDevice
        devices = [runtime.OrtDevice.make(name, 1) for name in ("cpu", "cuda", "gpu", "dml", "webgpu", "npu", "cann")]
        devices += [runtime.OrtDevice.make("gpu", 0, 7), runtime.OrtDevice(raw(raw.cpu(), raw.default_memory(), 2))]
        arena, default = runtime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, runtime.OrtMemType.DEFAULT
        infos = [runtime.OrtMemoryInfo(name, arena, 0, default) for name in ("Cpu", "Cuda", "CudaPinned")]
        gpu, memory = runtime.OrtMemoryInfoDeviceType.GPU, runtime.OrtDeviceMemoryType.DEFAULT
        infos.append(runtime.OrtMemoryInfo.create_v2("Mine", gpu, 7, 1, memory, 64, arena))
        session = start(runtime)  # which owns onnxruntime's
        infos += session.get_input_memory_infos() + session.get_output_memory_infos()
        fields = ("device_id", "mem_type", "allocator_type", "device_mem_type", "device_vendor_id")
        return [(x.device_type(), x.device_id(), x.device_vendor_id(), x.device_mem_type()) for x in devices] + [
            (x.name, *(int(getattr(x, field)) for field in fields)) for x in infos
        ]

    assert described(onnxjit) == described(onnxruntime)


def test_memory_is_described_to_values_and_allocators(runtime):
    session = start(runtime)
    (info,) = session.get_input_memory_infos()
    assert [device.ep_name for device in session.get_input_epdevices()] == [CPU]
    runtime.create_and_register_allocator(info, None)
    target = runtime.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32, memory_info=info)
    target.update_inplace(X)
    assert_same(session.run(["negated"], {"x": target}), [-X])
    assert runtime.OrtArenaCfg(8, 0, 4, 2).max_dead_bytes_per_chunk == runtime.OrtArenaCfg({"max_mem": 2}).max_mem
    with pytest.raises(RuntimeError, match="nothing"):
        runtime.OrtArenaCfg({"nothing": 1})


def test_copying_tensors():
    source, target = map(onnxjit.OrtValue.ortvalue_from_numpy, (X, np.zeros_like(X)))
    onnxjit.copy_tensors([source], [target])
    assert_same(target.numpy(), X)


def test_the_session_behind_a_session(runtime):
    state, session = errors_of(runtime), start(runtime)
    assert isinstance(session._sess, state.InferenceSession)
    assert [port.name for port in session._sess.inputs_meta] == ["x"]
    assert session._sess.model_meta.graph_name == session._model_meta.graph_name == "g"
    assert_same(session._sess.run(["negated"], {"x": X}, None), [-X])
    cpu = state.OrtDevice(state.OrtDevice.cpu(), state.OrtDevice.default_memory(), 0)
    value = state.OrtValue.ortvalue_from_numpy(X, cpu)
    outputs = session._sess.run_with_ort_values({"x": value}, ["doubled"], state.RunOptions())
    assert isinstance(outputs, state.OrtValueVector)
    assert_same(runtime.OrtValue(outputs[0]).numpy(), 2 * X)

    feeds, fetches = state.OrtValueVector(), state.OrtValueVector()
    feeds.push_back(value)
    session.run_with_ortvaluevector(state.RunOptions(), ["x"], feeds, ["doubled", "negated"], fetches, [cpu, cpu])
    assert fetches.element_type_at(0) == 1
    assert_same([state.OrtValue.from_dlpack(x).numpy() for x in fetches.to_dlpacks(None)], [2 * X, -X])
    del session._sess


def test_the_extensions_session_and_binding(runtime):
    state, model = errors_of(runtime), parse("(float[n,3] x) => (float[n,3] y) { y = Neg(x) }")
    session = state.InferenceSession(state.get_default_session_options(), model.SerializeToString(), False, False)
    session.initialize_session([CPU], [{}], set())
    binding, cpu = state.SessionIOBinding(session), runtime.OrtDevice.make("cpu", 0)._get_c_device()
    binding.bind_input("x", X)
    binding.bind_output("y", cpu)
    session.run_with_iobinding(binding, None)
    assert_same(binding.get_outputs()[0].numpy(), -X)
    output = np.zeros_like(X)
    binding.bind_input("x", cpu, np.float32, [1, 3], X[1].ctypes.data)
    binding.bind_output("y", cpu, np.float32, [1, 3], output.ctypes.data)
    session.run_with_iobinding(binding, None)
    assert_same(output[0], -X[1])


def test_a_subclass_may_run_through_the_session_behind_it(runtime):
    class Direct(runtime.InferenceSession):
        def run(self, x):
            return self._sess.run(["y"], {"x": x}, None)[0]

    assert_same(Direct(parse("(float[n,3] x) => (float[n,3] y) { y = Neg(x) }").SerializeToString()).run(X), -X)


def sparse_forms(runtime):
    """Each is [[0, 1, 0], [2, 0, 3]]."""
    cpu, values = runtime.OrtDevice.make("cpu", 0), np.array([1, 2, 3], np.float32)
    return [
        runtime.SparseTensor.sparse_coo_from_numpy([2, 3], values, np.array([[0, 1], [1, 0], [1, 2]]), cpu),
        runtime.SparseTensor.sparse_csr_from_numpy([2, 3], values, np.array([1, 0, 2]), np.array([0, 1, 3]), cpu),
        runtime.SparseTensor.sparse_coo_from_numpy([2, 3], values, np.array([1, 3, 5]), cpu),
    ]


def test_sparse_tensors(runtime):
    pairs, rows, flat = sparse_forms(runtime)
    assert rows.format() == runtime.OrtSparseFormat.ORT_SPARSE_CSRC != pairs.format()
    assert rows.as_csrc_view().outer().tolist() == [0, 1, 3] and flat.as_coo_view().indices().tolist() == [1, 3, 5]
    assert not rows.values().flags.writeable and not rows.as_csrc_view().inner().flags.writeable
    value = runtime.OrtValue.ort_value_from_sparse_tensor(flat)
    assert (value.is_sparse_tensor(), value.is_tensor(), value.shape()) == (True, False, [2, 3])
    assert value.data_type() == value.as_sparse_tensor().data_type() == "sparse_tensor(float)"
    with pytest.raises(RuntimeError):
        flat.as_csrc_view()


def test_a_model_takes_sparse_tensors(runtime):
    node = "com.microsoft.SparseToDenseMatMul<alpha=2.0>"
    session = start(runtime, f"(sparse_tensor(float[2,3]) a, float[3,2] b) => (float[2,2] y) {{ y = {node}(a, b) }}")
    for sparse in sparse_forms(runtime)[:2]:
        feed = {"a": runtime.OrtValue.ort_value_from_sparse_tensor(sparse), "b": X.T.copy()}
        assert_same(session.run(None, feed), [2 * np.array([[0, 1, 0], [2, 0, 3]], np.float32) @ X.T])


@pytest.mark.parametrize("indices", [[1, 6], [-1, 2], [1], [[0, 3], [0, 0]], [[0, 0, 0], [0, 0, 1]]])
def test_sparse_indices_are_checked(indices):
    with pytest.raises(RuntimeError, match="indices"):
        onnxjit.SparseTensor.sparse_coo_from_numpy(
            [2, 3], X[0, :2], np.array(indices), onnxjit.OrtDevice.make("cpu", 0)
        )


def test_coordinates_may_lie_end_to_end_and_every_row_needs_its_start(runtime):
    cpu, values = runtime.OrtDevice.make("cpu", 0), X[0, :2]
    pairs = runtime.SparseTensor.sparse_coo_from_numpy([3, 3], values, np.array([0, 1, 2, 2]), cpu)
    assert pairs.as_coo_view().indices().tolist() == [[0, 1], [2, 2]]
    with pytest.raises(RuntimeError):
        runtime.SparseTensor.sparse_csr_from_numpy([3, 3], values, np.array([0, 1]), np.array([0, 2]), cpu)


def test_options_stored_in_the_model(runtime, monkeypatch):
    def options_from(stored):
        model = parse("(float[2] x) => (float[2] y) { y = Neg(x) }")
        model.metadata_props.add(key="ort_config", value=stored)
        return runtime.InferenceSession(model.SerializeToString(), enable_fallback=0).get_session_options()

    stored = json.dumps({"session_options": {"intra_op_num_threads": 1, "graph_optimization_level": 0, "logid": "a"}})
    assert options_from(stored).intra_op_num_threads == 0
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    options = options_from(stored)
    assert (options.intra_op_num_threads, int(options.graph_optimization_level), options.logid) == (1, 0, "")
    with pytest.raises((errors_of(runtime).Fail, RuntimeError)):
        options_from("{")


def test_providers_are_chosen_by_a_policy_or_a_delegate(runtime):
    options, seen = runtime.SessionOptions(), []
    options.set_provider_selection_policy(runtime.OrtExecutionProviderDevicePolicy.PREFER_NPU)
    assert options.has_providers() and start(runtime, options=options).get_providers() == [CPU]

    def choose(devices, model, system, most):
        seen.append(model["graph_name"])
        return [device for device in devices if device.ep_name == CPU]

    options = runtime.SessionOptions()
    options.set_provider_selection_policy_delegate(choose)
    assert start(runtime, options=options).get_providers() == [CPU] and seen == ["g"]


def test_a_policy_prefers_its_kind_of_device(mock, monkeypatch):
    npu = onnxjit.OrtHardwareDevice(onnxjit.OrtHardwareDeviceType.NPU, "", 0, 0, {})
    devices = [*onnxjit.get_ep_devices(), onnxjit.OrtEpDevice(mock.MOCK, "", {}, {}, npu)]
    monkeypatch.setattr("onnxjit.api.adapting.get_ep_devices", lambda: devices)
    for policy, expected in (("MAX_EFFICIENCY", [mock.MOCK, CPU]), ("PREFER_GPU", [CPU])):
        options = onnxjit.SessionOptions()
        options.set_provider_selection_policy(onnxjit.OrtExecutionProviderDevicePolicy[policy])
        assert start(onnxjit, options=options).get_providers() == expected


def test_the_logger_callback(monkeypatch, empty_cache):
    monkeypatch.setattr(log, "_default_severity", -1)
    monkeypatch.setattr(log, "_callback", None)
    records = []
    onnxjit.set_default_logger_callback(lambda *record: records.append(record), severity=0)
    start(onnxjit).run(None, {"x": X})
    assert [(record[0], len(record)) for record in records] == [(0, 5), (1, 5)]
    onnxjit.set_default_logger_callback(lambda *record: 1 / 0, severity=0)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        start(onnxjit)
    for mistake in (("text",), (print, 5)):
        with pytest.raises(RuntimeError):
            onnxjit.set_default_logger_callback(*mistake)


def test_the_global_pools_size_is_the_default(monkeypatch):
    monkeypatch.setattr(environment, "default_threads", 0)
    onnxjit.set_global_thread_pool_sizes(5)
    assert start(onnxjit)._engine._threads == 5


def test_provider_arguments_are_normalised(runtime):
    normalised = runtime.capi.onnxruntime_inference_collection.check_and_normalize_provider_args
    with pytest.warns(UserWarning, match="Duplicate"):
        assert normalised([("a", {1: 2}), "b", "a"], None, ["a", "b"]) == (["a", "b"], [{"1": "2"}, {}])
    for mistake in ((3, None), ([3], None), (["a"], 3), (["a"], ["text"]), ([("a", {})], [{}])):
        with pytest.raises(ValueError, match="provider"):
            normalised(*mistake, ["a"])


def test_strings_may_be_fed_as_void(runtime):
    session = start(runtime, "(string[2] x) => (string[2] y) { y = Identity(x) }")
    assert session.run(None, {"x": np.array([b"ab", b"cd"], np.void)})[0].tolist() == ["ab", "cd"]


def test_bfloat16_passes_through_dlpack(runtime):
    array = X.astype(ml_dtypes.bfloat16)
    theirs = runtime.OrtValue.from_dlpack(onnxjit.OrtValue.ortvalue_from_numpy(array))
    assert theirs.data_type() == "tensor(bfloat16)"
    back = onnxjit.OrtValue.from_dlpack(theirs)
    assert back.data_ptr() == array.ctypes.data
    assert_same(back.numpy(), array)


def test_a_capsule_is_taken_once_and_its_memory_stays_writable():
    array = np.zeros_like(X)
    onnxjit.OrtValue.from_dlpack(capsule := array.__dlpack__()).update_inplace(X)
    assert_same(array, X)
    with pytest.raises(RuntimeError, match="has been used"):
        onnxjit.OrtValue.from_dlpack(capsule)
    array.flags.writeable = False
    with pytest.raises(RuntimeError, match="read-only"):
        onnxjit.OrtValue.from_dlpack(array).update_inplace(X)
