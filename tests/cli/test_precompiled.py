"""Folders that `onnxjit compile --into` writes, and sessions that are served from them."""

import logging
import os
import shutil
import stat
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import parse

import onnxjit
from onnxjit import log
from onnxjit.codegen import processors
from onnxjit.engine import store
from onnxjit.runtime.cache import Folder
from onnxjit.runtime.plan import Plan

THIS = processors.this()
BASE, FOREIGN = ("x86-64", "armv8.4-a") if THIS.architecture == processors.X86 else ("armv8-a", "x86-64-v3")
FLOATS = np.random.default_rng(0).standard_normal((64, 64), np.float32)
# An If whose second branch has a size from data and an If of its own, and a size from data after it.
BRANCHES = """(float[n] x, bool first, bool second) => (y) {
    chosen = If(first) <
        then_branch = a () => (p) { p = Neg(x) },
        else_branch = b () => (q) {
            large = Greater(x, zero) kept = Compress(x, large)
            q = If(second) <then_branch = c () => (r) { r = Abs(kept) }, else_branch = d () => (s) { s = Neg(kept) }>
        }>
    at = NonZero(chosen) flat = Squeeze(at, axes) some = Gather(chosen, flat) y = Add(some, some)
}"""


def doubled(x, first, second):
    chosen = -x if first else x[x > 0] * (1 if second else -1)
    return 2 * chosen[chosen != 0]


@pytest.fixture
def branches(cli):
    onnx.save(parse(BRANCHES, zero=np.float32(0), axes=np.array([0])), "branches.onnx")
    np.savez("example.npz", x=np.arange(-3, 6, dtype=np.float32), first=True, second=True)


@pytest.fixture
def serve(monkeypatch):
    """Opens a session on the folder `compiled`, which must not warn and by default may not compile."""

    def serve(model="layer.onnx", options=None, compiles="never"):
        with monkeypatch.context() as patched:
            patched.setenv("ONNXJIT_PRECOMPILED", "compiled")
            patched.setenv("ONNXJIT_COMPILE", compiles)
            return onnxjit.InferenceSession(model, options)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield serve


def check(session, expected, rows=5):
    np.testing.assert_allclose(session.run(None, {"x": np.load("x.npy")[:rows]})[0], expected[:rows], atol=1e-4)


def plans(folder="compiled"):
    return [Plan.from_bytes(Folder(path.parent).read(path.name)) for path in Path(folder).glob("*/plan-*")]


def test_a_moved_folder_serves_without_llvm_or_onnx(cli, layer):
    previous = os.umask(0o077)
    try:
        (build,) = cli.report(f"compile layer.onnx --dim n=1,8 --into built/here --for {BASE}")["builds"]
    finally:
        os.umask(previous)
    assert build["serves"] == ["any n"]
    if os.name == "posix":
        assert {stat.S_IMODE(path.stat().st_mode) for path in Path("built").rglob("*")} == {0o755, 0o444}
    assert not Path("cache").exists()

    Path("built/here").rename("moved")
    code = """if True:
        import sys, numpy, onnxjit
        session = onnxjit.InferenceSession(open("layer.onnx", "rb").read())
        numpy.save("y.npy", session.run(None, {"x": numpy.load("x.npy")})[0])
        print(sorted({"onnx", "onnxjit.compiler", *["llvmlite.binding"] * int(sys.argv[1])} & set(sys.modules)))
    """
    is_linked_directly = sys.platform in ("linux", "win32") and THIS.architecture == processors.X86
    environment = os.environ | {"ONNXJIT_PRECOMPILED": "moved", "ONNXJIT_COMPILE": "never"}
    command = [sys.executable, "-c", code, str(int(is_linked_directly))]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("[]\n", "")
    np.testing.assert_allclose(np.load("y.npy"), layer, atol=1e-4)


@pytest.mark.posix
def test_another_user_is_served(cli, layer, serve, monkeypatch):
    cli.report("compile layer.onnx -i x.npy --into compiled")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1, raising=False)
    options = onnxjit.SessionOptions()
    options.add_session_config_entry("onnxjit.precompiled", "compiled")
    options.add_session_config_entry("onnxjit.cache", "0")
    monkeypatch.setenv("ONNXJIT_COMPILE", "never")
    check(onnxjit.InferenceSession("layer.onnx", options, ["CPUExecutionProvider"]), layer)


def save_sum(weights):
    """A model that needs another plan if `z` has one row."""
    onnx.save(parse("(float[n,64] x, float[m,1] z) => (y) { p = MatMul(x, w) y = Add(p, z) }", w=weights), "sum.onnx")


