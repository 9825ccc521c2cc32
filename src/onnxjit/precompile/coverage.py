"""Which inputs a program's plans serve, in words. The plans themselves are asked, size by size."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxjit.engine.heap import Heap
from onnxjit.engine.program import Program
from onnxjit.engine.workspace import Workspace
from onnxjit.errors import Error
from onnxjit.model.manifest import Port
from onnxjit.precompile.detours import Leash, resized
from onnxjit.runtime.layout import Descriptor
from onnxjit.runtime.memory import WORDS, address_of

# A binder answers in microseconds, so it is asked about every small size, and then about powers of two.
_EVERY_SIZE_UP_TO, _LARGEST_POWER = 4096, 17
_MAX_RANGES_SHOWN = 4
_ENDLESS = 1 << 62


class _Dim(NamedTuple):
    name: str
    size: int  # in the example
    axes: tuple[tuple[int, int], ...]  # each input and axis that has it


_Serves = Callable[[Mapping[_Dim, int]], bool]


class Sizes(NamedTuple):
    """Those that one dim may have."""

    name: str
    ranges: list[range]  # the last may be without end

    def includes(self, other: "Sizes") -> bool:
        return self.name == other.name and all(any(_is_within(x, y) for y in self.ranges) for x in other.ranges)

    def __str__(self) -> str:
        if self.ranges in ([range(1, _ENDLESS)], [range(_ENDLESS)]):
            return f"any {self.name}"
        further = " and some others" if len(self.ranges) > _MAX_RANGES_SHOWN else ""
        return f"{self.name} {' or '.join(map(_in_words, self.ranges[:_MAX_RANGES_SHOWN]))}{further}"


def served_sizes(
    program: Program, inputs: Sequence[Any], ports: Sequence[Port], threads: int, *, by_running: bool
) -> list[Sizes]:
    """For each open dim, around an example. The program must refuse to compile.

    A binder speaks only for the first region. If there are more, the model is run instead, on a few sizes.
    """
    serves: _Serves = _runs(program, inputs, threads) if by_running else _Binding(program, inputs)
    found, samples = [], dict[_Dim, set[int]]()
    for dim in _tied(_open_dims(inputs, ports), serves):
        # A size counts only if it is served along with the earlier dims' least sizes too, which have code of their own.
        others = [dict(zip(samples, sizes, strict=True)) for sizes in _combinations(samples)]
        tried = _few_sizes(dim.size) if by_running else _many_sizes(dim.size)
        served = [size for size in tried if all(serves(sizes | {dim: size}) for sizes in others)]
        if not served:  # even the example's own size does not go with those
            return [Sizes(x.name, [range(x.size, x.size + 1)]) for x in _open_dims(inputs, ports)]
        samples[dim] = {*served[:2], dim.size}
        found.append(Sizes(dim.name, _ranges(served, tried)))
    return found


def summary(examples: Sequence[list[Sizes]]) -> list[str]:
    """Lines such as "any batch, length 2 to 512", without those that another includes."""

    def includes(wider: list[Sizes], narrower: list[Sizes]) -> bool:
        return len(wider) == len(narrower) and all(map(Sizes.includes, wider, narrower))

    kept: list[list[Sizes]] = []
    for example in examples:
        if not any(includes(other, example) for other in kept):
            kept = [*(other for other in kept if not includes(example, other)), example]
    return [", ".join(map(str, sizes)) or "inputs of the examples' shapes" for sizes in kept]


def _combinations(samples: Mapping[_Dim, set[int]]) -> list[tuple[int, ...]]:
    """The example's sizes, the least of all, and each dim changed by itself."""
    usual = [dim.size for dim in samples]
    changed = [(*usual[:n], size, *usual[n + 1 :]) for n, sizes in enumerate(samples.values()) for size in sizes]
    return list({tuple(usual), tuple(map(min, samples.values())), *changed})


