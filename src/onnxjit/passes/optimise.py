"""Applying the rewrites to a typed graph."""

import functools
import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace

from onnxjit import passes
from onnxjit.graph.builder import DIMS, take
from onnxjit.graph.dims import concrete, same_shape, structure
from onnxjit.graph.ir import Graph, Node, Value
from onnxjit.graph.operator import OPERATORS
from onnxjit.passes.rule import RULES, Rewrite, Rewriter, Rule
from onnxjit.passes.subexpressions import expression_key

FOLD_CONSTANTS = "fold_constants"
MERGE_COMMON_SUBEXPRESSIONS = "merge_common_subexpressions"
REMOVE_DEAD_NODES = "remove_dead_nodes"

# Real models converge well within both bounds, which keep the time linear whatever the rules do.
_MAX_SWEEPS = 8
_MAX_REWRITES_PER_NODE = 32


def rule_names() -> list[str]:
    """Everything that can be switched off."""
    return [FOLD_CONSTANTS, MERGE_COMMON_SUBEXPRESSIONS, REMOVE_DEAD_NODES, *(rule.name for rule in _rules())]


def optimise(graph: Graph, disabled: Collection[str] = ()) -> Graph:
    """A simpler graph with the same inputs and results. It takes over the nodes of `graph`, which is then spent."""
    optimiser = _Optimiser(graph, disabled)
    for _ in range(_MAX_SWEEPS):
        if not optimiser.sweep():
            break
    return replace(graph, nodes=optimiser.nodes, outputs=[optimiser.current(value) for value in graph.outputs])


@functools.cache
def _rules() -> list[Rule]:
    for module in pkgutil.iter_modules(passes.__path__):
        importlib.import_module(f"{passes.__name__}.{module.name}")
    # Sorted, so that the order does not depend on which module was imported first.
    return sorted(RULES, key=lambda rule: rule.rewrite.__module__)


class _Optimiser:
    def __init__(self, graph: Graph, disabled: Collection[str]) -> None:
        self.nodes = list(graph.nodes)
        self.disabled = disabled
        self.rewriter = Rewriter(fold=FOLD_CONSTANTS not in disabled)
        self.rewrites: dict[str, list[Rewrite]] = defaultdict(list)
        for rule in _rules():
            for op in rule.ops if rule.name not in disabled else ():
                self.rewrites[op].append(rule.rewrite)
        self.rewrites_left = _MAX_REWRITES_PER_NODE * len(self.nodes)
        self.replacements: dict[Value, Value] = {}
        self.expressions: dict[Hashable, Node] = {}
        # Nodes that nothing reads. Their own readings are not counted.
        self.dead: set[Node] = set()
        self.rewriter.use_counts.update(graph.outputs)
        self._count_uses(self.nodes)

    def current(self, value: Value) -> Value:
        """What stands for `value` now."""
        while value in self.replacements:
            value = self.replacements[value]
        return value

    def sweep(self) -> bool:
        """Visit each node in order, and those that replace it straight away. Tells whether anything changed."""
        rewrites_before = self.rewrites_left
        self.expressions.clear()
        pending, kept = self.nodes[::-1], []
        while pending:
            node = pending.pop()
            node.inputs = [value and self.current(value) for value in node.inputs]
            node.captures = [self.current(value) for value in node.captures]
            if self._rewrite(node):
                pending += reversed(self.rewriter.nodes)
            else:
                kept.append(node)
        self.nodes = [node for node in kept if node not in self.dead or REMOVE_DEAD_NODES in self.disabled]
        return self.rewrites_left < rewrites_before

    def _rewrite(self, node: Node) -> bool:
        if node in self.dead or not self.rewrites_left or not _is_typed_and_pure(node):
            return False
        self.rewriter.label = node.label
        for rewrite in (_fold, *self.rewrites[node.op], self._merge):
            self.rewriter.nodes = []
            result = rewrite(self.rewriter, node)
            if result is None:
                continue
            results = take(result, len(node.outputs))
            if all(map(_can_replace, node.outputs, results)):
                self._replace(node, results)
                return True
        return False

    def _merge(self, _: Rewriter, node: Node) -> tuple[Value, ...] | None:
        if MERGE_COMMON_SUBEXPRESSIONS in self.disabled:
            return None
        key = node.output.dtype, expression_key(node)
        earlier = self.expressions.get(key)
        if earlier and earlier not in self.dead:
            return tuple(earlier.outputs)
        self.expressions[key] = node
        return None

    def _replace(self, node: Node, results: Sequence[Value]) -> None:
        self.rewrites_left -= 1
        use_counts, added = self.rewriter.use_counts, self.rewriter.nodes
        for old, new in zip(node.outputs, results, strict=True):
            self.replacements[old] = new
            use_counts[new] += use_counts.pop(old, 0)
            _inherit(new, old)
        self._count_uses(added)
        self._release([node])

    def _count_uses(self, nodes: Sequence[Node]) -> None:
        self.rewriter.use_counts.update(value for node in nodes for value in node.reads())
        self._release(nodes)

    def _release(self, candidates: Iterable[Node]) -> None:
        """Mark those that nothing reads as dead, and then whatever only they read."""
        use_counts, pending = self.rewriter.use_counts, list(candidates)
        while pending:
            node = pending.pop()
            if node in self.dead or any(use_counts[output] for output in node.outputs):
                continue
            self.dead.add(node)
            for value in node.reads():
                use_counts[value] -= 1
                if value.producer and not value.is_constant:
                    pending.append(value.producer)


def _is_typed_and_pure(node: Node) -> bool:
    return node.output.type is not None and (node.op == DIMS or OPERATORS[node.op].pure)


def _fold(b: Rewriter, node: Node) -> tuple[Value, ...] | None:
    """Replace a node whose results have become known since it was built."""
    if not b.fold:
        return None
    output = node.output
    if len(node.outputs) == 1 and output.contents is not None:
        if output.contents.dtype == output.dtype:
            return (b.constant(output.contents),)
        return None if node.op == DIMS else (b.dims(output.contents, output.dtype),)
    if node.op == DIMS or not OPERATORS[node.op].foldable or not all(value.is_constant for value in node.reads()):
        return None
    results = b.emit(node.op, node.inputs, node.attributes, len(node.outputs))
    return tuple(results) if all(value.is_constant for value in results) else None


def _can_replace(old: Value, new: Value) -> bool:
    """Shapes that are equal for the concrete inputs may still be spelt differently, and then the old one stays."""
    if old.dtype == new.dtype and list(map(structure, old.shape)) == list(map(structure, new.shape)):
        return True
    sizes_agree = list(map(concrete, old.shape)) == list(map(concrete, new.shape))
    assert old.dtype == new.dtype and sizes_agree, f"{old.producer} was rewritten to {new}"
    return same_shape(old.shape, new.shape)


def _inherit(new: Value, old: Value) -> None:
    """Keep the name, and the contents of a shape operand."""
    if new.is_constant:
        return
    new.name = new.name or old.name
    if new.contents is None:
        new.contents = old.contents
        new.derive = new.derive or old.derive
