"""A fuzzer for the loader, the compiler and the kernels. Run it with `make fuzz`."""
