"""Asking a plugin about a graph of fixed shapes, compiling the graph, and running it."""

import graphlib
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_int
from typing import NamedTuple

import numpy as np

from onnxjit.errors import EPFail
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Graph, Node
from onnxjit.providers.plugin import abi
from onnxjit.providers.plugin.host import Call, Logger, Pairs
from onnxjit.providers.plugin.library import Device
from onnxjit.providers.plugin.views import Claims, GraphView, NodeView, Source

_CREATE_EP, _RELEASE_EP = 4, 5  # in OrtEpFactory
_GET_CAPABILITY, _COMPILE, _RELEASE_COMPILED, _GET_LAYOUT = 2, 3, 4, 5  # in OrtEp
_CREATE_STATE, _COMPUTE, _RELEASE_STATE = 1, 2, 3  # in OrtNodeComputeInfo
_CHANNELS_LAST = 1  # of OrtEpDataLayout

# Backends keep process-wide state that is not safe to set up or tear down from two threads.
_setting_up = threading.RLock()
_graph_numbers = itertools.count()
_abandoned: deque[list[Callable[[], object]]] = deque()


class _Group(NamedTuple):
    graph: GraphView
    node: NodeView
    compiled: int
    state: int


class Instance:
    """A plugin's provider object. Like onnxruntime's, each one serves a single graph."""

    def __init__(self, device: Device, options: Mapping[str, str]) -> None:
        self.name = device.ep_name
        prefix = f"ep.{self.name.lower()}."
        entries = {prefix + key: value for key, value in {**device.ep_options, **options}.items()}
        config, self._logger = Pairs.of(entries), Logger()
        self._groups: list[_Group] = []
        self._running = threading.Lock()
        hardware, metadata, made = (
            abi.words([device.offer.hardware]),
            abi.words([device.offer.metadata]),
            abi.words([0]),
        )
        with _setting_up:
            _release_abandoned()
            self._call(device.factory, _CREATE_EP, "did not start", hardware, metadata, 1, config, self._logger, made)
        self._ep: int = made[0]
        # The plugin may use these until it is released.
        lent = self._lent = list[object]([config, self._logger])
        self._releases: list[Callable[[], object]] = [
            lent.clear,
            lambda: abi.call(abi.method(device.factory, _RELEASE_EP), device.factory, made[0]),
        ]
        weakref.finalize(self, _abandon, self._releases)

    def _call(self, struct: int, position: int, failure: str, *arguments: object) -> None:
        abi.check(abi.call(abi.method(struct, position), struct, *arguments), f"{self.name} {failure}")

    def wants_channels_last(self) -> bool:
        layout = (c_int * 1)()
        if abi.method(self._ep, _GET_LAYOUT):
            self._call(self._ep, _GET_LAYOUT, "did not name its layout", layout)
        return layout[0] == _CHANNELS_LAST

    def declined(self, graph: Graph) -> dict[Node, str]:
        """The nodes that the plugin does not take, each with its own complaint if it made one."""
        source = Source(graph)
        return self._left_out(source, self._claims(source))

    def _claims(self, source: Source) -> list[list[Node]]:
        view, claims = GraphView(source, source.graph.nodes, f"graph{next(_graph_numbers)}"), Claims()
        self._lent.append(view)
        with _setting_up:
            self._call(self._ep, _GET_CAPABILITY, "did not say what it can run", view, claims)
        return claims.groups

    def _left_out(self, source: Source, groups: list[list[Node]]) -> dict[Node, str]:
        claimed = {node for group in groups for node in group}
        reasons = {}
        for node in source.graph.nodes:
            if node not in claimed:
                complaint = next((text for text in self._logger.complaints if source.name(node) in text), "")
                reason = f"the plugin declined {node.op.rpartition('.')[2]}"
                reasons[node] = f"{reason}: {' '.join(complaint.split())}" if complaint else reason
        return reasons

    def compile(self, graph: Graph) -> None:
        """Get ready to `run` the graph, all of which the plugin must take."""
        self._graph, source = graph, Source(graph)
        claims = self._claims(source)
        for node, reason in self._left_out(source, claims).items():
            raise EPFail(f"{self.name} cannot run {node.label}: {reason}")
        views = _in_order([GraphView(source, nodes, f"graph{next(_graph_numbers)}") for nodes in claims])
        fused = [view.as_one_node() for view in views]
        self._lent += fused
        ep, count, compiled = self._ep, len(views), abi.words([0] * len(views))
        with _setting_up:
            contexts = abi.words([0] * count)
            self._call(ep, _COMPILE, "did not compile", abi.words(views), abi.words(fused), count, compiled, contexts)
            self._releases.append(lambda: abi.call(abi.method(ep, _RELEASE_COMPILED), ep, compiled, count))
            self._groups = [self._start(*group) for group in zip(views, fused, compiled, strict=True)]

    def _start(self, view: GraphView, node: NodeView, compiled: int) -> _Group:
        state = abi.words([0])
        self._call(compiled, _CREATE_STATE, "did not load its compiled graph", node, state)
        self._releases.append(lambda: abi.call(abi.method(compiled, _RELEASE_STATE), compiled, state[0]))
        return _Group(view, node, compiled, state[0])

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        arrays = dict(zip(self._graph.inputs, inputs, strict=True))
        for group in self._groups:
            results = {view.value: np.empty(view.shape, view.dtype) for view in group.graph.outputs}
            call = Call([arrays[view.value] for view in group.graph.inputs], list(results.values()))
            with self._running:
                self._call(group.compiled, _COMPUTE, "failed to run", group.state, call)
            arrays.update(results)
        return [value.known() if value.is_constant else arrays[value] for value in self._graph.outputs]


def _in_order(views: list[GraphView]) -> list[GraphView]:
    makers = {output.value: view for view in views for output in view.outputs}
    needs = {view: [makers[read.value] for read in view.inputs if read.value in makers] for view in views}
    return list(graphlib.TopologicalSorter(needs).static_order())


def _abandon(releases: list[Callable[[], object]]) -> None:
    """The collector may run inside a callback, where calling the plugin again could deadlock. Then this waits."""
    _abandoned.append(releases)
    if not abi.is_inside_plugin() and _setting_up.acquire(blocking=False):
        try:
            _release_abandoned()
        finally:
            _setting_up.release()


def _release_abandoned() -> None:
    while _abandoned:
        for release in reversed(_abandoned.popleft()):
            release()
