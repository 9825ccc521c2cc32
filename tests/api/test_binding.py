import ml_dtypes
import numpy as np
import onnx
import pytest
from api_models import X, identity, start
from support import assert_same

import onnxjit


def test_an_ortvalue_shares_and_describes_its_array(runtime):
    array = X.copy()
    value = runtime.OrtValue.ortvalue_from_numpy(array)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", 1)
    assert (value.device_name(), value.data_ptr(), value.tensor_size_in_bytes()) == ("cpu", array.ctypes.data, 24)
    assert value.is_tensor() and value.has_value() and not value.is_tensor_sequence() and not value.is_sparse_tensor()
    value.update_inplace(-X)
    assert_same([array, value.numpy(), np.asarray(value), np.from_dlpack(value)], [-X] * 4)
    with pytest.raises(RuntimeError):
        value.update_inplace(X[0])


@pytest.mark.parametrize("array", [X[:0], X.T, np.array(1.5), np.array([True, False])])
def test_ortvalues_of_unusual_arrays(runtime, array):
    assert_same(runtime.OrtValue.ortvalue_from_numpy(array).numpy(), array)


@pytest.mark.parametrize("element_type", [np.int64, np.dtype(np.int64), onnx.TensorProto.INT64])
def test_an_ortvalue_from_shape_and_type(runtime, element_type):
    value = runtime.OrtValue.ortvalue_from_shape_and_type([2, 0], element_type)
    assert_same(value.numpy(), np.zeros((2, 0), np.int64))


def test_dlpack_shares_memory(runtime):
    array = X.copy()
    for source in (array, array.__dlpack__()) if runtime is onnxjit else (array,):
        assert runtime.OrtValue.from_dlpack(source).data_ptr() == array.ctypes.data


def test_bits_can_be_read_as_another_type():
    numbers = X.astype(ml_dtypes.bfloat16)
    value = onnxjit.OrtValue.ortvalue_from_numpy_with_onnx_type(numbers.view(np.uint16), onnx.TensorProto.BFLOAT16)
    assert_same(value.numpy(), numbers)


@pytest.mark.parametrize(
    "make",
    [
        lambda ortvalue: ortvalue.ortvalue_from_numpy(X, "cuda"),
        lambda ortvalue: ortvalue.ortvalue_from_numpy(X.astype("datetime64[s]")),
        lambda ortvalue: ortvalue.ortvalue_from_numpy(X.copy()).update_inplace(X.astype(np.float64)),
        lambda ortvalue: ortvalue.ortvalue_from_numpy(np.frombuffer(bytes(8))).update_inplace(np.ones(1)),
        lambda ortvalue: ortvalue.ortvalue_from_numpy_with_onnx_type(X, onnx.TensorProto.BFLOAT16),
        lambda ortvalue: ortvalue.ortvalue_from_shape_and_type([-1], np.float32),
        lambda ortvalue: ortvalue.ortvalue_from_shape_and_type([2**40, 2**40], np.float32),
        lambda ortvalue: ortvalue.ortvalue_from_shape_and_type([1], 999),
        lambda ortvalue: ortvalue.from_dlpack("text"),
    ],
)
def test_impossible_ortvalues_are_refused(make):
    with pytest.raises(onnxjit.InvalidArgument):
        make(onnxjit.OrtValue)


def test_run_with_ort_values(runtime):
    feed = {"x": runtime.OrtValue.ortvalue_from_numpy(X)}
    assert_same([value.numpy() for value in start(runtime).run_with_ort_values(None, feed)], [-X, 2 * X])
    listing = start(runtime, "(float[2,3] x) => (seq(float[2,3]) y) { y = SequenceConstruct(x, x) }")
    (sequence,) = listing.run_with_ort_values(["y"], feed)
    assert sequence.is_tensor_sequence() and not sequence.is_tensor()
    assert sequence.data_type() == "seq(tensor(float))"


def test_outputs_come_in_binding_order_and_inputs_are_read_at_each_run(runtime):
    session, array = start(runtime), X.copy()
    binding = runtime.IOBinding(session)
    binding.bind_cpu_input("x", array)
    binding.bind_output("doubled")
    binding.bind_output("negated", "cpu")
    array += 1
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    assert_same([value.numpy() for value in binding.get_outputs()], [2 * array, -array])
    copies = binding.copy_outputs_to_cpu()
    assert_same(copies, [2 * array, -array])
    assert not np.shares_memory(copies[0], binding.get_outputs()[0].numpy())
    binding.clear_binding_outputs()
    assert binding.get_outputs() == []


@pytest.mark.parametrize("element_type", [np.float32, onnx.TensorProto.FLOAT])
def test_raw_pointers_and_ortvalues_are_written_in_place(runtime, element_type):
    session, negated, doubled = start(runtime), np.zeros_like(X), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, element_type, X.shape, X.ctypes.data)
    binding.bind_output("negated", "cpu", 0, element_type, X.shape, negated.ctypes.data)
    binding.bind_ortvalue_output("doubled", runtime.OrtValue.ortvalue_from_numpy(doubled))
    session.run_with_iobinding(binding)
    assert_same([negated, doubled], [-X, 2 * X])
    assert binding.get_outputs()[0].data_ptr() == negated.ctypes.data


def test_an_output_can_be_bound_as_the_next_input(runtime):
    session = start(runtime)
    value = runtime.OrtValue.ortvalue_from_numpy(X)
    for _ in range(3):
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", value)
        binding.bind_output("doubled")
        session.run_with_iobinding(binding)
        (value,) = binding.get_outputs()
    assert_same(value.numpy(), 8 * X)


def test_only_an_empty_tensor_may_lie_at_the_null_pointer():
    session = identity(onnxjit, "float[n,3]")
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, [0, 3], 0)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [X[:0]])
    with pytest.raises(onnxjit.InvalidArgument, match="address"):
        binding.bind_input("x", "cpu", 0, np.float32, [1, 3], 0)
    with pytest.raises(onnxjit.InvalidArgument, match="raw memory"):
        binding.bind_input("x", "cpu", 0, object, [1, 3], X.ctypes.data)


def test_mistaken_bindings_are_refused(runtime):
    session = start(runtime)
    binding = session.io_binding()
    with pytest.raises(RuntimeError, match="ghost"):
        binding.bind_cpu_input("ghost", X)
    binding.bind_cpu_input("x", X)
    with pytest.raises(RuntimeError, match="output"):
        session.run_with_iobinding(binding)
    for misfit in (np.zeros((3, 3), np.float32), np.zeros((2, 3), np.int32)):
        binding.bind_ortvalue_output("negated", runtime.OrtValue.ortvalue_from_numpy(misfit))
        with pytest.raises(RuntimeError):
            session.run_with_iobinding(binding)
    with pytest.raises(ValueError, match="session"):
        start(runtime).run_with_iobinding(binding)
    binding.clear_binding_outputs()
    binding.bind_output("negated")
    binding.clear_binding_inputs()
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
