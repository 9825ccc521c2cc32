"""The `ai.onnx.ml` operators: classical models and their preprocessing."""
