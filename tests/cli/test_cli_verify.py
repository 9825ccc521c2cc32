"""`onnxjit verify`. Faults are planted in this process, so onnxruntime, in its own, stays right."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from ort_files import converted
from support import parse

from onnxjit.cli import comparison, runners
from onnxjit.graph.operator import OPERATORS

PEER = "--against onnxruntime --seconds 0"
rng = np.random.default_rng(0)


def test_verify_passes_a_right_model(cli, layer):
    assert cli.report("verify layer.onnx -i x.npy")["agrees"]


def test_verify_gives_random_operators_the_same_numbers(cli):
    onnx.save(parse("(float[9] x) => (float[9] y) { r = RandomNormalLike(x) y = Add(x, r) }"), "noise.onnx")
    assert cli.report("verify noise.onnx")["agrees"]


@pytest.mark.parametrize(("op", "value"), [("Sin", "a"), ("Exp", "c"), ("Cos", "y")])
def test_verify_names_the_first_node_that_differs(cli, monkeypatch, op, value):
    text = "(float[n] x) => (float[n] y) { a = Sin(x) b = Neg(a) c = Exp(b) d = Add(c, a) y = Cos(d) }"
    onnx.save(parse(text), "chain.onnx")
    right = OPERATORS[op].evaluation
    monkeypatch.setattr(OPERATORS[op], "evaluation", lambda x: right(x) + 1)
    assert cli.error("verify chain.onnx --dim n=20").endswith(f"first differ at {op} node '{value}'")
    assert len(cli.report("cache")["models"]) == 1


@pytest.mark.parametrize(
    ("got", "expected", "error"),
    [
        ([math.nan, math.inf, 1.0], [math.nan, math.inf, 1.0], 0),
        ([math.nan], [1.0], math.inf),
        ([1.0], [math.nan], math.inf),
        ([1.5], [1.0], 0.25),
        ([1.0, 1.0], [1.0], math.inf),
        ([2**60], [2**60 + 1], math.inf),
        ([], [], 0),
    ],
)
def test_errors_are_measured(got, expected, error):
    assert comparison.error(np.array(got), np.array(expected)) == error
    assert comparison.error([{"key": np.array(got)}], [{"key": np.array(expected)}]) == error


@pytest.fixture
def skew(monkeypatch):
    """Scales and shifts the result of an operator that expands, which plain evaluation then gets wrong too."""

    def plant(op, scale=1.0, shift=0.0):
        right = OPERATORS[op].expansion
        OPERATORS[op].signature  # noqa: B018 (it is read off the expansion, and kept)
        monkeypatch.setattr(
            OPERATORS[op], "expansion", lambda b, *x, **y: b.Add(b.Mul(right(b, *x, **y), scale), shift)
        )

    return plant


def verdict(cli, line):
    outcome = cli(f"verify {line} --json")
    report = json.loads(outcome.out)
    assert outcome.status == (not report["passes"]) and not report["agrees"]
    return report["first_difference"]["node"], report["first_difference"]["cause"]


def test_onnxruntime_runs_in_another_process_and_both_are_timed(cli, layer):
    Path("layer.ort").write_bytes(converted(onnx.load("layer.onnx")))
    program = "import sys, onnxjit.cli.main as m; sys.exit(m.main(sys.argv[1:]) or 'onnxruntime' in sys.modules)"
    command = [sys.executable, "-c", program, *f"verify layer.ort -i x.npy {PEER}".split()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "x the speed of onnxruntime" in shown and "agrees with onnxruntime" in shown


def test_what_onnxruntime_cannot_run_is_an_error(cli):
    onnx.save(parse("(double[2] x) => (double[2] y) { y = Mish(x) }"), "m.onnx")
    assert "onnxruntime failed: onnxruntime.capi" in cli.error(f"verify m.onnx {PEER}")


def test_onnxjit_is_not_compared_with_itself(cli, layer, monkeypatch):
    Path("sitecustomize.py").write_text("import onnxjit; onnxjit.replace_onnxruntime()")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([os.getcwd(), *sys.path]))
    assert "compared with itself" in cli.error(f"verify layer.onnx -i x.npy {PEER}")


def test_a_wrong_expansion_is_found_inside_a_branch_and_behind_a_tie(cli, skew):
    model = parse(
        """(float[50] x, bool c) => (y, z) {
            a = Softsign(x) top, z = TopK(a, k)
            y = If<then_branch = t () => (u) { s = Neg(top) v = Softplus(s) u = Mul(v, w) },
                   else_branch = e () => (u) { u = Abs(top) }>(c)
        }""",
        k=np.int64([50]),
        w=rng.standard_normal((30, 50), np.float32),
    )
    model.graph.node[1].name = model.graph.node[2].attribute[0].g.node[0].name = "shared"
    onnx.save(model, "m.onnx")
    skew("Softplus", scale=1.01)
    assert cli.report("verify m.onnx --fill c=1")["agrees"]
    assert verdict(cli, f"m.onnx --fill c=1 {PEER}") == ("Softplus node 'v'", None)


@pytest.mark.parametrize(
    ("nodes", "node", "cause"),
    [
        ("all = Concat<axis=0>(x, a) top, i = TopK(all, k) y = Neg(i)", "TopK node 'top'", "a near tie"),
        ("i = Cast<to=7>(a) y = Add(i, i)", "Cast node 'i'", "a rounding step"),
        ("d = Sub(a, x) y = Mul(d, d)", "Sub node 'd'", "a growing rounding error"),
    ],
)
def test_rounding_that_a_node_makes_large_is_no_fault(cli, monkeypatch, nodes, node, cause):
    # Plain evaluation is off in the last digit, which ties make large.
    monkeypatch.setattr(OPERATORS["Abs"], "evaluation", lambda x: np.nextafter(x, np.where(x > 2, 0, 9), dtype="f"))
    onnx.save(parse(f"(float[3] x) => (y) {{ a = Abs(x) {nodes} }}", k=np.int64([6])), "m.onnx")
    np.save("x.npy", np.float32([1, 2, 3]))
    assert verdict(cli, "m.onnx -i x.npy") == (node, cause)


def test_a_fault_in_a_sensitive_node_is_one(cli, monkeypatch):
    onnx.save(parse("(float[9] x) => (y) { a = Abs(x) i = ArgMax(a) y = Neg(i) }"), "m.onnx")
    monkeypatch.setattr(OPERATORS["ArgMax"], "evaluation", OPERATORS["ArgMin"].evaluation)
    assert verdict(cli, "m.onnx") == ("ArgMax node 'i'", None)


@pytest.mark.parametrize(("shift", "cause"), [(0.004, "a rounding step"), (0.6, None)])
def test_a_few_quantisation_steps_are_no_fault_but_many_are(cli, skew, shift, cause):
    text = "(float[4000] x) => (y) { a = Softsign(x) q = QuantizeLinear(a, step, zero) y = Cast<to=1>(q) }"
    onnx.save(parse(text, step=np.float32(0.01), zero=np.int8(0)), "m.onnx")
    skew("Softsign", shift=shift / 100)
    node, found = verdict(cli, f"m.onnx {PEER}")
    assert (node, found) == ("QuantizeLinear node 'q'" if cause else "Softsign node 'a'", cause)


@pytest.mark.parametrize(("op", "operands"), [("RandomNormalLike", "x"), ("Dropout", "x, half, yes")])
def test_onnxruntime_is_given_the_random_numbers_that_were_drawn(cli, op, operands):
    text = f"(float[99] x) => (y) {{ r = {op}({operands}) y = Add(x, r) }}"
    onnx.save(parse(text, half=np.float32(0.5), yes=np.bool(True)), "noise.onnx")
    assert verdict(cli, f"noise.onnx {PEER}") == (f"{op} node 'r'", "random numbers")


def test_a_fault_that_watching_removes_is_one(cli, monkeypatch):
    """As one in a fused kernel is. This one strikes unless the value before it is an output."""

    def faulty(session, feed):
        results = right(session, feed)
        return results | {"y": results["y"] + 1} if "y" in results and "a" not in results else results

    right = runners.results_of
    monkeypatch.setattr(runners, "results_of", faulty)
    onnx.save(parse("(float[9] x) => (y) { a = Abs(x) y = Neg(a) }"), "m.onnx")
    assert verdict(cli, "m.onnx") == ("Neg node 'y'", None)


def test_narrow_floats_that_tie_only_once_they_are_shown_are_no_fault(cli):
    text = "(float16[4000] x) => (i, r) { a = Tanh(x) top, i = TopK(a, k) r = RandomNormal<shape=[2]>() }"
    onnx.save(parse(text, k=np.int64([500])), "m.onnx")
    assert verdict(cli, f"m.onnx {PEER}")[1] is not None


_CHOOSING = "a = Abs(row) all = Concat<axis=0>(row, a) top, i = TopK(all, k)"
_LOOPS = {
    "counted": f"""total, y = Loop<body = b (int64 n, bool go, int64[6] s) => (bool on, int64[6] t, int64[6] i) {{
        on = Identity(go) row = Gather(x, n) {_CHOOSING} t = Add(s, i) }}>(two, "", zeros)""",
    "conditional": f"""total, y = Loop<body = b (int64 n, bool go, int64[6] s) => (bool on, int64[6] t, int64[6] i)
        <int64 one = {{1}}> {{ on = Less(n, one) row = Gather(x, n) {_CHOOSING} t = Add(s, i) }}>("", yes, zeros)""",
    "scan": f"""total, y = Scan<num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[1],
        body = b (int64[6] s, float[3] row) => (int64[6] t, int64[6] i) {{ {_CHOOSING} t = Add(s, i) }}>(zeros, x)""",
}


def save_loop(kind):
    weights = {"k": np.int64([6]), "two": np.int64(2), "yes": np.bool(True), "zeros": np.zeros(6, np.int64)}
    onnx.save(parse(f"(float[2,3] x) => (total, y) {{ {_LOOPS[kind]} }}", **weights), "m.onnx")
    np.save("x.npy", np.float32([[1, 2, 3], [6, 4, 5]]))


@pytest.mark.parametrize("kind", _LOOPS)
def test_a_tie_inside_a_loop_is_no_fault(cli, monkeypatch, kind):
    monkeypatch.setattr(OPERATORS["Abs"], "evaluation", lambda x: np.nextafter(x, 9, dtype="f"))
    save_loop(kind)
    assert verdict(cli, "m.onnx -i x.npy") == ("TopK node 'total/0/top'", "a near tie")


def test_a_fault_in_a_later_iteration_is_found_behind_a_tie(cli, monkeypatch):
    monkeypatch.setattr(OPERATORS["Abs"], "evaluation", lambda x: np.nextafter(x, 9, dtype="f") + (x == 4))
    save_loop("counted")
    assert verdict(cli, "m.onnx -i x.npy") == ("Abs node 'total/1/a'", None)


def test_onnxruntime_runs_an_unrolled_loop(cli, skew):
    text = """(float[2,3] x) => (e, y) {
        none = SequenceEmpty()
        e, y = Loop<body = b (int64 n, bool go, seq(float[3]) s) => (bool on, seq(float[3]) t, float[3] u) {
            on = Identity(go) row = Gather(x, n) u = Softplus(row) t = SequenceInsert(s, u)
        }>(two, yes, none)
    }"""
    onnx.save(parse(text, opset=13, two=np.int64(2), yes=np.bool(True)), "m.onnx")
    skew("Softplus", scale=1.01)
    assert verdict(cli, f"m.onnx {PEER}") == ("Softplus node 'e/0/u'", None)


def test_a_tie_does_not_excuse_a_fault_that_unrolling_removes(cli, monkeypatch):
    def faulty(session, feed):
        results = right(session, feed)
        is_rolled = any(node.op_type == "Scan" for node in onnx.load(session._model_path).graph.node)
        return {name: value + is_rolled for name, value in results.items()}

    right = runners.results_of
    monkeypatch.setattr(OPERATORS["Abs"], "evaluation", lambda x: np.nextafter(x, 9, dtype="f"))
    monkeypatch.setattr(runners, "results_of", faulty)
    save_loop("scan")
    assert verdict(cli, "m.onnx -i x.npy") == ("Scan node 'total'", None)


def test_8_bit_floats_may_be_one_step_off_and_no_more(cli, monkeypatch):
    eight_bits = ml_dtypes.float8_e4m3fn
    text = "(float[4000] x) => (y) { a = Abs(x) q = QuantizeLinear(a, step, zero) y = DequantizeLinear(q, step, zero) }"
    onnx.save(parse(text, step=np.float32(0.01), zero=np.zeros((), eight_bits)), "m.onnx")
    monkeypatch.setattr(OPERATORS["Abs"], "evaluation", lambda x: abs(x) * 1.0005)
    assert verdict(cli, "m.onnx") == ("QuantizeLinear node 'q'", "a rounding step")
    assert not comparison.compare("y", np.array([1.5, 3], eight_bits), np.array([1, 2], eight_bits), 1e-3)["agrees"]


def test_a_bad_cast_is_named_before_onnxruntime_is_asked(cli):
    onnx.save(parse("(float[2] x) => (y) { y = Cast<to=99>(x) }"), "m.onnx")
    assert "Cast node 'y'" in cli.error(f"verify m.onnx {PEER}")
