"""Measurements. `compare`, `language` and `operators` race other runtimes, and `scaling` times the compiler."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
