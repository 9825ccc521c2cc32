"""The parts that the random operators are spelt with."""

import math

from onnxjit.compiler.cpu.kernels.scan import Scan
from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops.jobs import accumulator, assignment
from onnxjit.compiler.loops.lower.reductions import reduced
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64
from onnxjit.graph.ir import Node

# Each draw is compared with every class. For more draws than this, NumPy's binary search is quicker.
_MAX_DRAWS = 64


@lowers("onnxjit.RandomFractions")
def random_fractions(lowering: CpuLowering, node: Node) -> Tensor:
    shape = node.output.shape
    keys = lowering.read(node.input(0)).narrowed(0, node.attributes["part"], 1).split([])
    counters = Tensor.counting([node.output.size], 0).to(UINT64).split(shape)
    bits = counters.apply("threefry", keys.to(UINT64).broadcast(shape))
    if node.output.dtype == FLOAT32:
        return bits.to(UINT32).apply("shift_right", 8, 32).to(INT32).to(FLOAT32) * 2.0**-24
    return bits.apply("shift_right", 11, 64).to(INT64).to(FLOAT64) * 2.0**-53


@lowers("onnxjit.ChooseClasses", fusible=False)
def choose_classes(lowering: CpuLowering, node: Node) -> Tensor | None:
    logits, fractions = (lowering.stored(lowering.read(value)) for value in node.reads())
    (batch, classes), draws = logits.shape, fractions.shape[1]
    if draws > _MAX_DRAWS:
        return None
    logits = logits.to(FLOAT64)
    greatest = reduced(lowering, logits, "max", [1])
    failure = lowering.failure(node, "the greatest logit of each row must be finite")
    greatest = lowering.stored(greatest.checked((greatest.apply("abs") < math.inf).apply("not"), failure))
    weights = lowering.dense((logits - greatest.broadcast(logits.shape)).apply("exp"))
    sums = lowering.allocate(FLOAT64, logits.shape)
    lowering.add(Scan(assignment(sums, accumulator(sums)), weights, 1, "add", exclusive=False, reverse=False))
    marks = fractions * sums.narrowed(1, classes - 1, 1).broadcast(fractions.shape)
    shape = [batch, draws, classes]
    is_passed = marks.split([batch, draws, 1]).broadcast(shape) >= sums.split([batch, 1, classes]).broadcast(shape)
    return reduced(lowering, is_passed.to(INT64), "add", [2]).split(fractions.shape)
