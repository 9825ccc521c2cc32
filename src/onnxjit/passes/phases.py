"""The phase of a spectrum, as vocoders export it.

PyTorch spells `atan2(y, x)` as `atan(y / x)`, which for a negative `x` is moved by `Where(y > 0, +pi, -pi)`. That
gives -pi for `y == 0`, where atan2 itself gives +pi. The first bin of a real signal always has `y == 0`, and a
vocoder such as Kokoro, trained on +pi there, turns -pi into noise.

onnxruntime hides the mistake unless the frame's length is a power of two: at other lengths its transform leaves a
rounding error in that bin, whose sign selects +pi. So this is the one rewrite that changes a result on purpose.
"""

import math

from onnxjit.graph.dims import concrete
from onnxjit.graph.ir import Node, Value
from onnxjit.graph.operator import OPERATORS
from onnxjit.labels import Label
from onnxjit.passes.patterns import is_all, with_constant
from onnxjit.passes.rule import Rewriter, producer, rule

# Wide enough for pi as any float type holds it.
_PI_TOLERANCE = 0.01


@rule("Where")
def give_real_bins_the_phase_pi(b: Rewriter, node: Node) -> Value | None:
    """In the exported atan2 of an STFT, `y > 0` becomes `y >= 0`, unless the frame's length is a power of two."""
    is_positive = producer(node.input(0), "Greater")
    if not is_positive or not is_all(is_positive.input(1), 0):
        return None
    imaginary = is_positive.input(0)
    if not _is_atan_plus_pi(node.input(1), imaginary):
        return None
    length = _frame_length(imaginary)
    if length is None or length.bit_count() == 1:
        return None
    return b.Where(b.GreaterOrEqual(*is_positive.inputs), node.input(1), node.input(2))


def _is_atan_plus_pi(value: Value, numerator: Value) -> bool:
    addition = producer(value, "Add")
    match = addition and with_constant(addition)
    if not match:
        return False
    angle, offset = match
    atan = producer(angle, "Atan")
    ratio = atan and producer(atan.input(0), "Div")
    is_pi = offset.size == 1 and abs(float(offset.item()) - math.pi) < _PI_TOLERANCE
    return is_pi and ratio is not None and ratio.input(0) is numerator


def _frame_length(value: Value) -> int | None:
    """That of the STFT node whose elements `value` is picked from, if there is one."""
    while (node := value.producer) and node.op in OPERATORS:
        # A short STFT has been expanded by now. A model's own Conv has exact zeros on any runtime.
        if node.op == "Conv" and Label.of(node.label).op_type == "STFT":
            return concrete(node.input(1).shape[-1])
        if node.op == "STFT" and node.output.type:
            return _stated_length(node)
        if node.op != "Cast" and OPERATORS[node.op].moves != "first":
            break
        value = node.input(0)
    return None


def _stated_length(stft: Node) -> int | None:
    """None if it can change from run to run, since a rewrite adds no guard."""
    window, frame_length = stft.optional(2), stft.optional(3)
    length = stft.input(0).shape[1]
    if window:
        length = window.shape[0]
    elif frame_length:
        length = frame_length.ints()[0]
    return length if isinstance(length, int) else None
