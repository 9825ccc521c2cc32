"""The memory that kernels work in."""

from typing import TypeAlias

import numpy as np
import numpy.typing as npt

Bytes: TypeAlias = npt.NDArray[np.uint8]

ALIGNMENT = 64
# An arena is given back after this many runs in a row that need under a quarter of it.
_SMALL_RUNS = 8


def aligned(size: int) -> Bytes:
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


class Arena:
    """One block for the intermediate values of one run at a time."""

    def __init__(self) -> None:
        self._release()
        self._small_runs = 0
        self.needed = 0  # the most that the current run has asked for

    def _release(self) -> None:
        self._block: Bytes | None = None
        self.size = self.address = 0

    def reserve(self, size: int) -> int:
        """The address of at least `size` bytes. What they held is lost."""
        if size > self.needed:
            self.needed = size
        if size > self.size:
            self._release()
            # Untouched pages cost nothing, and the slack spares a growing input a new block on every run.
            self._block = aligned(size + size // 4)
            self.size, self.address = self._block.size, self._block.ctypes.data
        return self.address

    def end_run(self) -> None:
        self._small_runs = self._small_runs + 1 if self.needed < self.size >> 2 else 0
        self.needed = 0
        if self._small_runs >= _SMALL_RUNS:
            self._release()
