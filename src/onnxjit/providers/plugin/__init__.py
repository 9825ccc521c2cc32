"""A host for vendors' onnxruntime plugins, such as Qualcomm's and Intel's, with no onnxruntime in the process."""
