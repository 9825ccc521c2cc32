"""Telling of compilations, through `logging`, and of stored plans that cannot be used, through `warnings`.

Severities are onnxruntime's, from 0 (verbose) to 4 (fatal). A negative one leaves the choice to the default.
"""

import sys
import warnings

from onnxjit import forking

_INFO, _WARNING = 1, 2
_default_severity = -1


def set_default_severity(severity: int) -> None:
    global _default_severity
    _default_severity = severity


def info(message: str, severity: int) -> None:
    """With no severity set, the logger's own level decides."""
    severity = _chosen(severity)
    if severity > _INFO or (severity < 0 and "logging" not in sys.modules):  # then nothing can be listening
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
    if _chosen(severity) <= _WARNING:
        warnings.warn(message, stacklevel=2)


def _chosen(severity: int) -> int:
    return _default_severity if severity < 0 else severity
