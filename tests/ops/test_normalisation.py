import numpy as np
import pytest
from layer_support import check, check_one_plan, check_rejected, normal, primitives, reference

SHAPE = (2, 6, 3, 4)


def operands(*parameter_shapes, shape=SHAPE):
    rng = np.random.default_rng(0)
    parameters = {f"p{index}": np.abs(normal(rng, *size)) + 0.1 for index, size in enumerate(parameter_shapes)}
    return {"x": normal(rng, *shape)} | parameters


CASES = [
    ("LayerNormalization", [(3, 4), (3, 4)], {"axis": 2, "outputs": 3}),
    ("RMSNormalization", [(4,)], {"epsilon": 0.1}),
    ("SimplifiedLayerNormalization", [(4,)], {"opset": 17}),
    ("InstanceNormalization", [(6,)] * 2, {}),
    ("GroupNormalization", [(6,)] * 2, {"num_groups": 2}),
    ("BatchNormalization", [(6,)] * 4, {}),
    ("BatchNormalization", [(6,)] * 4, {"training_mode": 1, "momentum": 0.7, "outputs": 3}),
    ("MeanVarianceNormalization", [], {"axes": [0, 3]}),
    ("LpNormalization", [], {"axis": 1, "p": 1}),
    ("LpNormalization", [], {}),
    ("LRN", [], {"size": 3, "alpha": 0.5}),
]


@pytest.mark.parametrize(("op", "parameters", "options"), CASES)
def test_against_onnxruntime(op, parameters, options):
    inputs = operands(*parameters)
    check(op, inputs, constants=list(inputs)[1:] if options.get("outputs") is None else (), **options)


@pytest.mark.parametrize(("op", "parameters", "options"), CASES)
def test_new_batch_sizes_share_a_plan(op, parameters, options):
    check_one_plan(op, lambda batch: operands(*parameters, shape=(batch, *SHAPE[1:])), [(1,), (5,)], **options)


def test_a_large_mean_does_not_cancel_the_variance():
    x = np.float32([[-1, 1, -1, 1]])
    check("LayerNormalization", {"x": x + 50000, "scale": np.ones(4, "f")}, oracle=[x])


def test_half_precision_squares_do_not_overflow():
    x = np.float16([[-1, 1]])
    check("RMSNormalization", {"x": x * 1000, "scale": np.ones(2, "e")}, oracle=[x])


def test_lp_normalization_of_zero_and_extreme_rows():
    check("LpNormalization", {"x": np.float32([[0, 0], [3e30, 4e30], [3e-30, 4e-30]])}, oracle=reference)


def test_stored_batch_statistics_fold_to_a_multiply_and_an_add():
    inputs = operands(*[(6,)] * 4)
    assert primitives("BatchNormalization", inputs, constants=list(inputs)[1:]) == ["Mul", "Add"]


def test_misfits_are_rejected():
    check_rejected("scale must broadcast", "LayerNormalization", operands((5,)))
    check_rejected("axis 4", "RMSNormalization", operands((4,)), axis=4)
    check_rejected("4 groups", "GroupNormalization", operands((6,), (6,)), num_groups=4)
    check_rejected("each parameter", "BatchNormalization", operands((6,), (6,), (1,), (6,)))
