"""The generated kernels, one a file."""
