"""Old forms of operators, made current, so that each operator is defined once."""

from onnxjit.model.upgrade import experimental, forms, meanings  # noqa: F401 (importing them defines the upgrades)
from onnxjit.model.upgrade.rewrite import is_retired, retired_signature, upgrade

__all__ = ["is_retired", "retired_signature", "upgrade"]
