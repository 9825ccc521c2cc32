"""Offering the caller's own buffers to runs, so that they write their outputs there.

A decoder binds dozens of buffers and changes two inputs between runs. So what is known of the buffers, and of the
inputs that are the same objects as last time, is kept from one run to the next.
"""

import bisect
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxjit.engine.frames import Root
from onnxjit.engine.heap import PINNED, Heap, describe, extent
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array
from onnxjit.runtime.layout import PYTHON_AND_ONE_SLOT, Descriptor, Run
from onnxjit.runtime.memory import WORDS, address_of

_REFERENCES, _OFFERS = int(Descriptor.REFERENCES), int(Run.OFFERS)


class Offers:
    """Those buffers that overlap nothing, or that are exactly one of the inputs. Generated code may still decline.

    It serves one run at a time, and none after one that fails. The arrays that it meets must keep their shapes.
    """

    def __init__(self, outputs: int, buffers: Mapping[int, Array]) -> None:
        usable = {position: buffer for position, buffer in buffers.items() if _is_usable(buffer)}
        # The descriptors belong to no heap, so that a workspace keeps nothing of the caller's between runs.
        self._words = np.zeros((len(usable), Descriptor.SIZE), np.int64)
        self._words[:, Descriptor.REFERENCES], self._words[:, Descriptor.IS_LENT] = PINNED, True
        self._positions = {address_of(words): position for words, position in zip(self._words, usable, strict=True)}
        self._buffers = {offer: usable[position] for offer, position in self._positions.items()}
        for offer, buffer in self._buffers.items():
            describe(offer, buffer.dtype, buffer.shape, address_of(buffer))
        self._extents = _disjoint({offer: extent(offer) for offer in self._buffers})
        self._in_order, self._stops = list(self._extents), [x.stop for x in self._extents.values()]
        self._table = np.zeros(outputs, np.int64)
        self._table_address = address_of(self._table)

        # Of the latest run.
        self._mark: object = None
        self._inputs: list[Any] = []
        self._changed: list[tuple[int, int]] = []
        self._overlapped: dict[int, tuple[range, list[int]]] = {}  # by input: its extent, and the offers in it
        self._overwritable: list[int] = []
        self._decide()

    def changed_inputs(self, heap: Heap, root: Root, inputs: Sequence[Any]) -> Iterable[tuple[int, int]]:
        """The positions and descriptors of the inputs that must be described. The others are lent again."""
        if root.mark is not None and root.mark is self._mark:
            heap.objects.update(zip(root.inputs, self._inputs, strict=True))
            self._changed = [*itertools.compress(enumerate(root.inputs), map(operator.is_not, inputs, self._inputs))]
        else:
            self._changed = [*enumerate(root.inputs)]
            self._overlapped.clear()
            self._decide()
        return self._changed

    def make(self, heap: Heap, root: Root) -> None:
        """Call this once the inputs are described."""
        must_decide = False
        for _, descriptor in self._changed:
            before, memory = self._overlapped.pop(descriptor, None), extent(descriptor)
            if offers := self._offers_in(memory):
                self._overlapped[descriptor] = memory, offers
            must_decide |= before != self._overlapped.get(descriptor)
        if must_decide:
            self._decide()
        self._inputs = [*map(heap.objects.__getitem__, root.inputs)]
        self._mark = root.mark = object()
        heap.objects.update(self._buffers)
        heap.run[_OFFERS] = self._table_address
        _set_references(self._overwritable, PYTHON_AND_ONE_SLOT)

    def spare(self, descriptor: int) -> None:
        """If this is an input, have nothing written over it."""
        if descriptor in self._overwritable:
            _set_references([descriptor], PINNED)

    def withdraw(self, heap: Heap, results: list[int]) -> list[Any]:
        """The run's outputs. One that was written to its buffer is that buffer."""
        buffers, pairs = self._buffers, zip(results, self._table.tolist(), strict=True)
        outputs = [buffers[offer] if result == offer else heap.take(result) for result, offer in pairs]
        heap.run[_OFFERS] = 0
        _set_references(self._overwritable, PINNED)
        for offer in buffers:
            del heap.objects[offer]
        return outputs

    def _offers_in(self, memory: range) -> list[int]:
        offers = []
        for index in range(bisect.bisect_right(self._stops, memory.start), len(self._stops)):
            offer = self._in_order[index]
            if not memory or self._extents[offer].start >= memory.stop:
                break
            offers.append(offer)
        return offers

    def _decide(self) -> None:
        readers: dict[int, list[int]] = {offer: [] for offer in self._extents}
        for descriptor, (_, offers) in self._overlapped.items():
            for offer in offers:
                readers[offer].append(descriptor)
        self._overwritable = []
        for offer, inputs in readers.items():
            is_input = len(inputs) == 1 and self._overlapped[inputs[0]][0] == self._extents[offer]
            if is_input:
                self._overwritable.append(inputs[0])
            WORDS[(offer >> 3) + Descriptor.INPUT] = inputs[0] if is_input else 0
            self._table[self._positions[offer]] = offer if is_input or not inputs else 0


def _is_usable(buffer: Array) -> bool:
    is_plain = buffer.dtype.isnative and buffer.dtype != dtypes.STRING
    return is_plain and buffer.size > 0 and buffer.flags.c_contiguous and buffer.flags.writeable


def _set_references(descriptors: Iterable[int], count: int) -> None:
    for descriptor in descriptors:
        WORDS[(descriptor >> 3) + _REFERENCES] = count


def _disjoint(extents: Mapping[int, range]) -> dict[int, range]:
    """Those that overlap no other, by rising address."""
    ordered = sorted(extents.items(), key=lambda item: item[1].start)
    disjoint, reached = {}, 0
    for (offer, memory), following in itertools.zip_longest(ordered, ordered[1:]):
        if reached <= memory.start and (following is None or memory.stop <= following[1].start):
            disjoint[offer] = memory
        reached = max(reached, memory.stop)
    return disjoint
