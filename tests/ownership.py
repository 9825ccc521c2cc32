"""Checking who holds what memory after a run."""

import numpy as np

from onnxjit.engine.heap import PINNED
from onnxjit.runtime.layout import Descriptor, Run
from onnxjit.runtime.memory import WORDS


def assert_outputs_are_apart(outputs, inputs):
    seen = _arrays(inputs)
    for output in _arrays(outputs):
        assert not any(np.may_share_memory(output, other) for other in seen), "an output shares its memory"
        seen.append(output)


def _arrays(values):
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if isinstance(item, np.ndarray)]


def assert_no_descriptor_is_lost(session):
    """Every descriptor is pinned or free, and only those that are pinned hold an object."""
    workspaces = list(session._engine._idle)
    while workspaces:
        workspace = workspaces.pop()
        workspaces += filter(None, [workspace._inner])
        every = _linked(workspace.heap.run[Run.ALL], Descriptor.NEXT_OF_ALL)
        pinned = {descriptor for descriptor in every if _word(descriptor, Descriptor.REFERENCES) > PINNED // 2}
        assert _linked(workspace.heap.run[Run.FREE_LIST], Descriptor.NEXT) == every - pinned, "a descriptor is lost"
        assert workspace.heap.objects.keys() <= pinned, "a free descriptor holds an object"


def _linked(descriptor, link):
    members = set()
    while descriptor:
        assert descriptor not in members, "a descriptor was released twice"
        members.add(descriptor)
        descriptor = _word(descriptor, link)
    return members


def _word(descriptor, index):
    return WORDS[descriptor // 8 + index]
