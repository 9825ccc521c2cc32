import errno
import os
import shutil
import stat

import numpy as np
import onnx
import pytest
from runtime.serving import Dense, finish, start
from support import parse, session

import onnxjit
from onnxjit.files import write_atomically
from onnxjit.runtime import cache

# Its packed weights are large enough to be mapped.
DENSE = Dense(600)
# Many of these spoil the cache on purpose. The tests of precompiled folders hold what is said of that.
pytestmark = pytest.mark.filterwarnings("ignore:the cache .* cannot serve")


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_a_second_session_compiles_nothing(empty_cache, compilations):
    first = DENSE.check()
    assert DENSE.check().tobytes() == first.tobytes()
    DENSE.check(rows=77)
    assert len(compilations) == 1


def test_other_weights_are_another_model(empty_cache):
    for seed in range(2):
        Dense(32, seed).check()


@pytest.mark.parametrize("entry", ["manifest", "plan", "weights"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-40]),
        lambda path: path.write_bytes(path.read_bytes()[:20] + b"\x7f" * 8 + path.read_bytes()[28:]),
    ],
    ids=["lost", "emptied", "cut", "overwritten"],
)
def test_a_damaged_entry_is_replaced(empty_cache, compilations, entry, damage):
    expected, names = DENSE.check(), files(empty_cache)
    path = next(empty_cache.glob(f"*/{entry}*"))
    path.chmod(0o600)
    damage(path)
    for _ in range(2):
        assert DENSE.check().tobytes() == expected.tobytes()
    assert len(compilations) == (1 if entry == "manifest" else 2)
    assert files(empty_cache) == names


def test_an_entry_of_another_model_is_not_taken(empty_cache):
    Dense(32, 0).check()
    (first,) = empty_cache.iterdir()
    Dense(32, 1).check()
    (second,) = set(empty_cache.iterdir()) - {first}
    shutil.rmtree(second)
    shutil.copytree(first, second)
    Dense(32, 1).check()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
@pytest.mark.parametrize("call", ["mkdir", "replace"])
def test_a_full_or_read_only_cache_stops_nothing(empty_cache, monkeypatch, code, call):
    def refuse(*arguments, **options):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patched:
        patched.setattr(os, call, refuse)
        DENSE.check()
    assert files(empty_cache) == []


