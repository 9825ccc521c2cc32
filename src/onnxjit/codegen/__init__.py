"""A small vector language for writing kernels, and its compilation to machine code."""
