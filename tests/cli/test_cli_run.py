"""Inputs, outputs and errors, through `run` and `inspect`."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import parse

from onnxjit.cli.main import commands

SUM = "(int64[n,m] a, int64[n,m] b) => (int64[n,m] y) { y = Add(a, b) }"


@pytest.mark.parametrize("name", commands.commands)
def test_every_command_has_help(cli, name):
    outcome = cli(f"{name} --help")
    assert outcome.status == 0
    assert f"Usage: onnxjit {name}" in outcome.out


@pytest.mark.parametrize("source", ["x.npy", "x=x.npy", "x.npz", "data", "data/input_0.pb"])
def test_inputs_come_from_each_kind_of_file(cli, layer, source):
    x = np.load("x.npy")
    np.savez("x.npz", x=x)
    Path("data").mkdir()
    onnx.save_tensor(numpy_helper.from_array(x), "data/input_0.pb")
    (output,) = cli.report(f"run layer.onnx -i {source} -o y.npz")["outputs"]
    assert output["type"] == "float32[5,32]"
    assert output["max"] == pytest.approx(layer.max(), rel=1e-5)
    np.testing.assert_allclose(np.load("y.npz")["y"], layer, atol=1e-5)


def test_random_inputs_follow_dims_shapes_and_the_seed(cli, layer):
    first = cli.report("run layer.onnx --dim n=3")
    assert first["outputs"][0]["shape"] == [3, 32]
    assert first == cli.report("run layer.onnx --shape x=3,64")
    assert first != cli.report("run layer.onnx --dim n=3 --seed 1")
    assert "taking 1 as the size of n" in cli("run layer.onnx").err


def test_an_input_is_made_up_beside_files_only_when_asked(cli):
    onnx.save(parse(SUM), "sum.onnx")
    np.save("a.npy", np.full((2, 3), 4))
    assert "no file holds the inputs ['b']" in cli.error("run sum.onnx -i a=a.npy")
    assert "say which" in cli.error("run sum.onnx -i a.npy")
    report = cli.report("run sum.onnx -i a=a.npy --fill b=7")
    assert report["inputs"][1]["shape"] == [2, 3]
    assert report["outputs"][0]["first"] == [11] * 4


def test_outputs_of_every_kind_are_saved_and_are_valid_json(cli):
    text = """(float[2] x) => (float[2] file, string[2] words, bfloat16[2] narrow, seq(float[2]) both) {
        file = Log(x) words = Cast<to=8>(x) narrow = Cast<to=16>(x) both = SequenceConstruct(x, x) }"""
    onnx.save(parse(text), "kinds.onnx")
    assert cli.report("run kinds.onnx --fill x=-1 -o y.npz")["outputs"][0]["mean"] == "nan"
    saved = np.load("y.npz")
    assert list(saved) == ["file", "words", "narrow", "both.0", "both.1"]
    assert saved["narrow"].tolist() == [-1, -1]
    assert saved["words"].dtype.kind == "U"
    assert "list of 2" in cli("run kinds.onnx").out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run absent.onnx", "cannot open absent.onnx"),
        ("run x.npy", "a NumPy array"),
        ("inspect x.npy", "a NumPy array"),
        ("run layer.onnx -i absent.npy", "cannot read absent.npy"),
        ("run layer.onnx -i layer.onnx", "cannot read layer.onnx"),
        ("run layer.onnx -i .", "input_0.pb"),
        ("run layer.onnx --dim m=2", "no dim 'm'"),
        ("run layer.onnx --dim n=-2", "DIM=SIZE"),
        ("run layer.onnx --dim n=2,3", "only for compile"),
        ("run layer.onnx --fill x=many", "cannot make up the input 'x'"),
        ("run layer.onnx --shape x=2,3", "must be float32[?,64]"),
        ("run layer.onnx --target z80", "z80"),
        ("run layer.onnx -o absent/y.npz", "no folder absent"),
        ("run layer.onnx --colour", "--colour"),
        ("exec absent.py", "absent.py"),
        ("quantize layer.onnx small.onnx --mode static", "--calibration"),
    ],
)
def test_a_mistake_gets_one_line(cli, layer, line, cause):
    assert cause in cli.error(line)


@pytest.mark.parametrize("victim", ["split.onnx", "weights.bin", "link"])
@pytest.mark.parametrize("line", ["run split.onnx -o", "explain split.onnx --trace", "quantize split.onnx"])
def test_a_model_is_never_overwritten(cli, layer, line, victim):
    model = onnx.load("layer.onnx")
    onnx.save(model, "split.onnx", save_as_external_data=True, location="weights.bin")
    Path("link").hardlink_to("split.onnx")
    before = Path(victim).read_bytes()
    assert "will not overwrite" in cli.error(f"{line} {victim}")
    assert Path(victim).read_bytes() == before


def test_an_input_file_is_never_overwritten(cli, layer):
    assert "will not overwrite" in cli.error("run layer.onnx -i x=x.npy -o x.npy")


@pytest.mark.parametrize("command", ["run", "inspect", "verify", "explain", "bench --runs 1"])
def test_names_stay_text(cli, command):
    model = parse("(float[2] x) => (float[2] y) { y = Neg(x) }")
    name, (node,) = "[/bold]:smile:\x1b[2J\n", model.graph.node
    node.name = node.input[0] = model.graph.input[0].name = name
    node.output[0] = model.graph.output[0].name = f"{name}y"
    onnx.save(model, "names.onnx")
    assert r"[/bold]:smile:\x1b[2J\n" in cli(f"{command} names.onnx").out


def test_inspect_counts_operators_and_weights(cli, layer):
    report = cli.report("inspect layer.onnx")
    assert report["inputs"] == [{"name": "x", "type": "tensor(float)", "shape": ["n", 64]}]
    assert report["operators"] == {"MatMul": 1, "Relu": 1}
    assert report["weights"] == [{"type": "float", "tensors": 1, "elements": 2048, "bytes": 8192}]
    assert report["will_run"]


def test_inspect_describes_a_model_that_will_not_run(cli):
    onnx.save(parse("(float[2] x) => (float[2] y) { y = Frobnicate(x) }"), "odd.onnx")
    outcome = cli("inspect odd.onnx")
    assert outcome.status == 1
    assert "Frobnicate" in outcome.out
    assert "Frobnicate" in outcome.err
