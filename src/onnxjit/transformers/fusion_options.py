"""Choices for onnxruntime's offline optimiser. Libraries import this class even when they only run models."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Self


@dataclass
class FusionOptions:
    """Any switch may be set, and none has an effect: onnxjit fuses when it compiles, whatever the kind of model."""

    model_type: str

    @classmethod
    def parse(cls, args: Namespace) -> Self:
        return cls(args.model_type)
