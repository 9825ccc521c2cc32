"""Libraries that `onnxjit export` writes, built with this machine's C compiler."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from cli.test_precompiled import BASE, BRANCHES, FLOATS, FOREIGN, THIS
from exported import Handle, Library, Refusal, Tensor, make
from random_control import ControlGraph
from random_graphs import FEEDS
from support import parse, session

from onnxjit.codegen import processors

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="an export needs POSIX")

NETWORK = """(int64[n] ids, float[n,64] state) => (float[n,64] y, float[n,64] state) {
    rows = Gather(w, ids) sum = Add(rows, state) p = MatMul(sum, w) y = Softmax(p)
}"""
ROWS = """(int64 count, bool go, float[n] x) => (last, rows) {
    last, rows = Loop<body = b (int64 i, bool c, v) => (d, w, row) {
        d = Identity(c) w = Add(v, x) row = Concat<axis = 0>(w, x)
    }>(count, go, x)
}"""


@pytest.fixture
def export(cli):
    def export(model, *examples, options="", folder="out"):
        onnx.save(model, "model.onnx")
        for number, example in enumerate(examples):
            np.savez(f"{number}.npz", **example)
            options += f" --example {number}.npz"
        return cli.report(f"export model.onnx -o {folder} {options}")

    return export


def feed(rows):
    return {"ids": np.arange(rows) % 64, "state": np.random.default_rng(rows).standard_normal((rows, 64), np.float32)}


@pytest.fixture
def network(export):
    export(parse(NETWORK, w=FLOATS), feed(1), feed(9))
    return Library("out")


def assert_identical(got, want):
    assert [(x.dtype, x.shape, x.tobytes()) for x in got] == [(x.dtype, x.shape, x.tobytes()) for x in want]


def test_results_are_a_sessions_at_any_size_and_thread_count(network):
    compiled = session(parse(NETWORK, w=FLOATS))
    compiled.run(None, feed(1))

    def serve(threads):
        handle = Handle(network, threads)
        for rows in (1, 2, 9, 700, 33, 3000):
            assert_identical(handle.run(feed(rows)), compiled.run(None, feed(rows)))

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(serve, [0, 1, 3, 1000]))


@pytest.mark.parametrize("rows", [3, 500])
def test_outputs_may_be_the_next_inputs_and_outlast_a_failure(network, rows):
    handle, given = Handle(network), feed(rows)
    y, state = handle.call([Tensor.of(given["ids"]), Tensor.of(given["state"])])
    assert not np.shares_memory(state, given["state"])
    for _ in range(3):
        before, bad = y.copy(), np.full(rows, 64)
        with pytest.raises(Refusal):
            handle.call([Tensor.of(bad), Tensor.of(y)])
        y, state = handle.call([Tensor.of(given["ids"]), Tensor.of(y)])
        assert_identical([state], [before])


def test_bad_inputs_give_messages_and_leave_the_handle_sound(network):
    handle, good = Handle(network), feed(4)
    expected = handle.run(good)
    for bad, message in [
        ({"ids": np.int32([1, 2, 3, 4])}, "'ids' must have the element type 7, not 6"),
        ({"state": np.zeros((4, 63), np.float32)}, r"'state' must have the shape \[-1,64\], not \[4,63\]"),
        ({"state": np.zeros(4, np.float32)}, r"not \[4\]"),
        ({"ids": np.arange(3)}, r"no code for \(ids\[3\], state\[4,64\]\): it serves any n"),
        ({"ids": np.int64([0, 1, -77, 2])}, "Gather node 'rows' cannot run: .*-77"),
    ]:
        with pytest.raises(Refusal, match=message):
            handle.run(good | bad)
        assert_identical(handle.run(good), expected)
    for field, value, message in [("data", None, "no data"), ("rank", -1, "shape"), ("rank", 65, "shape")]:
        tensors = [*map(Tensor.of, good.values())]
        setattr(tensors[0], field, value)
        with pytest.raises(Refusal, match=message):
            handle.call(tensors)
    for size in (-4, 1 << 62):
        tensors = [*map(Tensor.of, good.values())]
        tensors[0].shape[0] = size
        with pytest.raises(Refusal, match="no valid shape"):
            handle.call(tensors)


def test_weights_that_are_damaged_or_another_exports_are_refused(network, export):
    export(parse(NETWORK, w=-FLOATS), feed(9), folder="other")
    sound = network.weights.read_bytes()
    for name, content in [("cut", sound[:-64]), ("flipped", sound[:999] + bytes([sound[999] ^ 1]) + sound[1000:])]:
        Path(name).write_bytes(content)
    Path("empty").touch()
    os.mkfifo("pipe")
    messages = {"cut": "size", "flipped": "checksum", "empty": "damaged", "other/model.weights": "not from the export"}
    for path, message in (messages | {"absent": "cannot open absent", "pipe": "regular", "out": "regular"}).items():
        with pytest.raises(Refusal, match=message):
            Handle(network, weights=Path(path))


def test_branches_and_sizes_from_data_that_no_example_took(export):
    model = parse(BRANCHES, zero=np.float32(0), axes=np.array([0]))
    export(model, {"x": np.arange(-3, 6, dtype=np.float32), "first": True, "second": True})
    handle, compiled = Handle(Library("out")), session(model)
    for x in ([0, 0, 0], [0, 2], [-1, -2, 3, 4, 5] * 9):
        for first, second in [(True, True), (False, True), (False, False)]:
            given = {"x": np.float32(x), "first": np.array(first), "second": np.array(second)}
            assert_identical(handle.run(given), compiled.run(None, given))


def test_a_loop_without_iterations_shapes_its_rows(export):
    model = parse(ROWS)
    export(model, {"count": 3, "go": True, "x": np.ones(5, np.float32)})
    handle, compiled = Handle(Library("out")), session(model)
    for count, size in [(0, 7), (4, 2), (0, 3), (20_000, 4)]:
        given = {"count": np.array(count), "go": np.array(True), "x": np.ones(size, np.float32)}
        assert_identical(handle.run(given), compiled.run(None, given))


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 5])
def test_random_control_flow(export, seed):
    graph = ControlGraph(seed)
    model, feeds = graph.model(), [*map(graph.feeds, range(FEEDS))]
    export(model, *feeds)
    handle, compiled = Handle(Library("out")), session(model)
    for given in feeds:
        assert_identical(handle.run(given), compiled.run(None, given))


PROGRAM = """
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>
#include "first/first.h"
#include "second/second.h"