def test_a_miss_is_an_error_or_goes_to_the_cache(cli, serve, compilations):
    save_sum(FLOATS)
    cli.report(f"compile sum.onnx --dim n=3 --dim m=3 --into compiled --for {BASE}")
    before, feed = sorted(Path("compiled").rglob("*")), {"x": FLOATS[:3], "z": FLOATS[:1, :1]}
    with pytest.raises(onnxjit.errors.Fail, match=r"for \(float32\[3,64\], float32\[1,1\]\).*never.*compiled serves"):
        serve("sum.onnx").run(None, feed)
    for compiles in "auto", "never":
        (y,) = serve("sum.onnx", compiles=compiles).run(None, feed)
        np.testing.assert_allclose(y, FLOATS[:3] @ FLOATS + FLOATS[0, 0], atol=1e-4)
    assert len(compilations) == 2
    assert sorted(Path("compiled").rglob("*")) == before
    assert not list(Path("cache").glob("*/weights-*"))


def test_every_branch_and_count_is_covered(cli, branches, serve):
    (build,) = cli.report("compile branches.onnx --example example.npz --into compiled")["builds"]
    assert build["is_sampled"] and not build["missed_branches"]
    session = serve("branches.onnx")
    for numbers in [0, 0, 0], [0, 2, 0, 0], [-1, 2, 3, 0, 5]:
        for first, second in np.ndindex(2, 2):
            x = np.array(numbers, np.float32)
            feed = {"x": x, "first": np.array(first, bool), "second": np.array(second, bool)}
            np.testing.assert_array_equal(session.run(None, feed)[0], doubled(x, first, second))


def test_a_branch_that_fails_or_never_ends_is_no_obstacle(cli):
    text = """(float[n] x, bool c) => (y, z) {
        y = If(c) <then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Reshape(x, seven) }>
        z = Loop("", c, x) <body = step (int64 i, bool on, v) => (again, w) {
            again = If(on) <then_branch = d () => (r) { r = Not(on) }, else_branch = e () => (s) { s = Identity(on) }>
            strings = Cast<to=8>(v) w = Cast<to=1>(strings)
        }>
    }"""
    onnx.save(parse(text, seven=np.array([7])), "model.onnx")
    outcome = cli("compile model.onnx --dim n=3 --fill c=true --into compiled")
    assert outcome.status == 0 and "A branch is not covered" in outcome.out and "Reshape" in outcome.out


@pytest.mark.parametrize("count", [0, 2])
def test_a_loop_that_no_example_enters_is_reported(cli, count):
    text = """(int64 count, float[n] x) => (y) {
        y = Loop(count, "", x) <body = step (int64 i, bool on, v) => (again, w) { again = Identity(on) w = Neg(v) }>
    }"""
    onnx.save(parse(text), "model.onnx")
    (build,) = cli.report(f"compile model.onnx --dim n=3 --fill count={count} --into compiled")["builds"]
    assert build["missed_branches"] == ([] if count else ["Loop node 'y' had no iterations"])


def test_a_loop_without_iterations_has_the_shapes_of_its_body_or_is_a_miss(cli, serve):
    text = """(float[n] x, int64 count) => (rows) {
        rows = Loop(count, "") <body = step (int64 i, bool on) => (again, row) {
            again = Identity(on) row = Add(x, pair)
        }>
    }"""
    onnx.save(parse(text, pair=FLOATS[0, :2]), "model.onnx")
    cli.report("compile model.onnx --dim n=2 --fill count=3 --into compiled")
    session = serve("model.onnx")
    assert session.run(None, {"x": FLOATS[1, :2], "count": np.array(0)})[0].shape == (0, 2)
    with pytest.raises(onnxjit.errors.Fail, match="never"):
        session.run(None, {"x": FLOATS[1, :1], "count": np.array(0)})


def test_foreign_code_covers_the_same_programs_and_is_never_loaded(cli, serve):
    text = "(float[n,64] x) => (y) { p = MatMul(x, w) at = NonZero(p) f = Cast<to=1>(at) y = Mul(f, f) }"
    onnx.save(parse(text, w=FLOATS), "model.onnx")
    for _ in range(2):
        (foreign,) = cli.report(f"compile model.onnx --dim n=3 --into compiled --for {FOREIGN}")["builds"]
        assert len(plans()) == foreign["plans"] > 1
    if sys.platform == "linux":
        machine = 183 if THIS.architecture == processors.X86 else 62  # ELF's numbers for the two
        assert {code[18] for plan in plans() for code in plan.code.values()} == {machine}
    with pytest.raises(onnxjit.errors.Fail, match=f"built for another processor, {FOREIGN}, and this is"):
        serve("model.onnx")

    (own,) = cli.report(f"compile model.onnx --dim n=3 --into compiled --for {BASE}")["builds"]
    assert (own["plans"], own["serves"]) == (foreign["plans"], foreign["serves"])
    assert serve("model.onnx").run(None, {"x": FLOATS[:4]})[0].shape == (2, 4 * 64)


