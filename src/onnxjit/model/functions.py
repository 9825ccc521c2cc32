"""A model's own functions, and a survey of what inlining them would give."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from onnxjit import errors, limits
from onnxjit.graph.operator import OPERATORS
from onnxjit.model.official import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto
from onnxjit.model.protobuf import text
from onnxjit.model.upgrade import is_retired


def domain_name(domain: str) -> str:
    return "" if domain == "ai.onnx" else text(domain)


def operator_name(domain: str, op_type: str) -> str:
    domain = domain_name(domain)
    return f"{domain}.{text(op_type)}" if domain else text(op_type)


def opset_versions(imports: Iterable[OperatorSetIdProto]) -> Mapping[str, int]:
    """Of a domain that is imported twice, the later import counts."""
    return {domain_name(entry.domain): entry.version for entry in imports}


@dataclass
class Functions:
    by_name: dict[tuple[str, str], FunctionProto]

    @classmethod
    def of(cls, model: ModelProto) -> "Functions":
        return cls({(operator_name(f.domain, f.name), f.overload): f for f in model.functions})

    def called_by(self, node: NodeProto) -> FunctionProto | None:
        if not self.by_name:
            return None
        return self.by_name.get((operator_name(node.domain, node.op_type), node.overload))


@dataclass(frozen=True)
class _Size:
    nodes: int = 0
    # Uses of a graph that is passed to the enclosing function. Each is one more copy of that graph.
    slots: int = 0

    def __add__(self, other: "_Size") -> "_Size":
        return _Size(self.nodes + other.nodes, self.slots + other.slots)

    def filled(self, argument: "_Size") -> "_Size":
        return _Size(self.nodes + self.slots * argument.nodes, self.slots * argument.slots)


@dataclass
class _Survey:
    functions: Functions
    foreign: Container[str]
    missing: dict[str, None] = field(default_factory=dict)
    # The size of each function and of its default graphs, or None while they are being measured.
    sizes: dict[tuple[str, str], tuple[_Size, _Size] | None] = field(default_factory=dict)

    def measure(self, nodes: Sequence[NodeProto], depth: int) -> _Size:
        check_depth(depth)
        total = _Size(len(nodes))
        for node in nodes:
            graphs = self._measure_graphs(node.attribute, depth)
            name = operator_name(node.domain, node.op_type)
            if function := self.functions.called_by(node):
                body, defaults = self._measure_function((name, node.overload), function, depth)
                graphs = body.filled(graphs + defaults)
            elif not _is_known(name) and name not in self.foreign:
                self.missing[name] = None
            total += graphs
        return total

    def _measure_graphs(self, attributes: Iterable[AttributeProto], depth: int) -> _Size:
        total = _Size()
        for attribute in attributes:
            if attribute.HasField("g"):
                total += self.measure(attribute.g.node, depth + 1)
            elif attribute.type == AttributeProto.GRAPH:
                total += _Size(slots=1)
        return total

    def _measure_function(self, key: tuple[str, str], function: FunctionProto, depth: int) -> tuple[_Size, _Size]:
        if key not in self.sizes:
            self.sizes[key] = None
            defaults = self._measure_graphs(function.attribute_proto, depth)
            self.sizes[key] = self.measure(function.node, depth + 1), defaults
        sizes = self.sizes[key]
        if sizes is None:
            raise errors.InvalidGraph(f"the function {key[0]} is recursive")
        check_size(sizes[0].nodes)
        return sizes


def survey(graph: GraphProto, functions: Functions, foreign: Container[str]) -> None:
    """Refuse a model that is too large or needs unknown operators, in time linear in the file."""
    found = _Survey(functions, foreign)
    check_size(found.measure(graph.node, 0).nodes)
    if found.missing:
        noun = "an operator" if len(found.missing) == 1 else "operators"
        kind = errors.NotImplemented if all("." in name for name in found.missing) else errors.UnknownStandardOperator
        raise kind(f"it uses {noun} that onnxjit does not have: {', '.join(found.missing)}")


def check_depth(depth: int) -> None:
    if depth > limits.MAX_NESTING:
        raise errors.InvalidGraph(f"subgraphs and functions are nested deeper than the limit of {limits.MAX_NESTING}")


def check_size(nodes: int) -> None:
    if nodes > limits.MAX_NODES:
        raise errors.InvalidGraph(f"with its functions inlined, it is above the limit of {limits.MAX_NODES} nodes")


def _is_known(name: str) -> bool:
    # The compiler's own operators trust their attributes, so a file cannot name them.
    return name == "Constant" or is_retired(name) or (name in OPERATORS and not name.startswith("onnxjit."))
