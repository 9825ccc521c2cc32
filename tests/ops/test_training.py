import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import assert_same, plain, single_node


@pytest.mark.parametrize("step", [0, 3])
@pytest.mark.parametrize(
    ("op", "kinds", "attributes"),
    [
        ("Adagrad", 3, {"decay_factor": 0.1}),
        ("Adam", 4, {"norm_coefficient_post": 0.01}),
        ("Momentum", 3, {"alpha": 0.9, "beta": 0.5, "mode": "standard"}),
        ("Momentum", 3, {"alpha": 0.9, "beta": 0.5, "mode": "nesterov"}),
    ],
)
def test_a_step_on_two_weights(op, kinds, attributes, step):
    random = np.random.default_rng(0)
    feeds = {"rate": np.array(0.1, np.float32), "step": np.array(step)}
    feeds |= {f"t{index}": random.random(2 + index % 2, np.float32) for index in range(2 * kinds)}
    model = single_node(f"ai.onnx.preview.training.{op}", feeds, 2 * (kinds - 1), norm_coefficient=0.1, **attributes)
    expected = [result.astype(np.float32) for result in ReferenceEvaluator(model).run(None, feeds)]
    assert_same(plain(model, feeds), expected)
