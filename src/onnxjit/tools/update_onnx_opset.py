"""Convert a model to a later opset."""

from argparse import ArgumentParser

from onnxjit.tools import commands
from onnxjit.tools.onnx_model_utils import update_onnx_opset


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("input_model")
    parser.add_argument("output_model")
    parser.add_argument("--opset", type=int, default=15)
    with commands.arguments_of(parser) as given:
        update_onnx_opset(given.input_model, given.opset, given.output_model)


if __name__ == "__main__":
    main()
