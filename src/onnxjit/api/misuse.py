"""The exception for a call that cannot be carried out as it was made."""

from onnxjit.errors import InvalidArgument


class Misuse(InvalidArgument, RuntimeError):
    """Raised where onnxruntime raises a plain RuntimeError, so that handlers of either class catch it."""