@pytest.mark.posix
def test_a_write_that_stops_halfway_leaves_nothing(empty_cache):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        Dense(600).check()
    """
    finish(start(code))
    assert {path.name.partition("-")[0] for path in files(empty_cache)} == {"about", "manifest", "plan"}
    DENSE.check()


def test_processes_fill_it_at_once(empty_cache, compilations):
    for process in [start("Dense(600).check()") for _ in range(3)]:
        finish(process)
    DENSE.check()
    assert not compilations


@pytest.mark.posix
def test_it_is_private_whatever_the_umask(empty_cache):
    previous = os.umask(0)
    try:
        DENSE.check()
    finally:
        os.umask(previous)
    assert {stat.S_IMODE(path.stat().st_mode) for path in [empty_cache, *empty_cache.rglob("*")]} == {0o400, 0o700}


@pytest.mark.parametrize("pattern", ["*", "*/plan*", "*/weights*"])
@pytest.mark.parametrize("permission", [stat.S_IWGRP, stat.S_IWOTH])
@pytest.mark.posix
def test_nothing_is_loaded_from_where_others_can_write(empty_cache, compilations, pattern, permission):
    DENSE.check()
    for path in empty_cache.glob(pattern):
        path.chmod(path.stat().st_mode | permission)
    DENSE.check()
    assert len(compilations) == 2


@pytest.mark.posix
def test_nothing_is_loaded_from_another_user(empty_cache, monkeypatch):
    entries = cache.DiskCache("key")
    entries.write("entry", [b"code"])
    assert entries.read("entry") == b"code"
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert entries.read("entry") is None


def test_a_link_in_the_place_of_a_folder_is_not_followed(empty_cache, tmp_path):
    entries, elsewhere = cache.DiskCache("key"), tmp_path / "elsewhere"
    entries.write("entry", [b"code"])
    entries.folder.rename(elsewhere)
    entries.folder.symlink_to(elsewhere)
    entries.write("other", [b"code"])
    assert entries.read("entry") is None
    assert os.listdir(elsewhere) == ["entry"]


def test_the_longest_unused_model_is_evicted(empty_cache, monkeypatch):
    models = [cache.DiskCache(key) for key in "abc"]
    for age, entries in enumerate(models):
        entries.write("entry", [bytes(1000)])
        os.utime(entries.folder, (age, age))
    (empty_cache / "not ours").write_bytes(bytes(5000))
    cache.DiskCache("a")
    monkeypatch.setenv("ONNXJIT_CACHE_BYTES", "2500")
    models[2].trim()
    assert [entries.folder.exists() for entries in models] == [True, False, True]
    assert (empty_cache / "not ours").exists()


def test_a_session_outlives_its_eviction(empty_cache, monkeypatch):
    model = parse("(float[n,600] x, float[m,600] z) => (y) { a = MatMul(x, w) y = Add(a, z) }", w=DENSE.weight)
    compiled, x = session(model), DENSE.feed(20)["x"]

    def check(compiled, z):
        np.testing.assert_allclose(compiled.run(None, {"x": x, "z": z})[0], x @ DENSE.weight + z, atol=1e-3)

    check(compiled, x)
    (folder,) = empty_cache.iterdir()
    monkeypatch.setenv("ONNXJIT_CACHE_BYTES", "0")
    Dense(32).check()
    assert not any(folder.glob("plan-*" if os.name == "nt" else "*"))  # Windows keeps a file that is mapped
    check(compiled, x)
    check(compiled, x[:1])  # its new plan refers to weights that the cache no longer has
    check(session(model), x[:1])


@pytest.fixture
def default_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("ONNXJIT_CACHE_DIR")
    monkeypatch.setattr(cache.platformdirs, "user_cache_dir", lambda *_, **__: tmp_path / "default")
    return tmp_path / "default"


def test_only_a_model_from_a_file_is_cached_by_default(default_cache, tmp_path):
    DENSE.check()
    assert not default_cache.exists()
    onnx.save(DENSE.model, tmp_path / "model.onnx")
    DENSE.check(onnxjit.InferenceSession(tmp_path / "model.onnx"))
    assert files(default_cache)


def test_it_can_be_turned_off(empty_cache, monkeypatch):
    options = onnxjit.SessionOptions()
    options.add_session_config_entry("onnxjit.cache", "0")
    DENSE.check(onnxjit.InferenceSession(DENSE.model.SerializeToString(), options))
    monkeypatch.setenv("ONNXJIT_CACHE", "0")
    DENSE.check()
    assert not empty_cache.exists()


def test_checkpoints_of_one_graph_are_evicted_one_by_one(empty_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE_BYTES", str(1 << 20))
    for seed in range(8):
        dense, path = Dense(300, seed), tmp_path / str(seed) / "model.onnx"
        path.parent.mkdir()
        onnx.save(dense.model, path, save_as_external_data=True, location="weights")
        dense.check(onnxjit.InferenceSession(path))
    assert sum(path.stat().st_size for path in files(empty_cache)) <= 1 << 20


@pytest.mark.parametrize("tidy", [lambda: cache.DiskCache("key"), lambda: cache.evict(cache.root(), 1 << 30)])
def test_only_the_drafts_of_killed_processes_are_removed(empty_cache, tidy):
    entries = cache.DiskCache("key")
    entries.write("entry", [b"code"])
    code = f"""
        from onnxjit.files import Path, write_atomically
        write_atomically(Path({str(entries.folder)!r}, "lost"), map(os._exit, [0]))
    """
    finish(start(code))
    assert len(files(empty_cache)) == 2

    def interrupted_by_tidying():
        tidy()
        yield b"more"

    write_atomically(entries.folder / "other", interrupted_by_tidying())
    assert [path.name for path in files(empty_cache)] == ["entry", "other"]
