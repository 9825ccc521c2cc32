"""A model's own functions, and a survey of what inlining them would give."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto

from onnxjit import errors, limits
from onnxjit.graph.operator import OPERATORS
from onnxjit.model.protobuf import text
from onnxjit.model.upgrade import RETIRED


def domain_name(domain: str) -> str:
    return "" if domain == "ai.onnx" else text(domain)


def operator_name(domain: str, op_type: str) -> str:
    domain = domain_name(domain)
    return f"{domain}.{text(op_type)}" if domain else text(op_type)


def opset_versions(imports: Iterable[onnx.OperatorSetIdProto]) -> Mapping[str, int]:
    """Of a domain that is imported twice, the later import counts."""
    return {domain_name(entry.domain): entry.version for entry in imports}


@dataclass
class Functions:
    by_name: dict[tuple[str, str], FunctionProto]

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Functions":
        return cls({(operator_name(f.domain, f.name), f.overload): f for f in model.functions})

    def called_by(self, node: NodeProto) -> FunctionProto | None:
        if not self.by_name:
            return None
        return self.by_name.get((operator_name(node.domain, node.op_type), node.overload))


@dataclass
class _Survey:
    functions: Functions
    missing: dict[str, None] = field(default_factory=dict)
    # Each function's size once inlined, or None while it is being counted.
    sizes: dict[tuple[str, str], int | None] = field(default_factory=dict)

    def count(self, nodes: Iterable[NodeProto], depth: int) -> int:
        check_depth(depth)
        total = 0
        for node in nodes:
            total += 1 + self._count_graphs(node.attribute, depth)
            name = operator_name(node.domain, node.op_type)
            if function := self.functions.called_by(node):
                total += self._count_function((name, node.overload), function, depth)
            elif not _is_known(name):
                self.missing[name] = None
        return total

    def _count_graphs(self, attributes: Iterable[AttributeProto], depth: int) -> int:
        return sum(self.count(attribute.g.node, depth + 1) for attribute in attributes if attribute.HasField("g"))

    def _count_function(self, key: tuple[str, str], function: FunctionProto, depth: int) -> int:
        if key not in self.sizes:
            self.sizes[key] = None
            self.sizes[key] = self.count(function.node, depth + 1) + self._count_graphs(function.attribute_proto, depth)
        size = self.sizes[key]
        if size is None:
            raise errors.InvalidGraph(f"the function {key[0]} is recursive")
        return size


def survey(graph: onnx.GraphProto, functions: Functions) -> None:
    """Refuse a model that is too large or needs unknown operators, in time linear in the file."""
    found = _Survey(functions)
    check_size(found.count(graph.node, 0))
    if found.missing:
        noun = "an operator" if len(found.missing) == 1 else "operators"
        raise errors.NotImplemented(f"it uses {noun} that onnxjit does not have: {', '.join(found.missing)}")


def check_depth(depth: int) -> None:
    if depth > limits.MAX_NESTING:
        raise errors.InvalidGraph(f"subgraphs and functions are nested deeper than the limit of {limits.MAX_NESTING}")


def check_size(nodes: int) -> None:
    if nodes > limits.MAX_NODES:
        raise errors.InvalidGraph(f"with its functions inlined, it is above the limit of {limits.MAX_NODES} nodes")


def _is_known(name: str) -> bool:
    # The compiler's own operators trust their attributes, so a file cannot name them.
    return name == "Constant" or name in RETIRED or (name in OPERATORS and not name.startswith("onnxjit."))
