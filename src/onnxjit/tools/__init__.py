"""Tools that read a model file and write another, under onnxruntime's names, and what they share."""
