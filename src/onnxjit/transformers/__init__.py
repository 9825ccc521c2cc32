"""The part of `onnxruntime.transformers` that libraries import to run and quantise models."""
