"""DFT and STFT of a fixed length. Those that suit a matrix product have been expanded into one."""

from collections.abc import Sequence

import numpy as np

from onnxjit.compiler.cpu.kernels.fourier import Fourier, factors
from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops.heuristics import size_hint
from onnxjit.compiler.loops.lower.movement import padded
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim, fix, minimum, provably_at_most
from onnxjit.graph.ir import Node
from onnxjit.ops.signal import dft_geometry, roots_of_unity, stft_geometry

# An inverse of up to this many numbers stays NumPy's, whose rounding errors ONNX's own examples expect.
_TINY_INVERSE = 256


def _parts(x: Tensor) -> list[Tensor]:
    """The real and the imaginary one."""
    given = [x.narrowed(x.rank - 1, part, 1).split(x.shape[:-1]) for part in range(fix(x.shape[-1]))]
    return [*given, Tensor.filled(0, x.dtype, x.shape[:-1])][:2]


def _transformed(lowering: CpuLowering, parts: Sequence[Tensor], axis: int, bins: Dim) -> Tensor:
    """Along one axis, whose length has only small factors. The result has a last axis for its two parts."""
    shape, length = parts[0].shape, fix(parts[0].shape[axis])
    # The longest of the other axes gets the lanes.
    others = sorted((other for other in range(len(shape)) if other != axis), key=lambda other: size_hint(shape[other]))
    signals = [shape[other] for other in others]
    outer = max(len(signals), 1)
    arranged = tuple(part.transposed([*others, axis]).split([*(signals or [1]), length]) for part in parts)
    order = [*range(outer - 1), outer, outer + 1, outer - 1]
    result = lowering.allocate(parts[0].dtype, [*(signals or [1]), bins, 2], order)
    roots = lowering.table(roots_of_unity(length).view(np.float64).astype(result.dtype))
    lowering.add(Fourier(arranged, roots, result, tuple(factors(length) or ())))
    return result.split([*signals, bins, 2]).untransposed([*others, axis, len(shape)])


def _resized(lowering: CpuLowering, x: Tensor, axis: int, size: int) -> Tensor:
    """In memory, cut or filled out with zeros."""
    kept = minimum(x.shape[axis], size)
    padding = [(0, size - kept if other == axis else 0) for other in range(x.rank)]
    return lowering.stored(padded(lowering, x.narrowed(axis, 0, kept), padding, Tensor.filled(0, x.dtype)))


def _is_quick(length: Dim) -> bool:
    return isinstance(length, int) and factors(length) is not None


@lowers("DFT", fusible=False)
def dft(lowering: CpuLowering, node: Node) -> Tensor | None:
    inverse, onesided = node.attributes["inverse"], node.attributes["onesided"]
    axis, length, shape = dft_geometry(node.input(0), node.optional(1), node.optional(2), inverse, onesided)
    if not _is_quick(length) or (inverse and provably_at_most(node.output.size, _TINY_INVERSE)):
        return None
    x, length = lowering.read(node.input(0)).widened(), fix(length)
    if inverse and onesided:
        # The second half is the conjugate of the first, backwards.
        positions = Tensor.counting([length], 0)
        mirrored = lowering.stored(positions.apply("min", positions.size_like(length) - positions))
        real, imaginary = _parts(_resized(lowering, x, axis, length // 2 + 1).gathered(axis, mirrored))
        is_mirrored = Tensor.counting(real.shape, axis) >= length // 2 + 1
        parts = [real, is_mirrored.select(imaginary.apply("neg"), imaginary)]
    else:
        parts = _parts(_resized(lowering, x, axis, length))
    if not inverse:
        return _transformed(lowering, parts, axis, shape[axis]).rounded_to(node.output.dtype)
    # Swapping the parts before and after a transform reverses it.
    swapped = _transformed(lowering, parts[::-1], axis, length)
    return (swapped.narrowed(x.rank - 1, 1, shape[-1], step=-1) / length).rounded_to(node.output.dtype)


@lowers("STFT", fusible=False)
def stft(lowering: CpuLowering, node: Node) -> Tensor | None:
    signal, window = node.input(0), node.optional(2)
    step, length, shape = stft_geometry(signal, node.input(1), window, node.optional(3), node.attributes["onesided"])
    if not _is_quick(length):
        return None
    x = lowering.stored(lowering.read(signal).widened())
    parts = _parts(x if x.rank == 3 else x.split([*x.shape, 1]))
    frames = [part.reindexed([*shape[:2], length], [[(0, 1)], [(1, step)], [(1, 1)]]) for part in parts]
    if window is not None:
        weights = lowering.stored(lowering.read(window).widened()).broadcast(frames[0].shape)
        frames = [part if part.number == 0 else part * weights for part in frames]
    return _transformed(lowering, frames, 2, shape[2]).rounded_to(node.output.dtype)