def test_the_best_processor_that_fits_is_chosen_and_weights_are_shared(cli, monkeypatch):
    onnx.save(parse("(int64[n] i) => (y) { y = Gather(table, i) }", table=FLOATS), "model.onnx")
    cli.report("compile model.onnx --dim n=3 --into compiled --for x86-64,x86-64-v4 --for x86-64-v3")
    assert len(plans()) == 3 and len(list(Path("compiled").glob("*/weights-*"))) == 1
    about = store.About.read(Folder(next(Path("compiled").iterdir())))
    for machine, best in ("x86-64-v2", "x86-64"), ("x86-64-v3+avxvnni", "x86-64-v3"), ("x86-64-v4+gfni", "x86-64-v4"):
        processor = processors.parse(machine)
        monkeypatch.setattr(processors, "this", lambda processor=processor: processor)
        assert about.best_processor().name == best


def test_strings_and_maps(cli, serve):
    text = """(string[n] words) => (y) {
        codes = ai.onnx.ml.LabelEncoder<keys_strings=["a", "b"], values_floats=[1.0, 2.0]>(words)
        column = Unsqueeze(codes, axes) y = ai.onnx.ml.ZipMap<classlabels_strings=["code"]>(column)
    }"""
    onnx.save(parse(text, axes=np.array([1])), "model.onnx")
    np.savez("example.npz", words=["a", "b", "a"])
    cli.report("compile model.onnx --example example.npz --into compiled")
    assert serve("model.onnx").run(None, {"words": np.array(["b", "a"])}) == [[{"code": 2}, {"code": 1}]]


def test_external_weights_are_part_of_the_model_and_are_not_copied(cli, serve):
    def save(scale):
        Path("weights").unlink(missing_ok=True)
        table = np.full((1 << 15, 64), scale, np.float32)
        model = parse("(int64[2] i) => (y) { y = Gather(table, i) }", table=table)
        onnx.save(model, "model.onnx", save_as_external_data=True, location="weights")

    save(1)
    cli.report("compile model.onnx --into compiled")
    assert serve("model.onnx").run(None, {"i": np.array([0, 9])})[0].sum() == 128
    assert not Path("cache").exists()
    save(2)
    with pytest.raises(onnxjit.errors.Fail, match="other external weights"):
        serve("model.onnx")


def test_a_file_that_changes_before_a_miss_is_refused(cli, serve):
    save_sum(np.ones((64, 1 << 15), np.float32))
    cli.report("compile sum.onnx --dim n=3 --dim m=3 --into compiled")
    session = serve("sum.onnx", compiles="auto")
    save_sum(np.zeros((64, 1 << 15), np.float32))
    with pytest.raises(onnxjit.errors.Fail, match="has changed"):
        session.run(None, {"x": FLOATS[:3], "z": FLOATS[:1, :1]})


def damage(pattern):
    def spoil(_):
        path = next(Path().glob(f"c*/*/{pattern}"))
        path.chmod(0o600)
        path.write_bytes(path.read_bytes()[:-1])

    return spoil


def another_release(monkeypatch):
    monkeypatch.setattr(store, "_release", lambda: "another")


def another_processor(monkeypatch):
    lesser = processors.parse(BASE)
    monkeypatch.setattr(store.processors, "this", lambda: lesser)


def another_user(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)


FAULTS = [
    (another_release, "another release"),
    (another_processor, "another processor"),
    (damage("plan-*"), "plan-.* is damaged"),
    (damage("weights-*"), "weights-.* is damaged"),
]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        *FAULTS,
        (damage("about"), "about is damaged"),
        (lambda _: next(Path().glob("compiled/*/weights-*")).unlink(), "weights is missing"),
        (lambda _: shutil.rmtree("compiled"), "cannot be read"),
        (lambda _: shutil.rmtree(next(Path("compiled").iterdir())), "no plans for a model with this content"),
    ],
)
def test_a_folder_that_cannot_be_used_gives_one_warning(cli, layer, serve, monkeypatch, spoil, reason):
    cli.report("compile layer.onnx --dim n=1,5 --into compiled")
    spoil(monkeypatch)
    with pytest.raises(onnxjit.errors.Fail, match=reason):
        session = serve()
        check(session, layer)
        check(session, layer, rows=1)
    with pytest.warns(UserWarning, match=f"compiled cannot serve layer.onnx: .*{reason}") as caught:
        session = serve(compiles="auto")
        check(session, layer)
        check(session, layer, rows=1)
    assert len(caught) == 1


