"""Telling of compilations, through `logging`, and of stored plans that cannot be used, through `warnings`.

Severities are onnxruntime's, from 0 (verbose) to 4 (fatal). A negative one leaves the choice to the default.
A callback, if there is one, gets every message instead.
"""

import sys
import warnings
from collections.abc import Callable

from onnxjit import forking

# It takes a severity, a category, a logger's name, a place in the code and a message.
Callback = Callable[[int, str, str, str, str], object]

_VERBOSE, _INFO, _WARNING = 0, 1, 2
_default_severity = -1
_callback: Callback | None = None


def set_default_severity(severity: int) -> None:
    global _default_severity
    _default_severity = severity


def set_callback(callback: Callback | None) -> None:
    global _callback
    _callback = callback


def verbose(message: str, severity: int) -> None:
    if _chosen(severity) == _VERBOSE:
        _call_back(_VERBOSE, message)


def info(message: str, severity: int) -> None:
    """With no severity set, the logger's own level decides."""
    severity = _chosen(severity)
    if severity > _INFO or _call_back(_INFO, message):
        return
    if severity < 0 and "logging" not in sys.modules:  # then nothing can be listening
        return
    with forking.postponed():
        import logging

    logger = logging.getLogger("onnxjit")
    if severity < 0:
        logger.info(message)
    else:
        record = logger.makeRecord(logger.name, logging.INFO, __file__, 0, message, (), None)
        (logger if logger.hasHandlers() else logging.StreamHandler()).handle(record)


def warn(message: str, severity: int) -> None:
    if _chosen(severity) <= _WARNING and not _call_back(_WARNING, message):
        warnings.warn(message, stacklevel=2)


def _chosen(severity: int) -> int:
    return _default_severity if severity < 0 else severity


def _call_back(severity: int, message: str) -> bool:
    """Whether a callback took the message. Its failure must not fail a run."""
    if (callback := _callback) is None:
        return False
    try:
        callback(severity, "onnxjit", "", "", message)
    except Exception as error:
        warnings.warn(f"the logger callback raised {error!r}", stacklevel=1)
        return False
    return True