int main(void) {
    float x[2] = {1, 2};
    int64_t two = 2, size = 3;
    first *a = first_open("first/first.weights", 3);
    second *b = second_open("second/second.weights", 3);
    first_tensor in[] = {{x, 1, 1, &two}}, out[1];
    second_tensor count[] = {{&size, 7, 0, NULL}}, range[1];
    if (first_run(a, in, out) || second_run(b, count, range)) return 1;
    printf("%g %d\\n", ((float *)out[0].data)[1], (int)((int64_t *)range[0].data)[2]);
    fflush(stdout);

    if (!fork()) {
        int status = first_run(a, in, out);
        first_close(a);
        _exit(status);
    }
    int status;
    wait(&status);

    struct rlimit limit = {1 << 30, 1 << 30};
    setrlimit(RLIMIT_AS, &limit);
    size = 1 << 28;
    printf("%d %s\\n", status, second_run(b, count, range) ? second_error(b) : "");
    size = 3;
    status = second_run(b, count, range);
    first_close(a);
    second_close(b);
    return status;
}
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on address space")
def test_two_exports_link_into_one_program_which_forks_and_runs_out_of_memory(export):
    export(parse("(float[n] x) => (y) { y = Neg(x) }"), {"x": FLOATS[0]}, options="--name first", folder="first")
    counting = parse("(int64 n) => (y) { y = Range(zero, n, one) }", zero=np.int64(0), one=np.int64(1))
    export(counting, {"n": 5}, options="--name second", folder="second")
    for name in ("first", "second"):
        make(name)
        assert subprocess.run(["./example"], cwd=name, capture_output=True, text=True).stdout.startswith("y: [")
    Path("main.c").write_text(PROGRAM)
    subprocess.run(
        ["cc", "main.c", "first/libfirst.a", "second/libsecond.a", "-lm", "-pthread", "-o", "main"], check=True
    )
    printed = subprocess.run(["./main"], capture_output=True, text=True, check=True, timeout=60).stdout
    assert printed.startswith("-2 2\n0 there is not enough memory")
    symbols = subprocess.run(["nm", "-D", "--defined-only", "first/libfirst.so"], capture_output=True, text=True).stdout
    ours = {line.split()[-1] for line in symbols.splitlines() if " _" not in line}
    assert ours == {f"first_{name}" for name in ("open", "run", "error", "close", "inputs", "outputs")}


