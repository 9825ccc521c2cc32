"""Inputs, outputs and intermediate values that stay on a device."""

import numpy as np
import pytest
from mocked import on_mock
from support import assert_same, parse, plain, session

import onnxjit
from onnxjit import OrtValue

pytestmark = pytest.mark.usefixtures("mock")

X = np.float32([[1, -2, 3], [-4, 5, 6]])
MODEL = parse("(float[n,3] x) => (y, z) { y = Neg(x) z = Abs(y) }")


def transfers(mock):
    return mock.counts.pop("uploads", 0), mock.counts.pop("downloads", 0)


def bound(compiled, outputs, **inputs):
    binding = compiled.io_binding()
    for name, array in inputs.items():
        binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(array, "mock"))
    for name, device in outputs.items():
        binding.bind_output(name, device)
    return binding


def test_a_value_on_a_device():
    value = OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32, "mock")
    assert (value.device_name(), value.shape(), value.data_type()) == ("mock", [2, 3], "tensor(float)")
    assert value.is_tensor() and value.tensor_size_in_bytes() == X.nbytes and not value.numpy().any()
    value.update_inplace(X.ravel())
    assert_same(np.asarray(value), X)
    value.update_inplace(OrtValue.ortvalue_from_numpy(-X, "mock"))
    assert_same(value.numpy(), -X)
    for misuse in (value.data_ptr, value.__dlpack__, lambda: value.update_inplace(X[0])):
        with pytest.raises(onnxjit.InvalidArgument):
            misuse()
    with pytest.raises(onnxjit.InvalidArgument, match="strings"):
        OrtValue.ortvalue_from_numpy(np.array(["a"]), "mock")


@pytest.mark.parametrize(("ops", "expected"), [("Neg Abs", (0, 0)), ("Neg", (1, 1)), ("Abs", (1, 1))])
def test_bound_values_move_only_for_the_cpu(mock, ops, expected):
    compiled = on_mock(MODEL, ops)
    binding = bound(compiled, {"z": "mock"} | ({"y": "mock"} if ops == "Neg Abs" else {}), x=X)
    transfers(mock)
    compiled.run_with_iobinding(binding)
    assert transfers(mock) == expected
    assert {output.device_name() for output in binding.get_outputs()} == {"mock"}
    assert_same(binding.copy_outputs_to_cpu()[0], abs(X))


def test_outputs_go_where_they_are_bound(mock):
    compiled, target = on_mock(MODEL, "Neg Abs"), OrtValue.ortvalue_from_numpy(X, "mock")
    binding = bound(compiled, {"y": "cpu"}, x=X)
    binding.bind_ortvalue_output("z", target)
    transfers(mock)
    compiled.run_with_iobinding(binding)
    binding.synchronize_outputs()
    assert transfers(mock) == (0, 1)
    assert [output.device_name() for output in binding.get_outputs()] == ["cpu", "mock"]
    assert_same([binding.get_outputs()[0].numpy(), target.numpy()], [-X, abs(X)])


def test_a_value_crosses_once_for_all_the_pieces_that_read_it(mock):
    model = parse("(float[n,3] x) => (y) { a = Exp(x) b = Sin(a) c = Add(a, b) y = Sub(c, x) }")
    assert_same(on_mock(model, "Exp Add Sub").run(None, {"x": X}), plain(model, {"x": X}))
    assert transfers(mock) == (2, 2)  # x and b go up; a and y come down


def test_an_input_that_is_an_output_is_copied():
    compiled = on_mock(parse("(float[n,3] x) => (y) { y = Identity(x) }"), "")
    value, binding = OrtValue.ortvalue_from_numpy(X, "mock"), bound(compiled, {"y": "mock"})
    binding.bind_ortvalue_input("x", value)
    compiled.run_with_iobinding(binding)
    value.update_inplace(-X)
    assert_same(binding.copy_outputs_to_cpu(), [X])


def test_values_on_a_device_may_decide_shapes_and_pass_through_regions():
    model = parse(
        """(float[n,3] x, int64[2] shape) => (y, z) {
            a = Reshape(x, shape)  y = Neg(a)  found = NonZero(y)  b = Cast<to = 1>(found)  z = MatMul(y, b)
        }"""
    )
    feeds = {"x": X, "shape": np.int64([3, 2])}
    compiled = on_mock(model, "Reshape Neg MatMul")
    binding = bound(compiled, {"y": "mock", "z": "cpu"}, **feeds)
    compiled.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), plain(model, feeds))


def test_any_session_takes_values_on_a_device():
    feeds = {"x": OrtValue.ortvalue_from_numpy(X, "mock")}
    for compiled in (session(MODEL), on_mock(MODEL, "Neg Abs")):
        assert_same(compiled.run(None, feeds), [-X, abs(X)])
        for wrong in (X.astype(np.float64), X.T):
            with pytest.raises(onnxjit.InvalidArgument, match="'x'"):
                compiled.run(None, {"x": OrtValue.ortvalue_from_numpy(wrong, "mock")})
