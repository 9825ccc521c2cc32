"""Threefry-2x32 with 20 rounds, from Salmon and others, "Parallel random numbers: as easy as 1, 2, 3" (2011).

It turns a counter and a key into random bits, so any thread can draw any element. This serves arrays and vectors alike.
"""

from typing import Any

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def threefry(low: Any, high: Any, key_low: Any, key_high: Any) -> tuple[Any, Any]:
    """All are uint32."""
    keys = key_low, key_high, key_low ^ key_high ^ _PARITY
    low, high = low + key_low, high + key_high
    for injection in range(1, 6):
        for rotation in _ROTATIONS[(injection - 1) % 2]:
            low = low + high
            high = ((high << rotation) | (high >> 32 - rotation)) ^ low
        low, high = low + keys[injection % 3], high + (keys[(injection + 1) % 3] + injection)
    return low, high
