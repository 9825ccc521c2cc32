"""Choices for onnxruntime's offline optimiser. Libraries import this class even when they only run models."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from dataclasses import dataclass
from typing import Self

_FUSIONS = (
    "attention bias_add bias_gelu bias_skip_layer_norm bias_splitgelu embed_layer_norm gelu group_norm layer_norm "
    "nhwc_conv packed_kv packed_qkv rotary_embeddings shape_inference skip_group_norm skip_layer_norm"
)
_OTHER_SWITCHES = (
    "enable_gelu_approximation enable_gemm_fast_gelu no_attention_mask use_group_norm_channels_first use_mask_index "
    "use_multi_head_attention use_raw_attention_mask"
)


@dataclass
class FusionOptions:
    """Any switch may be set, and none has an effect: onnxjit fuses when it compiles, whatever the kind of model."""

    model_type: str

    @classmethod
    def parse(cls, args: Namespace) -> Self:
        return cls(args.model_type)

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        for name in (*(f"disable_{fusion}" for fusion in _FUSIONS.split()), *_OTHER_SWITCHES.split()):
            parser.add_argument(f"--{name}", action="store_true", help=SUPPRESS)

    def use_raw_attention_mask(self, use_raw_mask: bool = True) -> None:
        """The model keeps its own mask."""

    def disable_attention_mask(self) -> None:
        """The model keeps its own mask."""
