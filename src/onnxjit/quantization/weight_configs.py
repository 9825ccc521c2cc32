"""The configurations of weight-only quantisation."""

import abc
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from onnxjit.errors import InvalidArgument
from onnxjit.quantization.blocks import Rounding
from onnxjit.quantization.quant_utils import QuantFormat
from onnxjit.tools.protos import Names

Axes = tuple[tuple[str, int], ...] | None

_BLOCK_SIZES = (16, 32, 64, 128, 256)  # those that onnxruntime's kernels take


def require_choice(name: str, given: object, supported: Collection[object]) -> None:
    if given not in supported:
        raise InvalidArgument(f"{name} = {given!r} is not supported; choose from {list(supported)}")


class WeightOnlyQuantConfig(abc.ABC):
    quant_format: QuantFormat
    op_types_to_quantize: Names
    quant_axes: Axes

    def rounding(self, given: Rounding, node: str, weight: str) -> Rounding:
        """For one node's weight. `given` is what the quantiser's own arguments ask for."""
        chosen = self._choose(given, node, weight)
        require_choice("bits", chosen.bits, (4, 8) if self.quant_format is QuantFormat.QDQ else (2, 4, 8))
        require_choice("block_size", chosen.block_size, _BLOCK_SIZES)
        return chosen

    @abc.abstractmethod
    def _choose(self, given: Rounding, node: str, weight: str) -> Rounding: ...


@dataclass
class DefaultWeightOnlyQuantConfig(WeightOnlyQuantConfig):
    block_size: int = 128
    is_symmetric: bool = False
    accuracy_level: int | None = None
    quant_format: QuantFormat = QuantFormat.QOperator
    op_types_to_quantize: Names = None
    quant_axes: Axes = None
    bits: int = 4
    channel_wised_quantize: bool = False

    def _choose(self, given: Rounding, node: str, weight: str) -> Rounding:
        require_choice("channel_wised_quantize", self.channel_wised_quantize, (False,))
        return Rounding(self.bits, self.block_size, self.is_symmetric)


@dataclass
class RTNWeightOnlyQuantConfig(WeightOnlyQuantConfig):
    """Round to nearest. `ratios` clips each block of a named weight, and a named node may have its own settings."""

    ratios: Mapping[str, float] | None = None
    quant_format: QuantFormat = QuantFormat.QOperator
    op_types_to_quantize: Names = None
    customized_weight_config: Mapping[str, Mapping[str, Any]] | None = None
    quant_axes = None

    def _choose(self, given: Rounding, node: str, weight: str) -> Rounding:
        usual = {"bits": given.bits, "group_size": given.block_size, "scheme": "sym" if given.symmetric else "asym"}
        own: dict[str, Any] = {**usual, **(self.customized_weight_config or {}).get(node, {})}
        for key in own:
            require_choice(f"a key for {node!r} in customized_weight_config", key, usual)
        require_choice("scheme", own["scheme"], ("sym", "asym"))
        ratio = (self.ratios or {}).get(weight, 1)
        if not 0 < ratio <= 1:
            raise InvalidArgument(f"the ratio for {weight!r} must lie between 0 and 1, not {ratio}")
        return Rounding(own["bits"], own["group_size"], own["scheme"] == "sym", ratio)


class KQuantWeightOnlyQuantConfig(RTNWeightOnlyQuantConfig):
    """A search for each block's grid, which is what RTN does here too."""


@dataclass
class HQQWeightOnlyQuantConfig(WeightOnlyQuantConfig):
    """Half-quadratic quantisation, whose zero points are floats."""

    block_size: int = 128
    bits: int = 4
    axis: int = 1
    quant_format: QuantFormat = QuantFormat.QOperator
    op_types_to_quantize: Names = None
    quant_axes: Axes = None

    def _choose(self, given: Rounding, node: str, weight: str) -> Rounding:
        QuantFormat.require("HQQ's quant_format", self.quant_format, QuantFormat.QOperator)
        require_choice("axis", self.axis, (1,))
        # onnxruntime takes only whole zero points with 8 bits, where a fraction would gain next to nothing.
        return Rounding(self.bits, self.block_size, symmetric=False, half_quadratic=self.bits < 8)
