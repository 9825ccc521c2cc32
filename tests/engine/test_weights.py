"""A session owns its weights: it packs each once, holds one copy while it compiles, and outlasts its files."""

import tempfile

import numpy as np
import onnx
import pytest
from runtime.serving import finish, start
from support import parse

import onnxjit
from onnxjit.compiler.cpu.kernels.tiles import Tile

SIZE = 1100  # so that the file is too large to be held in memory
BROADCASTING = f"(float[n,{SIZE}] x, float[k,1] z) => (y) {{ p = MatMul(x, w) y = Add(p, z) }}"


def save(path, fill, **options):
    onnx.save(parse(BROADCASTING, w=np.full((SIZE, SIZE), fill, np.float32)), path, **options)


def first_output(compiled, rows, shifts):
    return compiled.run(None, {"x": np.ones((rows, SIZE), np.float32), "z": np.zeros((shifts, 1), np.float32)})[0][0, 0]


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("options", [{}, {"save_as_external_data": True, "location": "weights"}])
def test_saving_over_the_files_changes_nothing(empty_cache, tmp_path, is_warm, options):
    save(tmp_path / "model.onnx", 1, **options)
    for _ in range(1 + is_warm):
        compiled = onnxjit.InferenceSession(tmp_path / "model.onnx")
        assert first_output(compiled, 2, 2) == SIZE
    for path in (tmp_path / "model.onnx", tmp_path / "weights"):
        path.write_bytes(b"something else")
    assert first_output(compiled, 2, 1) == SIZE


@pytest.mark.parametrize("lacking", ["a cache", "a cache that can be written", "any folder that can be written"])
def test_saving_over_the_file_changes_nothing_without_a_cache(tmp_path, monkeypatch, lacking):
    path, folder = tmp_path / "model.onnx", tmp_path / "temporary"
    save(path, 1)
    folder.mkdir()
    monkeypatch.setenv("ONNXJIT_CACHE_DIR", str(path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(path if lacking.startswith("any") else folder))
    if lacking == "a cache":
        monkeypatch.setenv("ONNXJIT_CACHE", "0")
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda: pytest.fail("the disk was written to"))
    compiled = onnxjit.InferenceSession(path)
    assert first_output(compiled, 2, 2) == SIZE
    save(path, 0)
    assert first_output(compiled, 2, 1) == SIZE
    assert not any(folder.iterdir())


def test_a_damaged_copy_of_the_file_is_made_again(empty_cache, tmp_path):
    save(tmp_path / "model.onnx", 1)
    first_output(onnxjit.InferenceSession(tmp_path / "model.onnx"), 2, 2)
    for path in [*empty_cache.glob("*/file"), *empty_cache.glob("*/weights*")]:
        content = bytearray(path.read_bytes())
        content[1000:9000] = bytes(8000)
        path.chmod(0o600)
        path.write_bytes(content)
    compiled = onnxjit.InferenceSession(tmp_path / "model.onnx")
    (y,) = compiled.run(None, {"x": np.ones((2, SIZE), np.float32), "z": np.zeros((1, 1), np.float32)})
    assert (y == SIZE).all()


def test_a_later_plan_packs_nothing_again(empty_cache, tmp_path, compilations, monkeypatch):
    save(tmp_path / "model.onnx", 1)
    first_output(onnxjit.InferenceSession(tmp_path / "model.onnx"), 2, 2)
    monkeypatch.setattr(Tile, "pack", lambda *_: pytest.fail("a weight was packed again"))
    assert first_output(onnxjit.InferenceSession(tmp_path / "model.onnx"), 2, 1) == SIZE
    assert len(compilations) == 2


def test_compiling_holds_one_copy(empty_cache, tmp_path):
    layers = {f"w{i}": np.full((1024, 1024), 1 / (1024 + i), np.float32) for i in range(48)}
    chain = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(len(layers)))
    onnx.save(parse(f"(float[n,1024] x0) => (x{len(layers)}) {{ {chain} }}", **layers), tmp_path / "model.onnx")
    code = f"""
        import onnxjit, resource
        Dense(8).check()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        onnxjit.InferenceSession({str(tmp_path / "model.onnx")!r}).run(None, {{"x0": np.ones((1, 1024), np.float32)}})
        print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * (1 if sys.platform == "darwin" else 1024))
    """
    assert int(finish(start(code))) < 1.35 * sum(layer.nbytes for layer in layers.values())
