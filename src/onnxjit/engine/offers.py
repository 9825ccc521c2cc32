"""Offering the caller's own buffers to a run, so that it writes its outputs there."""

from collections.abc import Mapping, Sequence

import numpy as np

from onnxjit.engine.heap import PINNED, Heap, extent
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array
from onnxjit.runtime.layout import Descriptor, Run
from onnxjit.runtime.memory import WORDS, address_of


class Offers:
    """Those buffers that overlap nothing, or that are exactly one of the inputs. Generated code may still decline."""

    def __init__(self, heap: Heap, inputs: Sequence[int], outputs: int, buffers: Mapping[int, Array]) -> None:
        self._heap = heap
        lent = {position: heap.lend(buffer, PINNED) for position, buffer in buffers.items() if _is_usable(buffer)}
        self._lent = list(lent.values())
        extents = {descriptor: extent(descriptor) for descriptor in (*inputs, *self._lent)}
        overlaps = _overlaps(extents)

        self.descriptors = np.zeros(outputs, np.int64)
        self._overwritable: list[int] = []
        for position, offer in lent.items():
            others = overlaps.get(offer, [])
            is_input = len(others) == 1 and others[0] in inputs and extents[others[0]] == extents[offer]
            if is_input:
                # Generated code writes over it only while nothing but the host and the writer refers to it.
                _set_references(others[0], 2)
                self._overwritable.append(others[0])
            if is_input or not others:
                WORDS[(offer >> 3) + Descriptor.IS_INPUT] = is_input
                self.descriptors[position] = offer
        heap.run[Run.OFFERS] = address_of(self.descriptors)

    def spare(self, descriptor: int) -> None:
        """If this is an input, have nothing written over it."""
        if descriptor in self._overwritable:
            _set_references(descriptor, PINNED)

    def withdraw(self) -> None:
        self._heap.run[Run.OFFERS] = 0
        for descriptor in self._overwritable:
            _set_references(descriptor, PINNED)
        for offer in self._lent:
            _set_references(offer, 1)
            self._heap.release(offer)


def _is_usable(buffer: Array) -> bool:
    return (
        buffer.flags.c_contiguous and buffer.flags.writeable and buffer.dtype.isnative and buffer.dtype != dtypes.STRING
    )


def _set_references(descriptor: int, count: int) -> None:
    WORDS[(descriptor >> 3) + Descriptor.REFERENCES] = count


def _overlaps(extents: Mapping[int, range]) -> dict[int, list[int]]:
    """For each that overlaps others, those others."""
    overlaps: dict[int, list[int]] = {}
    reaching: list[int] = []
    for descriptor in sorted(filter(extents.__getitem__, extents), key=lambda descriptor: extents[descriptor].start):
        reaching = [other for other in reaching if extents[other].stop > extents[descriptor].start]
        for other in reaching:
            overlaps.setdefault(other, []).append(descriptor)
            overlaps.setdefault(descriptor, []).append(other)
        reaching.append(descriptor)
    return overlaps
