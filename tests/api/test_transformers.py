"""What optimum imports from `transformers`, beside `TypeHelper`."""

from argparse import Namespace

from support import parse

from onnxjit.transformers.fusion_options import FusionOptions
from onnxjit.transformers.onnx_model import OnnxModel


def test_fusion_options_take_any_switch():
    options = FusionOptions.parse(Namespace(model_type="bert", disable_gelu=True))
    options.enable_attention = False
    assert (options.model_type, options.enable_attention) == ("bert", False)


def test_a_path_of_parents_is_found_by_operator_and_input():
    model = OnnxModel(parse("(float[2] x) => (float[2] y) { a = Neg(x) b = Erf(a) c = Abs(x) y = Mul(c, b) }"))
    (product,) = model.get_nodes_by_op_type("Mul")
    for inputs in (None, [1, 0], [None, 0]):
        assert [node.output[0] for node in model.match_parent_path(product, ["Erf", "Neg"], inputs)] == ["b", "a"]
    assert model.match_parent_path(product, ["Erf"], [0]) is None
    assert model.match_parent_path(product, ["Erf"], [2]) is None
    assert model.match_parent_path(product, ["Abs", "Neg"]) is None
