import numpy as np
import pytest
from api_models import TWO_OUTPUTS, X
from onnx import helper
from support import assert_same, parse

import onnxjit
from onnxjit import backend


@pytest.mark.parametrize("inputs", [X, [X], {"x": X}])
def test_outputs_are_found_by_position_and_by_name(inputs):
    outputs = backend.run_model(parse(TWO_OUTPUTS), inputs)
    assert_same(outputs, [-X, 2 * X])
    assert_same(outputs["doubled"], 2 * X)


def test_keywords_set_options():
    prepared = backend.prepare(parse(TWO_OUTPUTS), intra_op_num_threads=1, option_of_another_backend=True)
    assert prepared.session.get_session_options().intra_op_num_threads == 1


def test_run_node():
    clip = helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert_same(backend.run_node(clip, [X, np.float32(2)]), [np.minimum(X, 2)])
    unsqueeze = helper.make_node("Unsqueeze", ["x"], ["y"], axes=[0])
    assert_same(backend.run_node(unsqueeze, [X], opset_version=11), [X[None]])


def test_other_devices_and_extra_inputs_are_refused():
    assert not backend.supports_device("CUDA:0")
    with pytest.raises(onnxjit.InvalidArgument, match="CUDA"):
        backend.prepare(parse(TWO_OUTPUTS), "CUDA")
    with pytest.raises(onnxjit.InvalidArgument, match="2 values"):
        backend.run_model(parse(TWO_OUTPUTS), [X, X])
