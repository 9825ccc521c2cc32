"""Keeping Python's garbage collector from slowing a compilation.

Loading and compiling make many objects, most of which stay. The usual thresholds go through all of them again
and again, which takes a tenth of the time.
"""

import contextlib
import gc
from collections.abc import Iterator

# Older objects are gone through after ten and a hundred times as many.
_SELDOM = 100_000
# A graph has cycles, so the arrays in it wait for the collector. This many bytes are worth a pass of its own.
BYTES_WORTH_COLLECTING = 16 << 20

_bytes_in_cycles = 0


def expect_garbage(size: int) -> None:
    global _bytes_in_cycles
    _bytes_in_cycles += size


def collect_if_worthwhile() -> None:
    global _bytes_in_cycles
    if _bytes_in_cycles >= BYTES_WORTH_COLLECTING:
        _bytes_in_cycles = 0
        gc.collect()


@contextlib.contextmanager
def run_seldom() -> Iterator[None]:
    """Of several threads that ask, the first decides for how long. A program's own higher threshold stays."""
    usual = gc.get_threshold()[0]
    if not 0 < usual < _SELDOM:
        yield
        return
    try:
        gc.set_threshold(_SELDOM)
        yield
    finally:
        if gc.get_threshold()[0] == _SELDOM:
            gc.set_threshold(usual)
