"""Files in onnxruntime's own format, and the layout that it saves convolutions in."""

import struct
import warnings

import flatbuffers
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from ort_files import converted
from support import assert_same, parse, peer, plain, session

import onnxjit
from onnxjit.model import protobuf
from onnxjit.model.source import ModelSource

pytestmark = pytest.mark.filterwarnings("ignore:.*NCHWc")
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(0, 0.2, shape).astype(np.float32)


def dense():
    return parse("(float[n, 40] x) => (float[n, 50] y) { p = MatMul(x, w) y = Relu(p) }", w=normal(40, 50))


def convolutions():
    """With padded channels, groups, a residual, and the broadcast of a squeeze and excitation."""
    return parse(
        """(float[n, 3, 12, 12] x) => (y, z) {
            a = Conv<pads=[1,1,1,1]>(x, first, bias) b = Relu(a) c = Conv<group=32, pads=[1,1,1,1]>(b, each)
            d = Conv<group=2>(c, halves) e = Add(d, b) f = GlobalAveragePool(e) g = Conv(f, square) h = Sigmoid(g)
            i = Mul(e, h) j = MaxPool<kernel_shape=[2,2], strides=[2,2]>(i) k = AveragePool<kernel_shape=[3,3]>(j)
            l = Resize<mode="linear">(k, , twice) m = Concat<axis=1>(l, l) o = Conv(m, narrow) p = Conv(o, last)
            y = Transpose<perm=[0,2,3,1]>(p)
            q = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(o, , twice) z = Tanh(q)
        }""",
        first=normal(32, 3, 3, 3),
        bias=normal(32),
        each=normal(32, 1, 3, 3),
        halves=normal(32, 16, 1, 1),
        square=normal(32, 32, 1, 1),
        twice=np.float32([1, 1, 2, 2]),
        narrow=normal(20, 64, 3, 3),
        last=normal(5, 20, 1, 1),
    )


def ports(opened):
    groups = opened.get_inputs(), opened.get_overridable_initializers(), opened.get_outputs()
    return [[(port.name, port.type, port.shape) for port in group] for group in groups]


def test_a_file_runs_by_path_and_as_bytes(tmp_path):
    model, feeds = dense(), {"x": normal(3, 40)}
    model.metadata_props.add(key="labels", value="é")
    (tmp_path / "model.ort").write_bytes(data := converted(model))
    for given in (tmp_path / "model.ort", data):
        opened = onnxjit.InferenceSession(given)
        assert ports(opened) == ports(session(model))
        assert opened.get_modelmeta().custom_metadata_map == {"labels": "é"}
        assert_same(opened.run(None, feeds), plain(model, feeds))


def test_large_weights_stay_in_the_file():
    (weight,) = protobuf.parse(ModelSource(converted(dense())).main).graph.initializer
    assert [entry.key for entry in weight.external_data] == [protobuf.IN_MODEL_FILE]


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL"])
def test_each_level_of_optimisation(level):
    model, feeds = convolutions(), {"x": normal(2, 3, 12, 12)}
    assert_same(onnxjit.InferenceSession(converted(model, level)).run(None, feeds), plain(model, feeds), 1e-4, 1e-5)


def test_rewrites_that_are_left_for_loading_are_ignored():
    model, feeds = convolutions(), {"x": normal(2, 3, 12, 12)}
    data = converted(model, **{"optimization.minimal_build_optimizations": "save"})
    assert_same(onnxjit.InferenceSession(data).run(None, feeds), plain(model, feeds), 1e-4, 1e-5)


def test_subgraphs_strings_sequences_maps_and_sparse_weights():
    model = parse(
        """(float[n, 2] x, int64 count, string[n] words, seq(float[2]) items, float[2] step) => (y, z, maps, item) {
            y = Loop<body = b (int64 i, bool go, float[n, 2] v) => (bool more, float[n, 2] w) {
                more = Identity(go) s = Add(v, step) w = Mul(s, sparse) }>(count, , x)
            z = StringConcat(words, suffix)
            maps = ai.onnx.ml.ZipMap<classlabels_strings=["a", "é"]>(y)
            item = SequenceAt(items, count)
        }""",
        suffix=np.array(["é!"], object),
        step=normal(2),
    )
    values, indices = numpy_helper.from_array(np.float32([3]), "sparse"), numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2]))
    feeds = {"x": normal(2, 2), "count": np.array(2), "words": np.array(["a", ""], object), "items": [*normal(3, 2)]}
    opened = onnxjit.InferenceSession(converted(model))
    assert [port.name for port in opened.get_overridable_initializers()] == ["step"]
    assert_same(opened.run(None, feeds), peer(model, feeds))


