"""The CPU provider: lowering to lazy tensors, fusion, and generated kernels."""
