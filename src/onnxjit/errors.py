"""The exceptions that onnxjit raises, under onnxruntime's names.

Where onnxruntime raises another class for the same cause, or one of several, ours derives from those too.
"""


class Error(Exception):
    """The base of every exception below."""


class Fail(Error):
    """A model cannot be loaded or run, or a run was stopped."""


class InvalidArgument(Error):
    """An argument or a feed does not fit the model."""


class NoSuchFile(Error):
    """A model or its external weights cannot be opened."""


class InvalidProtobuf(Error):
    """A file is not an ONNX model."""


class InvalidGraph(Fail, InvalidArgument):
    """A model breaks the rules of ONNX."""


class NotImplemented(Fail):  # noqa: A001
    """A model uses an operator that onnxjit does not have."""


class RuntimeException(Fail):
    """The machine could not provide what a run needs."""


class EPFail(Error):
    """An execution provider failed."""


class ModelLoadCanceled(Error):
    """A session's options had their load cancellation flag set."""


class NodeFailure(RuntimeException, InvalidArgument):
    """A node cannot run on the values that it was given."""


class MissingWeights(NoSuchFile, Fail):
    """A model's external weights cannot be opened."""


class IncompleteModel(InvalidProtobuf, Fail, InvalidArgument):
    """A file parses, but holds no graph or imports no opset."""


class UnknownStandardOperator(NotImplemented, InvalidGraph):
    """A model uses an operator that is not in ONNX's own domain, though it claims to be."""