def in_blocks(block, filters, channels):
    """One convolution as a processor with such blocks would save it, and the same as it was."""
    weights, padded = normal(filters, channels, 2, 3), -(-filters // block) * block
    stored = np.pad(weights, [(0, padded - filters), (0, 0), (0, 0), (0, 0)])
    inner = block if channels >= block else 1
    stored = stored.reshape(-1, block, channels // inner, inner, 6).transpose(0, 2, 4, 3, 1)
    reorder = "com.microsoft.nchwc.ReorderInput" if channels >= block else "Identity"
    text = f"""(float[1, {channels}, 4, 4] x) => (y) {{ a = {reorder}(x) b = com.microsoft.nchwc.Conv(a, w)
        y = com.microsoft.nchwc.ReorderOutput<channels={filters}>(b) }}"""
    model = parse(text, w=stored.reshape(padded, channels, 2, 3))
    model.opset_import.add(domain="com.microsoft.nchwc", version=1)
    return model, parse(f"(float[1, {channels}, 4, 4] x) => (y) {{ y = Conv(x, w) }}", w=weights)


@pytest.mark.parametrize(("block", "filters", "channels"), [(8, 20, 16), (8, 16, 24), (16, 20, 16), (16, 16, 12)])
def test_the_block_size_is_read_off_the_shapes(block, filters, channels):
    saved, original = in_blocks(block, filters, channels)
    feeds = {"x": normal(1, channels, 4, 4)}
    with warnings.catch_warnings(action="error"):
        assert_same(session(saved).run(None, feeds), plain(original, feeds), 1e-4, 1e-5)


def test_a_block_size_that_is_assumed_is_warned_of():
    with pytest.warns(UserWarning, match="does not show for which processor"):
        session(in_blocks(16, 16, 16)[0])


def test_an_operator_that_would_see_the_blocks_is_refused():
    model, _ = in_blocks(8, 20, 16)
    model.graph.node.append(helper.make_node("Softmax", ["b"], ["unused"]))
    with pytest.raises(onnxjit.NotImplemented, match="applies Softmax to an image"):
        session(model)


def test_every_truncation_is_refused_or_harmless():
    model, feeds = parse("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=normal(2)), {"x": normal(2)}
    data, refusals = converted(model), 0
    for length in range(8, len(data), 3):
        try:
            assert_same(onnxjit.InferenceSession(data[:length]).run(None, feeds), plain(model, feeds))
        except onnxjit.InvalidProtobuf as error:
            refusals += "truncated or damaged ORT file" in str(error)
    assert refusals > len(data) // 4


def test_a_later_version_is_refused():
    version = struct.pack("<I", 1) + b"%d\0"
    with pytest.raises(onnxjit.NotImplemented, match="version 9 of the ORT format"):
        onnxjit.InferenceSession(converted(dense()).replace(version % 6, version % 9))


def nested(depth, copies):
    """A file in which each graph lists one node several times, and that node holds the next graph."""
    builder = flatbuffers.Builder()

    def table(fields, kind=0):
        builder.StartObject(13)
        builder.PrependInt32Slot(2, kind, 0)
        for field, offset in fields.items():
            builder.PrependUOffsetTRelativeSlot(field, offset, 0)
        return builder.EndObject()

    def vector(items):
        builder.StartVector(4, len(items), 4)
        for item in items:
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()

    graph = table({})
    for _ in range(depth):
        node = table({10: vector([table({7: graph}, onnx.AttributeProto.GRAPH)])})
        graph = table({2: vector([node] * copies)})
    builder.Finish(table({0: builder.CreateString("6"), 1: table({7: graph})}), b"ORTM")
    return bytes(builder.Output())


@pytest.mark.parametrize(("depth", "copies", "cause"), [(30, 10, "more than its size"), (2000, 1, "nested too deeply")])
def test_a_small_file_cannot_unfold_without_end(depth, copies, cause):
    with pytest.raises(onnxjit.InvalidProtobuf, match=cause):
        onnxjit.InferenceSession(nested(depth, copies))


@pytest.mark.parametrize("name", ["saved.ort", "saved.onnx"])
def test_what_is_saved_is_in_the_format_that_its_name_says(tmp_path, name):
    model, feeds, options = dense(), {"x": normal(3, 40)}, onnxjit.SessionOptions()
    options.optimized_model_filepath = tmp_path / name
    onnxjit.InferenceSession(data := converted(model), options)
    if name.endswith(".ort"):
        assert (tmp_path / name).read_bytes() == data
    else:
        assert_same(peer(onnx.load(tmp_path / name), feeds), plain(model, feeds))


def test_asking_for_the_format_by_a_config_entry_is_refused_too(tmp_path):
    options = onnxjit.SessionOptions()
    options.optimized_model_filepath = tmp_path / "saved.bin"
    options.add_session_config_entry("session.save_model_format", "ORT")
    with pytest.raises(onnxjit.NotImplemented, match="does not write the ORT format"):
        onnxjit.InferenceSession(dense().SerializeToString(), options)
    assert not list(tmp_path.iterdir())
