"""Measurements. `compare`, `language` and `operators` race other runtimes.

`scaling` times the compiler, and `cores` bounds the gain from more cores than there are.
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
