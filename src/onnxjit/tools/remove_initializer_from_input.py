"""Take weights off a model's list of inputs, so that they are constants and can no longer be fed."""

from argparse import ArgumentParser

from onnxjit.tools import commands
from onnxjit.tools.model_file import ONNXModel
from onnxjit.tools.protos import remove_named


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--input", required=True)
    parser.add_argument("--output", required=True)
    with commands.arguments_of(parser) as given:
        model = ONNXModel(given.input)
        graph = model.proto.graph
        remove_named(graph.input, {tensor.name for tensor in graph.initializer})
        model.save(given.output, model.has_external_files)


if __name__ == "__main__":
    main()
