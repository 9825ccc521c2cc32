"""RNN, GRU and LSTM: three cells under one loop over time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType
from onnxjit.graph.operator import operator, require
from onnxjit.ops.common import Tensor, float_dtype, require_choice, require_rank, require_shape, widened

# Each function, with the defaults of the parameters that it takes: alpha, then beta.
_FUNCTIONS: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": (lambda x, alpha: np.where(x < 0, alpha * x, x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: np.where(x > alpha, x, 0), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "elu": (lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x), (1.0,)),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
}


class Activation(NamedTuple):
    name: str  # in lower case
    parameters: tuple[float, ...]

    def __call__(self, x: Array, clip: float | None = None) -> Array:
        return _FUNCTIONS[self.name][0](x if clip is None else np.clip(x, -clip, clip), *self.parameters)


class Cell(NamedTuple):
    gates: int
    states: int
    default_activations: tuple[str, ...]


CELLS = {
    "RNN": Cell(1, 1, ("tanh",)),
    "GRU": Cell(3, 1, ("sigmoid", "tanh")),
    "LSTM": Cell(4, 2, ("sigmoid", "tanh", "tanh")),
}


def cell_activations(
    cell: Cell,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[str] | None = None,
    direction: str = "forward",
    **_: Any,
) -> list[list[Activation]]:
    """The activations of each direction. Alphas and betas are handed out in order to those that take them."""
    require_choice("direction", direction, ("forward", "reverse", "bidirectional"))
    count, directions = len(cell.default_activations), 2 if direction == "bidirectional" else 1
    names = [name.lower() for name in activations or cell.default_activations * directions]
    # RNN's schema has two as its default, whatever the direction.
    require(len(names) in (count * directions, count * 2), f"there must be {count * directions} activations")
    supplies = iter(activation_alpha or ()), iter(activation_beta or ())
    found = []
    for name in names:
        require_choice("an activation", name, _FUNCTIONS)
        found.append(Activation(name, tuple(map(next, supplies, _FUNCTIONS[name][1]))))
    return [found[index * count : (index + 1) * count] for index in range(directions)]


def _types(
    cell: Cell,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    clip: float | None,
    hidden_size: int | None,
    layout: int,
    **attributes: Any,
) -> tuple[TensorType, ...]:
    dtype = float_dtype(x, w, r, bias, initial_h, initial_c, peepholes)
    directions = len(cell_activations(cell, **attributes))
    require(layout in (0, 1), "layout must be 0 or 1")
    require(clip is None or clip > 0, "clip must be positive")
    require_rank("X", x, 3)
    require_rank("R", r, 3)
    steps, batch = x.shape[layout], x.shape[1 - layout]
    hidden = r.shape[2] if hidden_size is None else hidden_size
    state = (batch, directions, hidden) if layout else (directions, batch, hidden)
    require_shape("W", w, (directions, cell.gates * hidden, x.shape[2]))
    require_shape("R", r, (directions, cell.gates * hidden, hidden))
    require_shape("B", bias, (directions, 2 * cell.gates * hidden))
    require_shape("sequence_lens", lengths, (batch,))
    require(lengths is None or lengths.dtype == dtypes.INT32, "sequence_lens must be int32")
    require_shape("initial_h", initial_h, state)
    require_shape("initial_c", initial_c, state)
    require_shape("P", peepholes, (directions, 3 * hidden))
    sequence = (batch, steps, directions, hidden) if layout else (steps, *state)
    return TensorType(dtype, sequence), *[TensorType(dtype, state)] * cell.states


class _Shared(NamedTuple):
    """The attributes that all three operators have."""

    activation_alpha: list[float] | None
    activation_beta: list[float] | None
    activations: list[str] | None
    clip: float | None
    direction: str
    hidden_size: int | None
    layout: int


class _Direction(NamedTuple):
    """What a step needs of one direction."""

    r: Array
    r_bias: Array
    peepholes: Array | None
    activations: list[Activation]


# From a direction, the input's share of the gates and the states, to the next states.
_Step = Callable[..., tuple[Array, ...]]


def _run(cell: Cell, step: _Step, operands: Sequence[Any], shared: _Shared) -> tuple[Array, ...]:
    attributes = shared._asdict()
    dtype = _types(cell, *operands, **attributes)[0].dtype
    padded: list[Any] = [None if a is None else widened(a) for a in operands] + [None] * (8 - len(operands))
    x, w, r, bias, lengths, *initial, peepholes = padded
    layout = shared.layout
    x = x.swapaxes(0, layout)
    (steps, batch, _), (directions, width, hidden) = x.shape, r.shape
    bias = np.zeros((directions, 2 * width), x.dtype) if bias is None else bias
    limits = np.full((batch, 1), steps) if lengths is None else lengths[:, None]
    require(np.all((limits >= 0) & (limits <= steps)), f"sequence_lens must lie between 0 and {steps}")
    y = np.zeros((steps, directions, batch, hidden), x.dtype)
    finals = np.zeros((cell.states, directions, batch, hidden), x.dtype)
    for final, given in zip(finals, initial, strict=False):
        if given is not None:
            # As in onnxruntime, a sequence of length zero ends in a state of zeros.
            final[...] = np.where(limits > 0, given.swapaxes(0, layout), 0)
    for index, activations in enumerate(cell_activations(cell, **attributes)):
        own_peepholes = None if peepholes is None else peepholes[index]
        direction = _Direction(r[index], bias[index, width:], own_peepholes, activations)
        projected = (x.reshape(steps * batch, x.shape[2]) @ w[index].T).reshape(steps, batch, width)
        projected += bias[index, :width]
        states = finals[:, index]
        for time in range(steps)[:: -1 if index or shared.direction == "reverse" else 1]:
            is_running = time < limits
            np.copyto(states, np.stack(step(direction, projected[time], *states)), where=is_running)
            np.copyto(y[time, index], states[0], where=is_running)
    results = (y.transpose(2, 0, 1, 3) if layout else y, *(final.swapaxes(0, layout) for final in finals))
    return tuple(result.astype(dtype, copy=False) for result in results)


@operator("RNN")
def rnn(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Array, ...]:
    def step(own: _Direction, projected: Array, h: Array) -> tuple[Array]:
        return (own.activations[0](projected + h @ own.r.T + own.r_bias, clip),)

    shared = _Shared(activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout)
    return _run(CELLS["RNN"], step, (x, w, r, bias, lengths, initial_h), shared)


@operator("GRU")
def gru(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Array, ...]:
    def step(own: _Direction, projected: Array, h: Array) -> tuple[Array]:
        gate, activate = own.activations
        cut = 2 * h.shape[1]
        update, reset = np.hsplit(gate(projected[:, :cut] + h @ own.r[:cut].T + own.r_bias[:cut], clip), 2)
        if linear_before_reset:
            recalled = reset * (h @ own.r[cut:].T + own.r_bias[cut:])
        else:
            recalled = (reset * h) @ own.r[cut:].T + own.r_bias[cut:]
        return ((1 - update) * activate(projected[:, cut:] + recalled, clip) + update * h,)

    shared = _Shared(activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout)
    return _run(CELLS["GRU"], step, (x, w, r, bias, lengths, initial_h), shared)


@operator("LSTM")
def lstm(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> tuple[Array, ...]:
    def step(own: _Direction, projected: Array, h: Array, c: Array) -> tuple[Array, Array]:
        gate, activate, expose = own.activations
        admit, emit, retain, candidate = np.hsplit(projected + h @ own.r.T + own.r_bias, 4)

        def opened(total: Array, peephole: int, memory: Array) -> Array:
            peeped = 0 if own.peepholes is None else np.split(own.peepholes, 3)[peephole] * memory
            return gate(total + peeped, clip)

        admit = opened(admit, 0, c)
        retain = 1 - admit if input_forget else opened(retain, 2, c)
        c = retain * c + admit * activate(candidate, clip)
        return opened(emit, 1, c) * expose(c), c

    shared = _Shared(activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout)
    return _run(CELLS["LSTM"], step, (x, w, r, bias, lengths, initial_h, initial_c, peepholes), shared)


for _operator in (rnn, gru, lstm):
    _operator.infer(functools.partial(_types, CELLS[_operator.name]))
