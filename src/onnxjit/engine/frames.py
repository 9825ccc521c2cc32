"""Python's handles on the frames and sites of one workspace. `runtime/layout.py` has their words."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxjit.engine.heap import PINNED, Heap, Loan
from onnxjit.engine.program import Program, Variant
from onnxjit.runtime import layout
from onnxjit.runtime.memory import WORDS, address_of
from onnxjit.runtime.plan import Detail, Type

_NEXT_STEP = int(layout.Frame.NEXT_STEP)


class FrameHandle:
    """A plan's words."""

    def __init__(self, variant: Variant, heap: Heap, threads: int, depth: int) -> None:
        words = variant.executable.new_frame(threads, heap.arena(depth))
        self.variant, self.depth, self.address, self.words = variant, depth, address_of(words), words.data
        self._word = self.words.__getitem__
        self.sites: dict[int, SiteHandle] = {}
        self.loans: dict[int, Loan] = {}  # by slot
        for slot, constant in variant.constants:
            self.words[slot] = heap.lend(constant, PINNED)
            WORDS[(self.words[slot] >> 3) + layout.Descriptor.FIXED_AXES] = -1

    @property
    def last_step(self) -> int:
        return self.words[_NEXT_STEP] - 1

    @property
    def last_detail(self) -> Detail:
        return self.variant.plan.steps[self.last_step].detail

    def repeat_last_step(self) -> None:
        self.words[_NEXT_STEP] -= 1

    def shape(self, planned: Type) -> tuple[int, ...]:
        return tuple(map(self._word, planned.shape))


class SiteHandle:
    """The frames that one call may enter."""

    def __init__(self, words: memoryview, depth: int) -> None:
        self._words, self.depth = words, depth
        self.frames: dict[int, FrameHandle] = {}

    @property
    def latest(self) -> FrameHandle | None:
        return self.frames.get(self._words[layout.Site.LATEST])

    def add(self, frame: FrameHandle) -> None:
        if self.frames:
            next(reversed(self.frames.values())).words[layout.Frame.SIBLING] = frame.address
        else:
            self._words[layout.Site.FIRST] = frame.address
        self.frames[frame.address], self._words[layout.Site.LATEST] = frame, frame.address


class Root:
    """How Python itself calls a program."""

    def __init__(self, heap: Heap, program: Program, inputs: int) -> None:
        site = np.zeros(layout.Site.SIZE, np.int64)
        self.program, self.site, self.site_address = program, SiteHandle(site.data, 0), address_of(site)
        self.inputs = [heap.new(PINNED) for _ in range(inputs)]
        self.arguments = np.array(self.inputs, np.int64)
        self.results = np.zeros(0, np.int64)
        # Of the arrays that the inputs last described, so that another of the same kind needs only its address.
        self.types: list[Any] = [None] * inputs
        self.mark: object = None  # left by the offers of the latest run, to know their inputs' descriptors again
        self.entry: Callable[[Any], int] | None = None