def test_other_options_are_named(cli, layer, serve):
    cli.report("compile layer.onnx -i x.npy --no-optimise --into compiled")
    with pytest.raises(onnxjit.errors.Fail, match="built with optimise = False, not True"):
        serve()


@pytest.mark.parametrize(
    ("spoil", "reason"), [*FAULTS, pytest.param(another_user, "another user", marks=pytest.mark.posix)]
)
def test_a_cache_that_cannot_be_used_gives_one_warning(cli, layer, monkeypatch, spoil, reason):
    cli.report("compile layer.onnx -i x.npy")
    assert [(x["model"], x["usable"]) for x in cli.report("cache")["models"]] == [("layer.onnx", True)]
    spoil(monkeypatch)
    (entry,) = cli.report("cache")["models"]
    assert not entry["usable"] and "no: " in cli("cache").out
    with pytest.warns(UserWarning, match=f"cache cannot serve layer.onnx: .*{reason}") as caught:
        session = onnxjit.InferenceSession("layer.onnx")
        check(session, layer)
        check(session, layer, rows=1)
    assert [str(warning.message).endswith(entry["reason"]) for warning in caught] == [True]


def test_the_precompiled_folder_is_listed_and_never_cleared(cli, layer, monkeypatch):
    cli.report(f"compile layer.onnx -i x.npy --into compiled --for {BASE}")
    monkeypatch.setenv("ONNXJIT_PRECOMPILED", "compiled")
    (entry,) = cli.report("cache clear")["precompiled"]["models"]
    assert entry["usable"] and entry["processors"] == [BASE]


def test_compilations_are_logged(cli, layer, caplog, monkeypatch):
    def messages(severity):
        options = onnxjit.SessionOptions()
        options.log_severity_level = severity
        caplog.clear()
        check(onnxjit.InferenceSession("layer.onnx", options), layer)
        return caplog.messages

    monkeypatch.setenv("ONNXJIT_CACHE", "0")
    monkeypatch.setattr(log, "_default_severity", -1)
    assert not messages(-1)
    (message,) = messages(1)
    assert message.startswith("compiled layer.onnx for (float32[5,64]) in ")
    assert message.endswith(" s: no plan is stored for it")
    with caplog.at_level(logging.INFO, "onnxjit"):
        assert messages(-1) and not messages(2)
    onnxjit.set_default_logger_severity(0)
    assert messages(-1)

    monkeypatch.setenv("ONNXJIT_PRECOMPILED", "nowhere")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not messages(3)


def test_mistakes(cli, layer, monkeypatch):
    assert "x86-64-v3" in cli.error("compile layer.onnx --into compiled --for pentium")
    assert "avx512vnni" in cli.error("compile layer.onnx --into compiled --for x86-64-v4+dotprod")
    assert "--into" in cli.error("compile layer.onnx --for x86-64-v3")
    assert "--provider" in cli.error("compile layer.onnx --into compiled --provider webgpu")
    assert "missing.npz" in cli.error("compile layer.onnx --into compiled --example missing.npz")
    monkeypatch.setenv("ONNXJIT_COMPILE", "no")
    assert "auto or never" in cli.error("run layer.onnx")


@pytest.mark.parametrize(
    ("text", "dims", "served"),
    [
        ("(float[a,b] x) => (y) { y = Slice(t, zero, one) }", "a=3 --dim b=4", ["any a, any b"]),
        ("(float[n] x) => (y) { y = Add(x, t) }", "n=8", ["n 8"]),
        ("(float[n] x) => (y) { y = Reshape(x, rows) }", "n=8", ["n 4 or more in steps of 4"]),
        ("(float[n] x, float[m] z) => (y) { y = Add(x, z) }", "n=3 --dim m=3", ["any n = m"]),
        ("(float[n] x) => (y) { y = Squeeze(x) }", "n=1,2,5", ["any n"]),
        ("(float[n] x) => (y) { s = Shape(x) p = Slice(t, zero, s) y = Add(p, x) }", "n=5,3", ["n 1 to 8"]),
        ("(float[8] x) => (y) { y = Neg(x) }", None, ["inputs of the examples' shapes"]),
    ],
)
def test_the_report_of_served_inputs(cli, text, dims, served):
    constants = {"t": FLOATS[0, :8], "zero": np.array([0]), "one": np.array([1]), "rows": np.array([-1, 4])}
    onnx.save(parse(text, **constants), "model.onnx")
    report = cli.report(f"compile model.onnx --into compiled {f'--dim {dims}' if dims else ''}")
    assert report["builds"][0]["serves"] == served
