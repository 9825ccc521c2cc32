import ml_dtypes
import numpy as np
import pytest
from kernel_support import TILINGS, check_kernel
from support import session, single_node

from onnxjit.errors import Fail
from onnxjit.ops.recurrent import CELLS

WEIGHTS = ["w", "r", "b", "p"]


def operands(op, steps, batch, hidden, directions=2, dtype=np.float32, layout=0):
    """The weights depend on neither the steps nor the batch."""
    rng, width = np.random.default_rng(0), CELLS[op].gates * hidden
    state = (batch, directions, hidden) if layout else (directions, batch, hidden)
    shapes = {"w": (width, 7), "r": (width, hidden), "b": (2 * width,), "p": (3 * hidden,)}
    arrays = {name: rng.standard_normal((directions, *shape)) / (hidden + 7) ** 0.5 for name, shape in shapes.items()}
    shapes = {"x": (batch, steps, 7) if layout else (steps, batch, 7), "h": state, "c": state}
    arrays |= {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    feeds = {name: array.astype(dtype) for name, array in arrays.items()}
    feeds["lengths"] = np.int32((steps - np.arange(batch)) % (steps + 1))
    return {name: feeds[name] for name in ["x", "w", "r", "b", "lengths", "h", "c", "p"][: 8 if op == "LSTM" else 6]}


def check(op, *runs, constants=WEIGHTS, target=None, tolerance=2e-5, direction="bidirectional", **attributes):
    model = single_node(op, runs[0], 1 + CELLS[op].states, constants, direction=direction, **attributes)
    check_kernel("recurrent", model, *runs, target=target, tolerance=tolerance)


@pytest.mark.parametrize("target", TILINGS)
@pytest.mark.parametrize("op", CELLS)
def test_at_the_edges_of_tiles(op, target):
    sizes = [(4, 3), (1, 1), (5, 1), (3, 7), (2, 17), (0, 2), (2, 0)]
    check(op, *(operands(op, *size, hidden=67) for size in sizes), target=target)


@pytest.mark.parametrize("op", CELLS)
def test_weights_that_are_fed_and_the_batch_first(op):
    check(op, *(operands(op, 3, 2, hidden, layout=1) for hidden in (16, 1, 35)), constants=[], layout=1)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
@pytest.mark.parametrize("op", CELLS)
def test_without_the_optional_inputs(op, direction):
    feeds = operands(op, 5, 3, hidden=32, directions=1)
    check(op, {name: feeds[name] for name in "xwr"}, direction=direction)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("LSTM", {"clip": 0.4, "input_forget": 1}),
        ("GRU", {"clip": 0.4, "linear_before_reset": 1}),
        ("LSTM", {"activations": ["HardSigmoid", "Elu", "Softsign", "Sigmoid", "Softplus", "ScaledTanh"]}),
        ("GRU", {"activations": ["Sigmoid", "LeakyRelu", "Sigmoid", "Affine"], "activation_alpha": [0.3, 0.8]}),
        ("RNN", {"activations": ["Relu", "ThresholdedRelu"], "activation_alpha": [0.2]}),
    ],
)
def test_attributes(op, attributes):
    check(op, operands(op, 4, 3, hidden=9), **attributes)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float16, 1e-3), (ml_dtypes.bfloat16, 1e-2)])
def test_element_types(dtype, tolerance):
    check("LSTM", operands("LSTM", 4, 1, hidden=20, dtype=dtype), tolerance=tolerance)


@pytest.mark.parametrize("length", [-1, 5])
def test_a_length_out_of_range_names_the_node(length):
    feeds = operands("GRU", 4, 2, hidden=3) | {"lengths": np.int32([2, length])}
    with pytest.raises(Fail, match=r"GRU node .*sequence_lens"):
        session(single_node("GRU", feeds, direction="bidirectional")).run(None, feeds)


@pytest.mark.parametrize(("op", "hidden"), [("LSTM", 230), ("GRU", 270)])
def test_large_weights_are_shared_by_a_team(op, hidden):
    runs = [operands(op, steps, batch, hidden, directions=1) for steps, batch in [(40, 1), (7, 3), (2, 65)]]
    check(op, *runs, direction="reverse")


def test_a_bad_length_ends_the_whole_team():
    feeds = operands("LSTM", 3, 1, 230, directions=1) | {"lengths": np.int32([4])}
    compiled = session(single_node("LSTM", feeds, 3, WEIGHTS), threads=3)
    with pytest.raises(Fail, match="sequence_lens"):
        compiled.run(None, {port.name: feeds[port.name] for port in compiled.get_inputs()})
