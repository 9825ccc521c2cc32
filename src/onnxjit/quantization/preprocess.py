"""Prepare a model for quantisation: fold constants and batch normalisations into weights, and add shapes."""

from argparse import ArgumentParser

from onnxjit.quantization.shape_inference import quant_pre_process
from onnxjit.tools import commands


def _truth(text: str) -> bool:
    return text.lower() not in ("", "0", "false", "no")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--input", dest="input_model", required=True)
    parser.add_argument("--output", dest="output_model_path", required=True)
    for step in ("optimization", "onnx_shape", "symbolic_shape"):
        parser.add_argument(f"--skip_{step}", type=_truth, nargs="?", const=True, default=False, metavar="BOOL")
    commands.add_inference_options(parser)
    with commands.arguments_of(parser) as given:
        quant_pre_process(**vars(given))


if __name__ == "__main__":
    main()
