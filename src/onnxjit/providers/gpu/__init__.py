"""The GPU providers and their device layers, which run what `compiler/gpu` makes."""
