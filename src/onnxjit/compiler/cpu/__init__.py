"""The CPU provider: its own lowerings, and generated kernels."""
