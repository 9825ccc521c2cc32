import numpy as np
import pytest
from layer_support import check, check_one_plan, check_rejected, normal
from support import peer, single_node

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
OUTPUTS = {"RNN": 2, "GRU": 2, "LSTM": 3}


def operands(op, directions=1, steps=4, batch=3, lengths=None):
    rng, width = np.random.default_rng(0), GATES[op] * 5
    shapes = {"w": (width, 2), "r": (width, 5), "b": (2 * width,), "lengths": None, "h": (batch, 5)}
    if op == "LSTM":
        shapes |= {"c": (batch, 5), "p": (15,)}
    parameters = {name: shape and normal(rng, directions, *shape) / 2 for name, shape in shapes.items()}
    return {"x": normal(rng, steps, batch, 2)} | parameters | {"lengths": lengths and np.int32(lengths)}


@pytest.mark.parametrize("lengths", [None, [2, 4, 1], [3, 0, 1]])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("op", GATES)
def test_directions_and_lengths(op, direction, lengths):
    inputs = operands(op, 1 + (direction == "bidirectional"), lengths=lengths)
    check(op, inputs, outputs=OUTPUTS[op], hidden_size=5, direction=direction)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        *((op, {"clip": 0.4}) for op in GATES),
        ("LSTM", {"input_forget": 1}),
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"activations": ["HardSigmoid", "Softsign"]}),
        ("RNN", {"activations": ["Relu"]}),
        (
            "LSTM",
            {
                "activations": ["Sigmoid", "LeakyRelu", "ScaledTanh"],
                "activation_alpha": [0.3, 0.8],
                "activation_beta": [0.6],
            },
        ),
    ],
)
def test_attributes(op, attributes):
    check(op, operands(op), outputs=OUTPUTS[op], hidden_size=5, **attributes)


@pytest.mark.parametrize("op", GATES)
def test_batch_first_layout(op):
    inputs, options = operands(op, 2), {"outputs": OUTPUTS[op], "hidden_size": 5, "direction": "bidirectional"}
    y, *states = peer(single_node(op, inputs, **options), inputs)
    swapped = {name: array.swapaxes(0, 1) if name in ("x", "h", "c") else array for name, array in inputs.items()}
    check(op, swapped, layout=1, oracle=[y.transpose(2, 0, 1, 3), *(s.swapaxes(0, 1) for s in states)], **options)


def test_misfits_are_rejected():
    check_rejected("between 0 and", "GRU", operands("GRU", lengths=[1, 5, 1]))
    check_rejected("W must have", "LSTM", operands("LSTM"), direction="bidirectional")
    check_rejected("an activation", "RNN", operands("RNN"), activations=["Gelu"])


def test_new_sizes_share_a_plan():
    check_one_plan("LSTM", lambda steps, batch: operands("LSTM", 1, steps, batch), [(1, 1), (7, 3)], hidden_size=5)
