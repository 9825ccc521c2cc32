import numpy as np
import pytest
from support import assert_same, loaded, peer, plain, run_with_kernels, session, single_node, with_open_dims
from tracing import compiled

from onnxjit.errors import Fail
from onnxjit.graph.dims import Expr, concrete
from onnxjit.graph.specialise import specialise


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize(("parts", "inverse", "onesided"), [(1, 0, 0), (1, 0, 1), (2, 0, 0), (2, 1, 0)])
@pytest.mark.parametrize("length", [None, np.int64(4), np.int64(9)])
def test_dft(parts, inverse, onesided, length):
    feeds = {"x": noise(2, 6, 3, parts), "length": length, "axis": np.int64(1)}
    model = single_node("DFT", feeds, inverse=inverse, onesided=onesided)
    for run in (plain, compiled):
        assert_same(run(model, feeds), peer(model, feeds), atol=1e-4)


@pytest.mark.parametrize("length", [8, 9])
def test_a_one_sided_transform_is_undone_by_its_inverse(length):
    feeds = {"x": noise(2, length, 1), "length": np.int64(length)}
    spectrum = feeds | {"x": plain(single_node("DFT", feeds, onesided=1), feeds)[0]}
    assert_same(plain(single_node("DFT", spectrum, onesided=1, inverse=1), spectrum), [feeds["x"]])


@pytest.mark.parametrize("shape", [(2, 50), (2, 50, 1)])
@pytest.mark.parametrize("onesided", [0, 1])
def test_stft(shape, onesided):
    feeds = {"x": noise(*shape), "step": np.int64(7), "window": noise(16)}
    model = single_node("STFT", feeds, onesided=onesided)
    for run in (plain, compiled):
        assert_same(run(model, feeds), peer(model, feeds), atol=1e-4)


@pytest.mark.parametrize("length", [16, 20, 400, 600])
def test_the_first_and_middle_bins_of_a_real_signal_are_real(length):
    feeds = {"x": noise(1, 700, 1) - 1, "step": np.int64(50), "window": np.hanning(length).astype(np.float32)}
    model = single_node("STFT", feeds, constants=["step", "window"])
    for run in (plain, compiled):
        assert not run(model, feeds)[0][:, :, [0, -1], 1].any()


def test_stft_leaves_the_number_of_frames_open():
    feeds = {"x": noise(1, 50, 1), "step": np.int64(7), "window": noise(16)}
    model = with_open_dims(single_node("STFT", feeds, constants=["step", "window"]))
    shape = specialise(loaded(model).graph, [feeds["x"]]).graph.outputs[0].shape
    assert isinstance(shape[1], Expr)
    assert tuple(map(concrete, shape)) == (1, 5, 9, 2)


@pytest.mark.parametrize(("step", "length", "cause"), [(0, 8, "must be positive"), (1, 51, "longer than the signal")])
def test_stft_refusals(step, length, cause):
    feeds = {"x": noise(1, 50, 1), "step": np.int64(step), "window": None, "length": np.int64(length)}
    with pytest.raises(Fail, match=cause):
        plain(single_node("STFT", feeds), feeds)


@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(op, periodic):
    feeds = {"size": np.int32(11)}
    model = single_node(op, feeds, opset=17, periodic=periodic)
    assert_same(plain(model, feeds), peer(model, feeds))


def test_mel_filters_of_a_speech_model():
    feeds = {"mels": np.int64(80), "n": np.int64(400), "rate": np.int64(16000)}
    feeds |= {"low": np.float32(20), "high": np.float32(7600)}
    model = single_node("MelWeightMatrix", feeds)
    assert_same(plain(model, feeds), peer(model, feeds))


@pytest.mark.parametrize(
    ("op", "operands"),
    [
        ("STFT", {"step": np.int64(160), "window": np.hanning(400).astype(np.float32)}),
        ("DFT", {"length": np.int64(64), "axis": np.int64(1)}),
    ],
)
def test_short_real_transforms_are_compiled_for_any_signal(op, operands):
    model = with_open_dims(single_node(op, {"x": noise(2, 900, 1)} | operands, constants=operands, onesided=1))
    for x in (noise(2, 900, 1), noise(1, 400 if op == "STFT" else 50, 1)):
        outputs, kinds = run_with_kernels(session(model), {"x": x})
        assert "numpy" not in kinds
        assert_same(outputs, plain(model, {"x": x}), atol=1e-4)