def test_the_best_processor_that_runs_here_is_chosen(export, monkeypatch):
    model = parse(NETWORK, w=FLOATS)
    report = export(model, feed(9), options=f"--for {BASE},native")
    assert [build["processor"] for build in report["builds"]] == list(dict.fromkeys([THIS.name, BASE]))
    assert_identical(Handle(Library("out")).run(feed(40)), session(model).run(None, feed(40)))

    # A bit that is reserved stands for a feature that this processor lacks.
    lacking = (1, 0, 2, 1 << 16) if THIS.architecture == processors.X86 else (26, 0, 0, 1 << 31)
    monkeypatch.setattr(processors, "required_bits", lambda _: ([lacking], 0))
    export(model, feed(9), options=f"--for {BASE}", folder="newer")
    with pytest.raises(Refusal, match=f"lacks instructions that {BASE} has"):
        Handle(Library("newer"))


def test_names_stay_text(export):
    name = 'x */ #error \\ "%s%n ??/\né${name}'
    model = parse("(float[n] x, int64[m] i) => (float[m] y) { y = Gather(x, i) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = model.graph.node[0].name = name
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    export(model, {"x": FLOATS[0], "i": np.arange(3)})
    make("out")
    library = Library("out")
    assert library.outputs == [name]
    with pytest.raises(Refusal) as refusal:
        Handle(library).run({"x": FLOATS[0], "i": np.int64([1, 64])})
    assert repr(name) in str(refusal.value)


def test_what_needs_python_is_refused_by_name(cli):
    onnx.save(parse("(float[2] x) => (y) { noise = RandomNormalLike(x) y = Add(x, noise) }"), "random.onnx")
    assert "RandomNormalLike node 'noise'" in cli.error("export random.onnx -o out")
    onnx.save(parse("(float[2] x) => (string[2] y) { y = Cast<to = 8>(x) }"), "text.onnx")
    message = cli.error("export text.onnx -o out")
    assert "Cast node 'y'" in message and "tensor(string)" in message
    onnx.save(parse("(float[2] x) => (y, names) { y = Neg(x) }", names=np.array(["a"], object)), "labels.onnx")
    assert "holds strings" in cli.error("export labels.onnx -o out")
    assert not Path("out").exists()


def test_a_name_is_refused_if_c_has_it_and_otherwise_builds(cli, layer):
    for name in ("select", "sem", "add_text", "size_t", "private", "linux", "PINNED", "Makefile"):
        assert "already has a meaning" in cli.error(f"export layer.onnx -o out --name {name}")
    for name in ("weights", "results", "handle"):
        cli.report(f"export layer.onnx -o {name} --name {name}")
        make(name, "CFLAGS=-O0 -Wall -Werror")


def test_bad_requests_are_refused_and_lose_nothing(cli, layer):
    assert "type in C" in cli.error("export layer.onnx -o out --name my-model")
    assert "one architecture" in cli.error(f"export layer.onnx -o out --for {BASE},{FOREIGN}")
    Path("Makefile").write_text("all:\n")
    assert "will not overwrite Makefile" in cli.error("export layer.onnx -o .")
    shutil.copy("layer.onnx", "model.weights")
    Path("Makefile").unlink()
    assert "will not overwrite model.weights" in cli.error("export layer.onnx -o .")
    for _ in range(2):
        cli.report("export layer.onnx -o out")
