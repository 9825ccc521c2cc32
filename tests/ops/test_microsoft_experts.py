"""MoE and QMoE, against onnxruntime."""

import numpy as np
import pytest
from microsoft_support import check, evaluate, floats, integers, model_of, rejects
from support import assert_same, peer, run_with_kernels, session, with_open_dims

EXPERTS, HIDDEN, INNER = 5, 64, 32
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2}
GPT_OSS = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.5}


def tokens(*shape):
    return {"x": floats(*shape, HIDDEN), "router": floats(np.prod(shape), EXPERTS)}


def float_experts(width, *, biased=True):
    return {
        "w1": floats(EXPERTS, width, HIDDEN) / 8,
        "b1": floats(EXPERTS, width) if biased else None,
        "w2": floats(EXPERTS, HIDDEN, INNER) / 8,
        "b2": floats(EXPERTS, HIDDEN) if biased else None,
    }


def quantised_experts(bits=4, block=0, *, has_zeros=False):
    weights, zeros = {}, {}
    for number, (columns, depth) in enumerate([(2 * INNER, HIDDEN), (HIDDEN, INNER)], 1):
        scales = floats(EXPERTS, columns, *([depth // block] if block else [])) / (2 << bits)
        weights[f"w{number}"] = integers(np.uint8, 0, 256, EXPERTS, columns, depth * bits // 8)
        weights |= {f"s{number}": scales, f"b{number}": floats(EXPERTS, columns)}
        packed = *scales.shape[:-1], -(-scales.shape[-1] * bits // 8)
        zeros[f"z{number}"] = integers(np.uint8, 0, 256, *packed) if has_zeros else None
    return weights | dict.fromkeys(["w3", "s3", "b3"]) | zeros | {"z3": None}


def check_stored(op, inputs, weights, tolerance=1e-4, **attributes):
    """With the weights in the model, no step is left to NumPy."""
    feeds = inputs | weights
    model = model_of(op, feeds, constants=[name for name in weights if name != "shares"], **attributes)
    got, kinds = run_with_kernels(session(with_open_dims(model)), feeds)
    assert "groupedproduct" in kinds and "numpy" not in kinds
    assert_same(got, peer(model, feeds), tolerance, tolerance)


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "identity"])
def test_activations(activation):
    check("MoE", tokens(7) | float_experts(INNER), activation_type=activation, k=2, compiles=activation == "gelu")


@pytest.mark.parametrize("attributes", [SWIGLU, GPT_OSS | {"normalize_routing_weights": 1}, SWIGLU | {"k": EXPERTS}])
def test_swiglu(attributes):
    check_stored("MoE", tokens(2, 9), float_experts(2 * INNER, biased="swiglu_limit" in attributes), **attributes)


def test_the_later_of_equal_experts_wins():
    check("MoE", tokens(3) | {"router": np.zeros((3, EXPERTS), np.float32)} | float_experts(INNER), compiles=False)


def test_the_three_layouts_of_swiglu_agree():
    inputs = tokens(4) | float_experts(2 * INNER)
    want = check("MoE", inputs, compiles=False, **GPT_OSS)
    gate, linear = ({name: inputs[name][:, half::2] for name in ("w1", "b1")} for half in (0, 1))
    halves = {name: np.concatenate([gate[name], linear[name]], 1) for name in gate}
    assert_same(evaluate("MoE", inputs | halves, compiles=False, **GPT_OSS | {"swiglu_fusion": 2}), want, 1e-4, 1e-5)
    apart = inputs | gate | {"w3": linear["w1"], "b3": linear["b1"]}
    assert_same(evaluate("MoE", apart, compiles=False, **GPT_OSS | {"swiglu_fusion": 0}), want, 1e-4, 1e-5)


@pytest.mark.parametrize(("bits", "block"), [(2, 16), (4, 0), (4, 32), (8, 0)])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_quantised(bits, block, has_zeros):
    weights = quantised_experts(bits, block, has_zeros=has_zeros)
    check_stored("QMoE", tokens(11), weights, expert_weight_bits=bits, block_size=block, **GPT_OSS)


@pytest.mark.parametrize(("bits", "level"), [(4, 4), (8, 0)])
def test_where_onnxruntime_quantises_the_activations(bits, level):
    attributes = {"expert_weight_bits": bits, "block_size": 32, "accuracy_level": level}
    check_stored("QMoE", tokens(11), quantised_experts(bits, 32), 5e-2, **attributes, **GPT_OSS)


@pytest.mark.parametrize("normalises", [0, 1])
def test_shares_apart_from_the_router(normalises):
    inputs = tokens(6) | quantised_experts() | {"shares": abs(floats(6, EXPERTS))}
    check("QMoE", inputs, normalize_routing_weights=normalises, compiles=False, atol=1e-4, **GPT_OSS)


def in_float16(given):
    return {name: x.astype(np.float16) if x is not None and x.dtype == np.float32 else x for name, x in given.items()}


def test_float16():
    inputs, weights = map(in_float16, (tokens(5), quantised_experts(4, 32)))
    check_stored("QMoE", inputs, weights, 2e-2, block_size=32, **GPT_OSS)


def test_three_bits():
    inputs, weights = map(in_float16, (tokens(5), quantised_experts(3, 32)))
    weights |= {name: abs(weights[name]) for name in ("s1", "s2")}
    check_stored("QMoE", inputs, weights, 2e-2, block_size=32, expert_weight_bits=3, weights_prepacked=0, **GPT_OSS)


def test_shapes_of_older_files():
    weights = float_experts(INNER)
    weights |= {"w1": weights["w1"].reshape(EXPERTS, HIDDEN, -1), "w2": weights["w2"].reshape(EXPERTS, INNER, -1)}
    check_stored("MoE", tokens(3), weights)
    inputs = tokens(3) | quantised_experts()
    check("QMoE", inputs | {"w2": inputs["w2"].reshape(EXPERTS, INNER, -1)}, compiles=False, atol=1e-4, **GPT_OSS)


def test_the_sparse_mixer_weighs_an_expert_against_its_near_rivals():
    inputs = tokens(1) | float_experts(INNER)

    def mixed(scores, **attributes):
        return evaluate("MoE", inputs | {"router": np.float32([scores])}, compiles=False, **attributes)[0]

    first, second = (mixed(np.eye(EXPERTS)[expert], normalize_routing_weights=1) for expert in (1, 3))
    got = mixed([1, 10, 2, 9.9, 9.75], k=2, use_sparse_mixer=1)
    assert_same(got, (first / (1 + np.exp(-0.1)) + second / (1 + np.exp(-0.15))).astype(np.float32), 1e-4, 1e-5)


def test_experts_that_are_not_chosen_are_not_read():
    inputs = tokens(6) | float_experts(INNER)
    inputs["router"][:, 3] = -9
    want = evaluate("MoE", inputs, compiles=False)
    inputs["w1"][3] = inputs["b2"][3] = np.nan
    assert_same(evaluate("MoE", inputs, constants=["w1", "w2"]), want)


def test_misfits_are_refused():
    inputs = tokens(3) | float_experts(INNER)
    rejects("MoE", inputs, "k must lie", k=EXPERTS + 1)
    rejects("MoE", inputs | {"router": floats(2, EXPERTS)}, "router_probs")
    rejects("MoE", inputs | {"w2": inputs["w2"][1:]}, "a matrix for each expert")
    inputs = tokens(3) | quantised_experts(4, 16)
    rejects("QMoE", inputs, "an element for each block", block_size=32, **SWIGLU)
    rejects("QMoE", inputs | {"w2": inputs["w2"][..., 1:]}, "a code for each element", **SWIGLU)
