"""What the optimiser returns, for every kind of model."""

from onnx import ModelProto

from onnxjit.transformers.onnx_model import OnnxModel

_ATTENTIONS = ("Attention", "MultiHeadAttention")
_GELUS = ("Gelu", "FastGelu", "BiasGelu", "GemmFastGelu")
_NORMALISATIONS = tuple(f"{kind}LayerNormalization" for kind in ("", "Embed", "Simplified", "Skip", "SkipSimplified"))


class BertOnnxModel(OnnxModel):
    def __init__(self, model: ModelProto, num_heads: int = 0, hidden_size: int = 0) -> None:
        super().__init__(model)
        self.num_heads, self.hidden_size = num_heads, hidden_size

    def get_fused_operator_statistics(self) -> dict[str, int]:
        """Of those that the file has. What the compiler fuses does not show here."""
        counts = self.get_operator_statistics()
        return {op: counts.get(op, 0) for op in (*_ATTENTIONS, *_GELUS, *_NORMALISATIONS, "RotaryEmbedding")}

    def is_fully_optimized(self, fused_op_count: dict[str, int] | None = None) -> bool:
        """Whether the file itself has fused attention, activations and normalisations."""
        counts = fused_op_count or self.get_fused_operator_statistics()
        return all(any(map(counts.get, kind)) for kind in (_ATTENTIONS, _GELUS, _NORMALISATIONS))
