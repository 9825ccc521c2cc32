"""Shape inference whose sizes are formulas of the inputs' named sizes."""

from argparse import ArgumentParser

from onnx import ModelProto

from onnxjit.errors import InvalidArgument
from onnxjit.tools import commands
from onnxjit.tools.annotation import INT_MAX, annotate
from onnxjit.tools.model_file import ONNXModel


class SymbolicShapeInference:
    @staticmethod
    def infer_shapes(
        in_mp: ModelProto,
        int_max: int = INT_MAX,
        auto_merge: bool = False,
        guess_output_rank: bool = False,
        verbose: int = 0,
    ) -> ModelProto:
        """A copy of the model in which each value has its type, as far as that can be told."""
        if not isinstance(in_mp, ModelProto):
            raise InvalidArgument(f"infer_shapes takes an onnx.ModelProto, not {type(in_mp).__name__}")
        model = ModelProto()
        model.CopyFrom(in_mp)
        annotate(model, None, int_max, auto_merge, guess_output_rank)
        return model


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--input", required=True)
    parser.add_argument("--output")
    commands.add_inference_options(parser)
    with commands.arguments_of(parser) as given:
        model = ONNXModel(given.input)
        annotate(model.proto, model.tensors, given.int_max, given.auto_merge, given.guess_output_rank)
        if given.output:
            apart = given.save_as_external_data, given.external_data_location, given.external_data_size_threshold
            model.save(given.output, *apart)


if __name__ == "__main__":
    main()
