"""The `onnxjit` command. Each subcommand is a module; those that need `onnx` import it only when they run."""
