"""The GPU providers. Kernels are described once, and printed as WGSL or CUDA C."""
