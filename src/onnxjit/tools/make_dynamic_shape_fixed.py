"""Fix a named size, or the whole shape of one input."""

from argparse import ArgumentParser

from onnxjit.tools import commands
from onnxjit.tools.annotation import annotate
from onnxjit.tools.model_file import ONNXModel
from onnxjit.tools.onnx_model_utils import fix_output_shapes, make_dim_param_fixed, make_input_shape_fixed

__all__ = ["fix_output_shapes", "make_dim_param_fixed", "make_input_shape_fixed"]


def size(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def shape(text: str) -> list[int]:
    return [size(part) for part in text.split(",")]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("input_model")
    parser.add_argument("output_model")
    which, value = (parser.add_mutually_exclusive_group(required=True) for _ in range(2))
    which.add_argument("--dim_param", help="the name of a size")
    value.add_argument("--dim_value", type=size)
    which.add_argument("--input_name")
    value.add_argument("--input_shape", type=shape, help="as in 1,3,224,224")
    with commands.arguments_of(parser) as given:
        if bool(given.dim_param) != bool(given.dim_value):
            parser.error("give --dim_param with --dim_value, or --input_name with --input_shape")
        model = ONNXModel(given.input_model)
        graph = model.proto.graph
        if given.dim_param:
            names = {dim.dim_param for info in graph.input for dim in info.type.tensor_type.shape.dim} - {""}
            if given.dim_param not in names:
                raise ValueError(f"{given.dim_param!r} is not among the inputs' named sizes {sorted(names)}")
            make_dim_param_fixed(graph, given.dim_param, given.dim_value)
        else:
            make_input_shape_fixed(graph, given.input_name, given.input_shape)
        annotate(model.proto, model.tensors)
        model.save(given.output_model, model.has_external_files)


if __name__ == "__main__":
    main()
