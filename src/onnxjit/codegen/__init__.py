"""A small vector language for writing kernels, and its compilation to machine code."""

# The status with which a checked kernel reports an access outside a buffer.
OUT_OF_BOUNDS = 1 << 30
