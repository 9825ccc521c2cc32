"""The exceptions for a call that cannot be carried out as it was made, or a name that onnxjit does not have."""

import opcode
import sys

from onnxjit.errors import Error, Fail, InvalidArgument, NodeFailure, RuntimeException

SEE_MIGRATING = 'see "What is not there" in onnxjit\'s docs/migrating.md'


class Misuse(InvalidArgument, RuntimeError):
    """Raised where onnxruntime raises a plain RuntimeError, so that handlers of either class catch it."""


class _BoundRunFailure(RuntimeException, RuntimeError):
    pass


class _BoundNodeFailure(NodeFailure, RuntimeError):
    pass


def as_runtime_error(error: Fail | InvalidArgument) -> Error:
    """For a run with an `IOBinding`, whose every failure onnxruntime makes a RuntimeError."""
    if isinstance(error, NodeFailure):
        return _BoundNodeFailure(str(error))
    return _BoundRunFailure(str(error)) if isinstance(error, Fail) else Misuse(str(error))


def missing_name(module: str, name: str) -> Exception:
    """For a module's `__getattr__` to raise."""
    message = f"module {module!r} has no attribute {name!r}: onnxjit does not have it; {SEE_MIGRATING}"
    asking = sys._getframe(2)
    # `from module import name` drops an AttributeError's message. It does need one to find a half-imported submodule.
    if asking.f_code.co_code[asking.f_lasti] == opcode.opmap["IMPORT_FROM"] and f"{module}.{name}" not in sys.modules:
        return ImportError(message, name=module)
    return AttributeError(message)
