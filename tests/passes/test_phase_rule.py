import numpy as np
import pytest
from rewriting import model_of, operators, optimised
from support import assert_same, peer, plain, with_open_dims
from tracing import compiled

RULE = "give_real_bins_the_phase_pi"
STFT = "s = STFT(x, step, window)"
ATAN2 = """t = Transpose<perm=[0,2,1,3]>(s); re = Gather<axis=3>(t, first); im = Gather<axis=3>(t, second);
    ratio = Div(im, re); angle = Atan(ratio); up = Add(angle, pi); down = Sub(angle, pi);
    above = Greater(im, zero); turned = Where(above, up, down); left = Less(re, zero); y = Where(left, turned, angle)"""
FEEDS = {"x": np.random.default_rng(0).standard_normal((1, 1200, 1), np.float32) - 4}


def phases(length, spectrum=STFT, tail=ATAN2, **weights):
    constants = {"step": 50, "window": np.hanning(length).astype(np.float32), "first": 0, "second": 1, "zero": 0.0}
    return model_of(f"{spectrum}; {tail}", FEEDS, **constants | {"pi": np.pi} | weights)


@pytest.mark.parametrize("length", [20, 600])
def test_the_first_bin_has_the_phase_that_onnxruntime_gives(length):
    model = phases(length)
    want = plain(model, FEEDS)[0]
    for variant in (model, with_open_dims(model)):
        got = compiled(variant, FEEDS)[0]
        assert_same(got[:, 0], np.full_like(got[:, 0], np.pi))
        assert_same(got[:, 0], peer(model, FEEDS)[0][:, 0], atol=1e-4)
        assert_same(got[:, 1:-1], want[:, 1:-1], atol=1e-3)


@pytest.mark.parametrize("length", [16, 1024])
def test_a_power_of_two_is_left_alone(length):
    model = phases(length)
    got = compiled(model, FEEDS)[0][:, 0]
    assert_same(got, np.full_like(got, -np.pi))
    assert_same(got, peer(model, FEEDS)[0][:, 0])


def test_it_can_be_switched_off():
    assert "GreaterOrEqual" in operators(optimised(phases(20), FEEDS))
    assert "GreaterOrEqual" not in operators(optimised(phases(20), FEEDS, [RULE]))


def test_a_transform_spelt_as_a_convolution_is_left_alone():
    spectrum = "r = Transpose<perm=[0,2,1]>(x); c = Conv(r, w); u = Transpose<perm=[0,2,1]>(c); s = Unsqueeze(u, third)"
    model = phases(20, spectrum, w=np.float32([[[1] * 20], [[0] * 20]]), third=[2])
    assert "GreaterOrEqual" not in operators(optimised(model, FEEDS))


@pytest.mark.parametrize(
    ("old", "new"),
    [("Greater(im, zero)", "Greater(im, pi)"), ("Add(angle, pi)", "Add(angle, two)"), ("Div(im, re)", "Div(re, im)")],
)
def test_other_formulas_are_left_alone(old, new):
    assert "GreaterOrEqual" not in operators(optimised(phases(20, tail=ATAN2.replace(old, new), two=2.0), FEEDS))
