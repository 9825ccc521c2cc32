"""The part of `onnxruntime.transformers` that libraries import for inference."""