def _open_dims(inputs: Sequence[Any], ports: Sequence[Port]) -> list[_Dim]:
    """Axes are one dim if they have one size, and the same name or, having none, the same position."""
    groups: dict[tuple[str | int, int], list[tuple[int, int]]] = {}
    for position, (value, port) in enumerate(zip(inputs, ports, strict=False)):
        if isinstance(value, np.ndarray):
            stated = port.shape if port.shape and len(port.shape) == value.ndim else [None] * value.ndim
            for axis, (dim, size) in enumerate(zip(stated, value.shape, strict=True)):
                if not isinstance(dim, int):
                    groups.setdefault((dim or axis, size), []).append((position, axis))
    return [
        _Dim(name if isinstance(name, str) else f"{ports[axes[0][0]].name}[{name}]", size, tuple(axes))
        for (name, size), axes in groups.items()
    ]


def _tied(dims: Sequence[_Dim], serves: _Serves) -> list[_Dim]:
    """Equal dims become one if they can change together, but not apart."""
    tied = []
    for size in dict.fromkeys(dim.size for dim in dims):
        equal = [dim for dim in dims if dim.size == size]
        stuck = [dim for dim in equal if not serves({dim: 2 * size})]
        if len(stuck) > 1 and serves(dict.fromkeys(stuck, 2 * size)):
            axes = tuple(axis for dim in stuck for axis in dim.axes)
            equal = [_Dim(" = ".join(dim.name for dim in stuck), size, axes), *(x for x in equal if x not in stuck)]
        tied += equal
    return sorted(tied, key=lambda dim: dim.axes)


def _few_sizes(size: int) -> list[int]:
    return sorted({1, 2, 3, min(size, 6), min(size, 17), size - 1, size + 1, 2 * size, 2 * size + 5} - {-1, 0} | {size})


def _many_sizes(size: int) -> list[int]:
    return sorted({*range(1, _EVERY_SIZE_UP_TO), *(1 << power for power in range(_LARGEST_POWER)), *_few_sizes(size)})


class _Binding:
    """Only shapes are changed. A binder reads elements only once it has found their number to be as planned."""

    def __init__(self, program: Program, inputs: Sequence[Any]) -> None:
        self._program, self._heap = program, Heap()
        self._descriptors = [self._heap.lend(value) for value in inputs]
        self._arguments = np.array(self._descriptors, np.int64)

    def __call__(self, sizes: Mapping[_Dim, int]) -> bool:
        self._describe(sizes)
        is_served = self._program.loaded(address_of(self._arguments)) is not None
        self._describe({dim: dim.size for dim in sizes})
        return is_served

    def _describe(self, sizes: Mapping[_Dim, int]) -> None:
        for dim, size in sizes.items():
            for position, axis in dim.axes:
                WORDS[(self._descriptors[position] >> 3) + Descriptor.SHAPE + axis] = size


def _runs(program: Program, inputs: Sequence[Any], threads: int) -> _Serves:
    honest = Leash()
    with contextlib.suppress(Error):  # random operators may take it another way than before
        Workspace(threads).run(program, inputs, honest)

    @functools.cache
    def runs(sizes: frozenset[tuple[_Dim, int]]) -> bool:
        changed = list(inputs)
        try:
            for dim, size in sizes:
                for position, axis in dim.axes:
                    changed[position] = resized(changed[position], axis, size)
            Workspace(threads).run(program, changed, honest.for_changed_run())
        except (Error, MemoryError):
            return False
        return True

    return lambda sizes: runs(frozenset((dim, size) for dim, size in sizes.items() if size != dim.size))


def _ranges(served: Sequence[int], tried: Sequence[int]) -> list[range]:
    """The sizes between two that are served are taken to be, and so are those beyond the largest that was tried."""
    if len(served) > _MAX_RANGES_SHOWN and (step := served[1] - served[0]) > 1:
        stepped = range(served[0], _ENDLESS, step)
        if served == [size for size in tried if size in stepped] and served[2] == stepped[2]:
            return [stepped]
    runs = [list(run) for is_served, run in itertools.groupby(tried, set(served).__contains__) if is_served]
    return [range(run[0], _ENDLESS if run[-1] == tried[-1] else run[-1] + 1) for run in runs]


def _is_within(inner: range, outer: range) -> bool:
    return inner[0] in outer and inner[-1] in outer and (len(inner) == 1 or inner.step % outer.step == 0)


def _in_words(sizes: range) -> str:
    if sizes.stop == _ENDLESS:
        return f"{sizes.start} or more" + (f" in steps of {sizes.step}" if sizes.step > 1 else "")
    return str(sizes.start) if len(sizes) == 1 else f"{sizes.start} to {sizes[-1]}"
