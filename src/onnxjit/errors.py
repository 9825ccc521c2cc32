"""The exceptions that onnxjit raises, under onnxruntime's names."""


class Error(Exception):
    """The base of every exception below."""


class Fail(Error):
    """A node cannot run on the values it was given, or a run was stopped."""


class InvalidArgument(Error):
    """An argument or a feed does not fit the model."""


class NoSuchFile(Error):
    """A model or its external weights cannot be opened."""


class InvalidProtobuf(Error):
    """A file is not an ONNX model."""


class InvalidGraph(Error):
    """A model breaks the rules of ONNX."""


class NotImplemented(Error):  # noqa: A001
    """A model uses an operator that onnxjit does not have."""


class RuntimeException(Error):
    """The machine could not provide what a run needs."""


class EPFail(Error):
    """An execution provider failed."""
