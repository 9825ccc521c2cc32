"""What the providers that generate kernels share: lazy tensors, lowering to jobs, and fusion."""
