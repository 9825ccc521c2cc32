"""Where static quantisation rounds: which nodes read integers, and which results are kept as integers."""

from collections import defaultdict
from collections.abc import Callable

from onnx import NodeProto

from onnxjit.quantization.registry import ANY_OPERATOR, ROLES, Kind, Role
from onnxjit.quantization.settings import Settings
from onnxjit.tools.editing import Scope
from onnxjit.tools.protos import input_of, name_set, operator_of
from onnxjit.tools.wide_values import masked_scores, shifted_boxes, squares


def role_of(node: NodeProto) -> Role:
    return ROLES.get(operator_of(node), ANY_OPERATOR)


class Placement:
    """`has_range` says whether calibration found a tensor to hold ordinary floats."""

    def __init__(self, scope: Scope, settings: Settings, has_range: Callable[[str], bool]) -> None:
        self.nodes: set[str] = set()  # the quantised ones, each by its first output
        self.results: set[str] = set()  # tensors that every node reads rounded
        self.grids: dict[str, str] = {}  # for each tensor that is rounded, the tensor whose range gives its grid
        self.clamps: dict[str, NodeProto] = {}  # for a result that is rounded only after a Relu or Clip, that node
        self._scope, self._settings, self._is_calibrated = scope, settings, has_range
        too_wide = masked_scores(scope) | shifted_boxes(scope)
        if settings.has_byte_activations:
            too_wide |= squares(scope)
        self._never_rounded = {"", *too_wide} - settings.overrides.keys()
        option = "OpTypesToExcludeOutputQuantization"
        self._with_float_results = name_set(option, settings.options.get(option))
        self._outputs = {info.name for info in scope.graph.output}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in scope.graph.node:
            for name in node.input:
                self._readers[name].append(node)
        for node in scope.graph.node:
            if settings.selects(node):
                self._place(node)
        # The model's outputs stay float unless they are asked for.
        asked = self._outputs if settings.options.get("QuantizeOutputs") else self._outputs & settings.overrides.keys()
        self.rounded_outputs = self.results & asked

    def _has_range(self, name: str) -> bool:
        return name in self.grids or (name not in self._never_rounded and self._is_calibrated(name))

    def _place(self, node: NodeProto) -> None:
        role = role_of(node)
        data = [name for name in node.input[role.data] if name]
        activations = [name for name in data if not self._scope.weight(name)]
        if not activations or not self._is_worthwhile(node, data, activations):
            return
        self.nodes.add(node.output[0])
        for name in filter(self._has_range, activations):
            self.grids.setdefault(name, name)
        if self._keeps_float_result(node):
            return
        for name in node.output if node.op_type == "Split" else node.output[:1]:
            if role.kind is Kind.MOVE and self._shares_grid(name, data[0]):
                self._round(name, like=self.grids[data[0]])
            elif (clamp := self._clamp_after(name)) is not None and self._has_range(clamp.output[0]):
                self.clamps[name] = clamp
                self._round(clamp.output[0], like=clamp.output[0])
            elif self._has_range(name):
                self._round(name, like=name)

    def _shares_grid(self, result: str, source: str) -> bool:
        overrides = self._settings.overrides
        return result not in overrides and not (source in overrides and overrides[source].convert)

    def _is_worthwhile(self, node: NodeProto, data: list[str], activations: list[str]) -> bool:
        kind, options = role_of(node).kind, self._settings.options
        if kind is Kind.PRODUCT:
            if node.op_type == "MatMul" and options.get("MatMulConstBOnly") and input_of(node, 1) in activations:
                return False
            return all(
                self._has_range(name) if name in activations else self._scope.float_weight(name) for name in data
            )
        follows = self.results.issuperset(data)
        if kind is Kind.MOVE:
            return follows or (bool(options.get("ForceQuantizeNoInputCheck")) and self._has_range(data[0]))
        if node.output[0] in self.results:  # a clamp that was joined to the node before it
            return False
        is_requested = node.op_type in self._settings.op_types and node.op_type not in ("Clip", "Relu")
        return (is_requested or (follows and kind is Kind.FOLLOWER)) and self._has_range(node.output[0])

    def _keeps_float_result(self, node: NodeProto) -> bool:
        # Integer matrix products can give floats directly, and what follows them is rarely quantised.
        settings = self._settings
        is_spared = node.op_type == "MatMul" and not (settings.op_types or settings.rounds_all_products)
        return (is_spared or node.op_type in self._with_float_results) and node.output[0] not in settings.overrides

    def _clamp_after(self, name: str) -> NodeProto | None:
        """Rounding after a Relu or Clip spends no codes on the values that it removes."""
        readers = self._readers[name]
        if len(readers) != 1 or name in self._outputs or name in self._settings.overrides:
            return None
        (reader,) = readers
        is_clamp = operator_of(reader) in ("Clip", "Relu") and reader.input[0] == name
        return reader if is_clamp and self._settings.selects(reader) else None

    def _round(self, name: str, like: str) -> None:
        self.results.add(name)
        self.grids[name] = like
