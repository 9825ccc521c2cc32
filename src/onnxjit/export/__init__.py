"""Writing a model's plans as a C library, which needs no Python."""
