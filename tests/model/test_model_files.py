"""Opening models and their external weights."""

import gc
import json
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from runtime.serving import finish, start
from support import parse

from onnxjit import errors
from onnxjit.model.load import load
from onnxjit.model.manifest import Manifest
from onnxjit.model.source import ModelSource

# Large enough for its file to be kept open, not held in memory.
LARGE = np.arange(1_200_000, dtype=np.float32)


def returning(weight):
    return parse("() => (float[n] w) {}", w=weight)


def with_external_weight(location, **entries):
    model = parse("() => (float[4] w) {}")
    weight = model.graph.initializer.add(name="w", data_type=1, dims=[4], data_location=onnx.TensorProto.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    return model.SerializeToString()


def weight_of(source):
    return load(source).graph.outputs[0].contents


@pytest.mark.parametrize("weight", [LARGE[:4], LARGE], ids=["small", "large"])
def test_a_replaced_file_does_not_leak_in(tmp_path, weight):
    path = tmp_path / "mon modèle.onnx"
    onnx.save(returning(weight), path)
    content, source = path.read_bytes(), ModelSource(path)
    onnx.save(returning(-weight), tmp_path / "new")
    os.replace(tmp_path / "new", path)
    assert source.digest == ModelSource(content).digest != ModelSource(path).digest
    assert source.read() == content
    np.testing.assert_array_equal(weight_of(source), weight)


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("change", [lambda file: file.write(b"x"), lambda file: file.truncate()])
def test_a_file_changed_in_place_does_not_leak_in(tmp_path, is_external, change):
    path = tmp_path / "model.onnx"
    onnx.save(returning(LARGE), path, save_as_external_data=is_external, location="data")
    source = ModelSource(path)
    source.external_digest(["data"] if is_external else [])
    with open(tmp_path / "data" if is_external else path, "r+b") as file:
        file.seek(100_000)
        change(file)
    np.testing.assert_array_equal(weight_of(source), LARGE)


@pytest.mark.posix
def test_the_file_is_closed_with_its_source(tmp_path):
    onnx.save(returning(LARGE), tmp_path / "model.onnx")
    gc.collect()
    before = os.listdir("/dev/fd")
    ModelSource(tmp_path / "model.onnx")
    assert os.listdir("/dev/fd") == before


@pytest.mark.parametrize("name", ["missing", ".", "pipe", "nul\0"])
@pytest.mark.posix
def test_only_regular_files_open(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(errors.NoSuchFile):
        ModelSource(tmp_path / name)


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("in_node", [True, False])
def test_a_large_weight_is_held_once(tmp_path, raw, in_node):
    model = parse("() => (float[n] w) {}")
    tensor = onnx.helper.make_tensor("w", 1, LARGE.shape, LARGE.tobytes() if raw else LARGE, raw)
    if in_node:
        model.graph.node.append(onnx.helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        model.graph.initializer.append(tensor)
    onnx.save(model, tmp_path / "model.onnx")
    tracemalloc.start()
    weight = weight_of(ModelSource(tmp_path / "model.onnx"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * LARGE.nbytes
    assert not weight.flags.owndata
    np.testing.assert_array_equal(weight, LARGE)


def test_external_weights_are_read_by_range_and_hashed(tmp_path):
    (tmp_path / "poids é").mkdir()
    (tmp_path / "model.onnx").write_bytes(with_external_weight("poids é/w", offset=9))
    digests = set()
    for weight in (LARGE[:4], LARGE[4:8]):
        (tmp_path / "poids é/w").write_bytes(bytes(9) + weight.tobytes() + bytes(3))
        source = ModelSource(tmp_path / "model.onnx")
        np.testing.assert_array_equal(weight_of(source), weight)
        digests.add(source.external_digest(load(source).manifest.external_files))
    assert len(digests) == 2


def test_external_weights_may_lie_past_two_gigabytes(tmp_path):
    with open(tmp_path / "w", "wb") as file:
        file.seek(1 << 31)
        file.write(LARGE[:4].tobytes())
    (tmp_path / "model.onnx").write_bytes(with_external_weight("w", offset=1 << 31))
    np.testing.assert_array_equal(weight_of(ModelSource(tmp_path / "model.onnx")), LARGE[:4])


@pytest.mark.parametrize("entries", [{"offset": 1}, {"offset": -1}, {"length": 12}, {"offset": "x"}, {"length": -16}])
def test_a_wrong_external_range_is_refused(tmp_path, entries):
    (tmp_path / "w").write_bytes(bytes(16))
    with pytest.raises(errors.InvalidGraph, match="'w'"):
        load(ModelSource(with_external_weight("w", **entries), folder=tmp_path))


@pytest.mark.parametrize("location", ["../other", "..\\other", "{}/other", "link", "up/other", "C:other", ""])
@pytest.mark.posix
def test_external_weights_stay_in_the_folder(tmp_path, location):
    folder = tmp_path / "m"
    folder.mkdir()
    (tmp_path / "other").write_bytes(bytes(16))
    (folder / "link").symlink_to("../other")
    (folder / "up").symlink_to("..")
    (folder / "model.onnx").write_bytes(with_external_weight(location.format(tmp_path)))
    with pytest.raises(errors.InvalidGraph, match="external"):
        load(ModelSource(folder / "model.onnx"))


def test_a_model_given_as_bytes_has_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "w").write_bytes(bytes(16))
    with pytest.raises(errors.NoSuchFile, match="bytes"):
        load(ModelSource(with_external_weight("w")))


@pytest.mark.posix
def test_a_hub_cache(tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    for name, blob, content in (("model.onnx", "a", with_external_weight("w")), ("w", "b", LARGE[:4].tobytes())):
        (tmp_path / "blobs" / blob).write_bytes(content)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    np.testing.assert_array_equal(weight_of(ModelSource(tmp_path / "snapshot/model.onnx")), LARGE[:4])


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS"),
        (b"PK\x03\x04" + bytes(5000), "zip"),
        (b'\x08\0\0\0\0\0\0\0{"a": 1}', "safetensors"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_other_files_are_named(content, kind):
    with pytest.raises(errors.InvalidProtobuf, match=kind):
        load(ModelSource(content))


def test_a_file_cut_anywhere_before_its_opsets_is_truncated():
    model = returning(LARGE[:1100])
    del model.opset_import[1:]
    whole = model.SerializeToString()
    for length in range(1, len(whole)):
        with pytest.raises(errors.InvalidProtobuf, match="truncated"):
            load(ModelSource(whole[:length]))


def test_a_manifest_survives_json():
    model = returning(LARGE[:4])
    model.metadata_props.add(key="character", value="é\n中")
    manifest = load(ModelSource(model.SerializeToString())).manifest
    assert manifest.custom_metadata == {"character": "é\n中"}
    assert Manifest.from_dict(json.loads(json.dumps(manifest.to_dict()))) == manifest


def test_opening_a_model_needs_no_slow_imports():
    code = "import sys, onnxjit.model.source, onnxjit.model.manifest; assert not {'onnx', 'ml_dtypes'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_loading_shares_the_onnx_package_without_importing_it(is_imported_first):
    code = f"""
import sys
{"import onnx" * is_imported_first}
import onnxjit.model.load
from onnxjit.model import official
assert {is_imported_first} or not {{"onnx", "ml_dtypes"}} & {{*sys.modules}}
assert official.defs.has_schema("Relu")
import onnx.parser
assert onnx.ModelProto is onnx.onnx_ml_pb2.ModelProto is official.ModelProto
assert onnx.onnx_cpp2py_export.defs is official.defs
assert onnx.onnx_cpp2py_export.__spec__.origin == official.EXTENSION_FILE
text = '<ir_version: 8, opset_import: ["": 18]> g (float[2] x) => (float[2] y) {{y = Relu(x)}}'
model = onnx.parser.parse_model(text)
onnx.checker.check_model(model, full_check=True)
"""
    subprocess.run([sys.executable, "-W", "error", "-c", code], check=True)


def test_other_work_is_done_only_while_a_large_file_is_first_copied(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "model.onnx").write_bytes(LARGE.tobytes())
    calls = []
    for _ in range(2):
        source = ModelSource(tmp_path / "model.onnx", may_cache=True, while_copying=lambda: calls.append(None))
        assert source.read() == LARGE.tobytes()
    assert len(calls) == 1


def test_a_name_that_protobufs_python_implementation_cannot_decode(monkeypatch):
    monkeypatch.setenv("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", "python")
    code = """
        import onnxjit
        damaged = Dense(4).model.SerializeToString().replace(b"Relu", b"Re\\xa7u")
        try:
            onnxjit.InferenceSession(damaged)
        except onnxjit.InvalidProtobuf as error:
            print(error)
    """
    assert "damaged" in finish(start(code))
