"""Writing a model's plans as a C library, which needs no Python."""

# A file that does not begin with this is the user's own, and is never overwritten.
NOTICE = "Written by onnxjit export; the next one replaces it."
