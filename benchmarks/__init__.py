"""Measurements. `compare` times real models beside other runtimes, and `scaling` times the compiler."""
