"""Plans, memory, threads and the disk cache. Nothing here knows ONNX."""
