"""Compiling for GPUs. Kernels are described once, and printed as WGSL or CUDA C."""
