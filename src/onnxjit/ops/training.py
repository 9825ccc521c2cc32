"""One step of an optimiser.

After the rate and the step count, the inputs are all the weights, then all their gradients, then each kind of state.
The outputs are the new weights, and then each kind of new state.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from onnxjit.graph.dtypes import Array
from onnxjit.graph.operator import operator, require
from onnxjit.ops.common import item


def _update_all(
    update: Callable[..., tuple[Array, ...]], tensors: Sequence[Array], kinds: int, norm_coefficient: float
) -> tuple[Array, ...]:
    """Call `update` with each weight, its regularised gradient and its state."""
    count, extra = divmod(len(tensors), kinds)
    require(count and not extra, f"it needs {kinds} tensors for each weight, but has {len(tensors)}")
    updated = []
    for index in range(count):
        weight, gradient, *state = tensors[index::count]
        updated.append(update(weight, gradient + norm_coefficient * weight, *state))
    return tuple(tensor for kind in zip(*updated, strict=True) for tensor in kind)


@operator("ai.onnx.preview.training.Adagrad")
def adagrad(
    rate: Array,
    step: Array,
    *tensors: Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Array, ...]:
    decayed = item(rate, "rate") / (1 + item(step, "step") * decay_factor)

    def update(weight: Array, gradient: Array, squares: Array) -> tuple[Array, Array]:
        squares = squares + gradient * gradient
        return weight - decayed * gradient / (np.sqrt(squares) + epsilon), squares

    return _update_all(update, tensors, 3, norm_coefficient)


@operator("ai.onnx.preview.training.Adam")
def adam(
    rate: Array,
    step: Array,
    *tensors: Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Array, ...]:
    steps = item(step, "step")
    correction = math.sqrt(1 - beta**steps) / (1 - alpha**steps) if steps > 0 else 1
    corrected = item(rate, "rate") * correction

    def update(weight: Array, gradient: Array, mean: Array, squares: Array) -> tuple[Array, Array, Array]:
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        moved = weight - corrected * mean / (np.sqrt(squares) + epsilon)
        return (1 - norm_coefficient_post) * moved, mean, squares

    return _update_all(update, tensors, 4, norm_coefficient)


@operator("ai.onnx.preview.training.Momentum")
def momentum(
    rate: Array, step: Array, *tensors: Array, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Array, ...]:
    require(mode in ("standard", "nesterov"), f"there is no mode {mode!r}")
    gradient_share = beta if item(step, "step") > 0 else 1

    def update(weight: Array, gradient: Array, velocity: Array) -> tuple[Array, Array]:
        velocity = alpha * velocity + gradient_share * gradient
        direction = velocity if mode == "standard" else gradient + alpha * velocity
        return weight - item(rate, "rate") * direction, velocity

    return _update_all(update, tensors, 3, norm_coefficient)
