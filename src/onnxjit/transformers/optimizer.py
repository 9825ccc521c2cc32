"""Simplify a model, and perhaps convert it to float16. Fusion is left to the compiler, so the file stays standard."""

from argparse import ArgumentParser

from onnx import ModelProto

from onnxjit.tools import commands
from onnxjit.tools.model_file import FilePath, ONNXModel
from onnxjit.tools.simplify import simplify
from onnxjit.transformers.fusion_options import FusionOptions
from onnxjit.transformers.onnx_model_bert import BertOnnxModel

__all__ = ["FusionOptions", "get_fusion_statistics", "optimize_by_fusion", "optimize_model"]


def optimize_model(
    input: FilePath | ModelProto,  # noqa: A002
    model_type: str = "bert",
    num_heads: int = 0,
    hidden_size: int = 0,
    optimization_options: FusionOptions | None = None,
    opt_level: int | None = None,
    use_gpu: bool = False,
    only_onnxruntime: bool = False,
    verbose: bool = False,
    *,
    provider: str | None = None,
) -> BertOnnxModel:
    """The other arguments choose fusions, so the result is the same whatever they are."""
    model = ONNXModel(input)
    simplify(model)
    return BertOnnxModel(model.model, num_heads, hidden_size)


def optimize_by_fusion(
    model: ModelProto,
    model_type: str = "bert",
    num_heads: int = 0,
    hidden_size: int = 0,
    optimization_options: FusionOptions | None = None,
) -> BertOnnxModel:
    return optimize_model(model, model_type, num_heads, hidden_size, optimization_options)


def get_fusion_statistics(optimized_model_path: FilePath) -> dict[str, int]:
    return BertOnnxModel(ONNXModel(optimized_model_path).proto).get_fused_operator_statistics()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--input", required=True)
    parser.add_argument("--output", required=True)
    parser.add_argument("--float16", action="store_true", help="convert all but the inputs and outputs")
    parser.add_argument("--input_int32", action="store_true", help="take int32 in place of int64")
    parser.add_argument("--use_external_data_format", action="store_true", help="write the weights to a second file")
    FusionOptions.add_arguments(parser)
    ignored = parser.add_argument_group("accepted, with no effect")
    for name in ("model_type", "num_heads", "hidden_size", "opt_level", "provider"):
        ignored.add_argument(f"--{name}")
    for name in ("use_gpu", "only_onnxruntime", "verbose", "disable_symbolic_shape_infer", "convert_attribute"):
        ignored.add_argument(f"--{name}", action="store_true")
    with commands.arguments_of(parser) as given:
        model = optimize_model(given.input)
        if given.float16:
            model.convert_float_to_float16()
        if given.input_int32:
            model.change_graph_inputs_to_int32()
        model.save_model_to_file(given.output, given.use_external_data_format)


if __name__ == "__main__":
    main()
