"""A provider whose backend is a vendor's runtime, which compiles whole graphs of fixed shapes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, cast

from onnxjit import forking
from onnxjit.errors import InvalidArgument
from onnxjit.graph.dims import Dim, concrete, product
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Graph, Node
from onnxjit.providers.interface import Buffer, Delegate, DelegateCall, DeviceArray, Provider, Step
from onnxjit.providers.plugin import piece, vetting
from onnxjit.providers.plugin.spelling import Spelling

KEPT_SHAPES = "max_compiled_shapes"
_DEFAULT_KEPT_SHAPES = "8"

Compiled = Callable[[Sequence[Array]], Sequence[Array]]


class Backend(Protocol):
    """It sees graphs as `Spelling` writes them."""

    identity: str
    limits: vetting.Limits
    channels_last: bool

    def declined(self, graph: Graph) -> Mapping[Node, str]: ...

    def compile(self, graph: Graph) -> Compiled: ...


class BackendProvider(Provider):
    # These would break up the DequantizeLinear, operator, QuantizeLinear groups that backends look for.
    disabled_rules = frozenset(
        {"multiply_integers", "convolve_integers", "multiply_by_packed_weights", "fold_small_dequantised_operand"}
        | {"pool_integers", "transpose_integers", "reshape_integers", "slice_integers"}
    )

    def __init__(self, start: Callable[[dict[str, str]], Backend], options: Mapping[str, str]) -> None:
        backend_options = dict(options)
        self.kept_shapes = positive(KEPT_SHAPES, backend_options.pop(KEPT_SHAPES, _DEFAULT_KEPT_SHAPES))
        self.backend = start(backend_options)
        self.identity = self.backend.identity

    def declined(self, graph: Graph) -> Mapping[Node, str]:
        reasons = vetting.unsafe(graph, self.backend.limits)
        # A backend judges a node by its neighbours too, so it is asked until it takes all that is left.
        while more := self._ask(graph, reasons):
            reasons.update(more)
        return reasons

    def _ask(self, graph: Graph, declined: Mapping[Node, str]) -> dict[Node, str]:
        nodes = [node for node in graph.nodes if node not in declined and not piece.is_settled(node)]
        inside, uses = set(nodes), graph.uses()
        inputs = dict.fromkeys(value for node in nodes for value in node.reads() if value.producer not in inside)
        outputs = [node.output for node in nodes if not inside.issuperset(uses.get(node.output, [None]))]
        description, dims = piece.describe(Graph(list(inputs), outputs, nodes))
        fixed = piece.instantiate(description, [*map(concrete, dims)])
        spelling = Spelling(fixed, channels_last=self.backend.channels_last)
        originals = dict(zip(fixed.nodes, nodes, strict=True))
        refusals = self.backend.declined(spelling.graph) if nodes else {}
        return {originals[origin]: reason for node, reason in refusals.items() for origin in spelling.origins[node]}

    def lower(self, graph: Graph, inputs: Sequence[Buffer]) -> tuple[list[Step], list[Buffer]]:
        for node in graph.nodes:
            vetting.settle_parameters(node)
        description, dims = piece.describe(graph)
        outputs = [Buffer(value.dtype, value.size, shape=value.shape) for value in graph.outputs]
        labels = list(dict.fromkeys(node.label for node in graph.nodes))
        work = sum(map(_multiply_adds, graph.nodes))
        kernel = self.name.removesuffix("ExecutionProvider").lower()
        return [DelegateCall(self.name, kernel, description, list(inputs), outputs, labels, dims, work)], outputs

    def load(self, attributes: dict[str, Any]) -> Delegate:
        compiled_for = functools.lru_cache(self.kept_shapes)(functools.partial(_compile, self.backend, attributes))

        def delegate(inputs: Sequence[Array | DeviceArray], dims: Sequence[int], keep: Sequence[bool]) -> Any:
            return compiled_for(tuple(dims))(cast(Sequence[Array], inputs))

        return delegate


@forking.postponed()
def _compile(backend: Backend, description: Mapping[str, Any], dims: Sequence[int]) -> Compiled:
    spelling = Spelling(piece.instantiate(description, dims), channels_last=backend.channels_last)
    graph, feeds = spelling.graph, spelling.feeds
    computed = [value for value in graph.outputs if not value.is_constant]
    run = backend.compile(Graph(graph.inputs, computed, graph.nodes)) if computed else lambda _: []
    constants = [value.constant for value in graph.outputs]

    def compiled(inputs: Sequence[Array]) -> list[Array]:
        results = iter(run([feed.taken_from(inputs) for feed in feeds]))
        return [next(results) if constant is None else constant.copy() for constant in constants]

    return compiled


def _multiply_adds(node: Node) -> Dim:
    if node.op == "MatMul":
        return node.output.size * node.input(0).shape[-1]
    if node.op in vetting.PRODUCTS:
        positions = node.output if node.op == "Conv" else node.input(0)
        return positions.size * product(node.input(1).shape[1:])
    return 0


def positive(option: str, text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise InvalidArgument(f"the option {option} must be a positive integer, not {text!r}")
    return int(text)
