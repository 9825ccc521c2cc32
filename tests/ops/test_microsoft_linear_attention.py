"""Layers with a state of fixed size, their gates, and MRotaryEmbedding, against onnxruntime."""

import numpy as np
import pytest
from microsoft_support import check, floats, integers, rejects, rotary_tables

RULES = ["linear", "gated", "delta", "gated_delta"]


def linear(queries, keys, values, *, per_key=False, length=3):
    inputs = {"q": floats(2, length, queries * 8), "k": floats(2, length, keys * 8) / 3}
    inputs |= {"v": floats(2, length, values * 12), "past": floats(2, values, 8, 12)}
    inputs["decay"] = -abs(floats(2, length, values * 8 if per_key else values))
    return inputs | {"beta": abs(floats(2, length, 1 if per_key else values))}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("per_key", [False, True])
def test_linear_attention_rules(rule, per_key):
    inputs = linear(2, 2, 2, per_key=per_key)
    check("LinearAttention", inputs, 2, q_num_heads=2, kv_num_heads=2, update_rule=rule, compiles=False)


@pytest.mark.parametrize(("queries", "keys", "values"), [(4, 2, 2), (2, 2, 4), (2, 4, 4), (4, 1, 2), (1, 2, 4)])
def test_linear_attention_heads(queries, keys, values):
    inputs = linear(queries, keys, values) | ({"past": None} if queries == 4 else {})
    check("LinearAttention", inputs, 2, q_num_heads=queries, kv_num_heads=values, scale=0.7, compiles=keys == 2)


def delta_net(*tokens, per_key=False, sequences=2):
    inputs = {"q": floats(*tokens, 2, 8), "k": floats(*tokens, 2, 8) / 3, "v": floats(*tokens, 4, 12), "bounds": None}
    inputs |= {"decay": -abs(floats(*tokens, 4, *([8] if per_key else []))), "beta": abs(floats(*tokens, 4))}
    return inputs | {"state": floats(sequences, 4, 12, 8), "a_log": None, "dt_bias": None}


@pytest.mark.parametrize("rule", RULES)
def test_gated_delta_net_rules(rule):
    unused = {name: None for name, word in (("decay", "gated"), ("beta", "delta")) if word not in rule}
    check("GatedDeltaNet", delta_net(2, 3) | unused, 2, update_rule=rule, compiles=False)


@pytest.mark.parametrize(("activation", "per_key"), [("softplus", False), ("qwen", False), ("kda", True)])
def test_gated_delta_net_activations(activation, per_key):
    inputs = delta_net(2, 3, per_key=per_key) | {"a_log": floats(4), "dt_bias": floats(4, *([8] if per_key else []))}
    check("GatedDeltaNet", inputs, 2, gate_activation=activation, beta_activation="sigmoid", qk_l2_norm=1, scale=0.4)


def test_gated_delta_net_layouts():
    check("GatedDeltaNet", delta_net(2, 1) | {"state": None}, 2)
    check("GatedDeltaNet", delta_net(6), 2, compiles=False)
    inputs = delta_net(7, sequences=3) | {"bounds": np.int32([0, 2, 3, 7])}
    check("GatedDeltaNet", inputs, 2)
    packed = np.concatenate([inputs[name].reshape(7, -1) for name in "qkv"], 1)
    check("GatedDeltaNet", inputs | {"q": packed, "k": None, "v": None}, 2)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("is_ragged", [False, True])
def test_gated_delta_net_captures_its_first_updates(rule, is_ragged):
    inputs = delta_net(7, per_key=True) | {"bounds": np.int32([0, 2, 7])} if is_ragged else delta_net(2, 4)
    inputs |= {name: None for name, word in (("decay", "gated"), ("beta", "delta")) if word not in rule}
    attributes = {"update_rule": rule, "state_update_capacity": 3, "qk_l2_norm": 1}
    inputs |= {"counts": np.int32([9, 2])}
    check("GatedDeltaNet", inputs, 3, compiles=is_ragged and rule == "gated_delta", **attributes)
    check("GatedDeltaNet", inputs | {"active": np.int32([0])}, 3, compiles=False, **attributes)


def test_gated_delta_net_in_float16():
    inputs = delta_net(2, 3)
    check("GatedDeltaNet", inputs | {name: inputs[name].astype(np.float16) for name in "qkv"}, 2, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("bounds", [[1, 3, 6], [0, 7, 6], [0, -1, 6], [0, 3, 5]])
def test_bad_offsets_are_refused(bounds):
    rejects("GatedDeltaNet", delta_net(6) | {"bounds": np.int32(bounds)}, "cu_seqlens must rise")


@pytest.mark.parametrize("length", [1, 2, 9])
@pytest.mark.parametrize(("dilation", "channels_last"), [(1, 0), (2, 0), (1, 1)])
def test_causal_convolution(length, dilation, channels_last):
    def samples(count):
        return floats(2, count, 5, 4) if channels_last else floats(2, 20, count)

    inputs = {"x": samples(length), "w": floats(20, 1, 4), "bias": floats(20), "past": samples(3 * dilation)}
    attributes = {"dilation": dilation, "channels_last": channels_last}
    check("CausalConvWithState", inputs, 2, activation="silu", compiles=length != 2, **attributes)
    check("CausalConvWithState", inputs | {"bias": None, "past": None}, 2, compiles=False, **attributes)


@pytest.mark.parametrize("dilation", [1, 2])
def test_causal_convolution_of_sequences_that_lie_end_to_end(dilation):
    inputs = {"x": floats(12, 20), "w": floats(20, 1, 4), "bounds": np.int32([0, 1, 3, 12]), "bias": floats(20)}
    inputs["past"] = floats(3, 20, 3 * dilation)
    check("VarlenCausalConvWithState", inputs | {"bias": None}, 2, dilation=dilation, compiles=False)
    attributes = {"dilation": dilation, "activation": "silu", "state_update_capacity": 3}
    check("VarlenCausalConvWithState", inputs | {"counts": np.int32([2, -1, 2])}, 3, **attributes)
    rejects(
        "VarlenCausalConvWithState", inputs | {"bounds": np.int32([0, 3, 1, 12])}, "range|bounds", dilation=dilation
    )


def test_gates():
    inputs = {"a": 10 * floats(2, 3, 4), "dt_bias": floats(4), "scale": floats(4), "b": floats(2, 3, 4)}
    check("LinearAttentionGate", inputs, 2)
    check("LinearAttentionGate", inputs | {"b": None}, compiles=False)
    check("GatedAdd", {"x": floats(2, 3, 8), "y": floats(2, 3, 8), "gate": floats(2, 3, 1)})


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_gated_norm(activation):
    inputs = {"x": floats(2, 3, 24), "scale": floats(8), "gate": floats(2, 3, 24)}
    check("GatedRMSNorm", inputs, activation=activation, epsilon=0.1)


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 3, 5, 16), {"scale": 0.5}),
        ((2, 5, 48), {"interleaved": 1, "num_heads": 3}),
        ((2, 5, 48), {"num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
def test_multimodal_rotary_embedding(layout, shape, attributes):
    inputs = {"x": floats(*shape), "positions": integers(np.int64, 0, 9, 3, 2, 5)} | rotary_tables(9, 8)
    check("MRotaryEmbedding", inputs, mrope_section=[4, 2, 2], mrope_layout=layout, compiles=bool(layout), **attributes)
