"""The public interface, under onnxruntime's names. Use it through the top-level package."""
