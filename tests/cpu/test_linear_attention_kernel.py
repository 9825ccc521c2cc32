"""The kernel for linear attention."""

import numpy as np
import pytest
from kernel_support import TILINGS, check_kernel
from support import assert_same, plain, session, single_node
from tracing import normal

import onnxjit


def feeds(batch, length, key_size, value_size, rule="gated_delta", queries=2, per_key=False):
    return {
        "q": normal(batch, length, queries * key_size),
        "k": normal(batch, length, 2 * key_size)[..., ::-1] / key_size,
        "v": normal(batch, length, 2 * value_size),
        "past": normal(batch, 2, key_size, value_size),
        "decay": -abs(normal(batch, length, 2 * key_size if per_key else 2)) if "gated" in rule else None,
        "beta": abs(normal(batch, length, 1 if per_key else 2)) if "delta" in rule else None,
    }


def check(*runs, outputs=2, queries=2, target=None, **attributes):
    model = single_node(
        "LinearAttention", runs[0], outputs, opset=29, q_num_heads=queries, kv_num_heads=2, **attributes
    )
    check_kernel("linearattention", model, *runs, target=target, tolerance=2e-5)


@pytest.mark.parametrize("target", TILINGS)
def test_strips_of_every_width(target):
    check(feeds(2, 5, 7, 83), feeds(1, 1, 7, 211), feeds(1, 0, 7, 3), feeds(3, 2, 7, 1), target=target)


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
def test_rules(rule):
    check(*(feeds(1, length, 8, 16, rule, per_key=True) for length in (4, 1)), update_rule=rule, scale=0.5)


@pytest.mark.parametrize("length", [1, 3])
def test_a_state_that_is_bound_twice_is_updated_in_place(length):
    inputs = feeds(2, length, 8, 80)
    model = single_node("LinearAttention", inputs, 2, opset=29, q_num_heads=2, kv_num_heads=2)
    compiled, want = session(model), plain(model, inputs)
    binding = compiled.io_binding()
    for name, feed in inputs.items():
        binding.bind_cpu_input(name, feed)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", onnxjit.OrtValue.ortvalue_from_numpy(inputs["past"]))
    compiled.run_with_iobinding(binding)
    assert_same([binding.get_outputs()[0].numpy(), inputs["past"]], want, 2e-5, 2e-5)


def test_queries_that_share_a_state_and_its_history():
    check(feeds(2, 3, 4, 20, queries=6) | {"past": None}, queries=6, outputs=3)


@pytest.mark.parametrize("target", ["avx512", "neon"])
def test_transposed_states_of_sequences_that_lie_end_to_end(target):
    def ragged(*bounds):
        total = bounds[-1]
        inputs = {"q": normal(total, 1, 19), "k": normal(total, 1, 19)[::-1] / 9, "v": normal(total, 2, 70)}
        inputs |= {"bounds": np.int32(bounds), "decay": -abs(normal(total, 2)), "beta": abs(normal(total, 2))}
        return inputs | {"state": normal(len(bounds) - 1, 2, 70, 19)}

    runs = ragged(0, 3, 3, 7), ragged(0, 1)
    model = single_node("com.microsoft.GatedDeltaNet", runs[0], 2)
    check_kernel("linearattention", model, *runs, target=target, tolerance=2e-5)
