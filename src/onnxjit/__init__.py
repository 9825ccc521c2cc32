"""An ONNX inference runtime that compiles each model to machine code."""
