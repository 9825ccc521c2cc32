"""Exporting T5's decoder with Optimum: python t5.py FUNCTION DESTINATION"""

import shutil
import sys
import tempfile
from pathlib import Path

from onnxruntime import quantization
from optimum.exporters.onnx import main_export


def t5_decoder(destination: Path) -> None:
    """One file for every step: an If chooses between the decoders without and with a cache."""
    with tempfile.TemporaryDirectory() as scratch:
        main_export("google-t5/t5-small", scratch, task="text2text-generation-with-past", do_validation=False)
        shutil.move(Path(scratch, "decoder_model_merged.onnx"), destination)


def t5_decoder_int8(destination: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        t5_decoder(original := Path(scratch, "model.onnx"))
        quantization.quantize_dynamic(original, destination, extra_options={"EnableSubgraph": True})


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
