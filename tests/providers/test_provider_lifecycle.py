"""Finding, making, caching and losing providers."""

import gc
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner
from mock_provider import MOCK
from mocked import on_mock, placement
from support import assert_same, parse

import onnxjit
from onnxjit.cli.explain import explain
from onnxjit.providers import directml, registry

pytestmark = pytest.mark.usefixtures("mock")

CPU = "CPUExecutionProvider"
X = np.float32([[1, -2, 3], [-4, 5, 6]])
MODEL = parse("(float[n,3] x) => (y) { a = Neg(x) y = Abs(a) }")


def start(providers=None, options=None):
    return onnxjit.InferenceSession(MODEL.SerializeToString(), options, providers)


def test_a_package_adds_a_provider_through_an_entry_point(tmp_path, monkeypatch):
    package = tmp_path / "acme-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    entries = "[onnxjit.providers]\nAcmeExecutionProvider = mock_provider\nBroken = no_such_module:factory\n"
    (package / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    assert "AcmeExecutionProvider" in onnxjit.get_available_providers()
    assert "Broken" in set(onnxjit.get_all_providers()) - set(onnxjit.get_available_providers())
    with pytest.warns(UserWarning, match="Broken.*no_such_module"):
        session = start(["Broken", ("AcmeExecutionProvider", {"ops": "Neg"})])
    assert_same(session.run(None, {"x": X}), [abs(X)])
    assert placement(session) == ["Acme: Neg", "CPU: Abs"]


def test_an_unlisted_provider_can_be_asked_for_by_name(mock):
    mock.counts["hidden"] = 1
    assert MOCK not in onnxjit.get_available_providers()
    assert start([MOCK]).get_providers() == [MOCK, CPU]


def test_an_unusable_provider_is_skipped_with_its_reason():
    with pytest.warns(UserWarning, match="its driver is missing"):
        assert start([(MOCK, {"fault": "create"})]).get_providers() == [CPU]


def test_directml_is_webgpu_over_direct3d(mock, monkeypatch):
    monkeypatch.setitem(registry._registered, registry.WEBGPU, mock)
    if sys.platform != "win32":
        with pytest.warns(UserWarning, match="Windows"):
            assert start([registry.DIRECTML]).get_providers() == [CPU]
    monkeypatch.setattr(directml, "_is_windows", lambda: True)
    assert registry.DIRECTML in onnxjit.get_available_providers()
    provider = registry.create(registry.DIRECTML, {"device_id": "1", "performance_preference": "default"})
    assert (provider.name, provider.options) == (registry.DIRECTML, {"backend": "D3D12", "device_id": "1"})


def test_session_options_choose_providers_and_survive_a_pickle():
    options = onnxjit.SessionOptions()
    assert not options.has_providers()
    with pytest.raises(onnxjit.InvalidArgument, match="Ghost"):
        options.add_provider("Ghost", {})
    options.add_provider(MOCK, {"off": "a_rule"})
    options.add_session_config_entry("ep.mockexecutionprovider.ops", "Abs")
    session = pickle.loads(pickle.dumps(start(options=options)))
    assert session.get_provider_options() == {MOCK: {"ops": "Abs", "off": "a_rule"}, CPU: {}}
    session.run(None, {"x": X})
    assert placement(session) == ["CPU: Neg", "Mock: Abs"]
    with pytest.warns(UserWarning, match="give way"):
        assert start([CPU], options).get_providers() == [CPU]


def test_options_and_identity_are_in_the_cache_key(mock):
    for ops, version, questions in [("Neg", 0, 1), ("Neg", 0, 1), ("Abs", 0, 2), ("Abs", 1, 3)]:
        mock.counts["version"] = version
        assert_same(on_mock(MODEL, ops).run(None, {"x": X}), [abs(X)])
        assert mock.counts["questions"] == questions


def test_a_delegate_is_loaded_once_and_goes_with_its_session(mock):
    session, before = on_mock(MODEL, "Neg"), set(mock.delegates)
    feeds = [np.full((rows, 3), -rows, np.float32) for rows in range(2, 40)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(session.run, [None] * len(feeds), [{"x": x} for x in feeds]))
    assert_same(results, [[abs(x)] for x in feeds])
    assert mock.counts["loads"] == 1
    del session
    gc.collect()
    assert set(mock.delegates) <= before


def test_a_delegate_is_profiled():
    events = []
    on_mock(MODEL, "Neg Abs").run(None, {"x": X}, onnxjit.RunOptions(observe=events.append))
    assert [(e.kernel, e.provider, e.nodes, e.multiply_adds) for e in events] == [
        ("mock", MOCK, ["Neg node 'a'", "Abs node 'y'"], X.size)
    ]


@pytest.mark.parametrize(
    ("fault", "message"),
    [("declined", "a bug"), ("load", "no firmware"), ("run", "device is gone"), ("shape", r"float32\[2, 3\]")],
)
def test_a_failing_provider_gives_way_to_the_cpu(fault, message):
    session = on_mock(MODEL, "Neg", fault=fault)
    with pytest.raises(onnxjit.EPFail, match=f"{MOCK}.*{message}"):
        session.run(None, {"x": X})
    session.enable_fallback()
    with pytest.warns(UserWarning, match=message):
        assert_same(session.run(None, {"x": X}), [abs(X)])
    assert session.get_providers() == [CPU]


def test_bad_data_is_not_the_providers_failure():
    session = on_mock(parse("(int64[n] i) => (y) { y = Gather(w, i) }", w=X), "Gather")
    with pytest.raises(onnxjit.Fail, match="Gather node 'y'"):
        session.run(None, {"i": np.int64([7])})


def test_explain_says_what_was_declined(tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL.SerializeToString())
    arguments = [str(tmp_path / "model.onnx"), "--provider", f"{MOCK}:ops=Neg", "--runs", "1"]
    assert "it has no Abs" in CliRunner().invoke(explain, arguments, catch_exceptions=False).output
    report = json.loads(CliRunner().invoke(explain, [*arguments, "--json"]).stdout)
    assert report["declined"] == [{"provider": MOCK, "reason": "it has no Abs", "nodes": ["Abs node 'y'"]}]
    assert {entry["provider"]: entry["pieces"] for entry in report["providers"]} == {MOCK: 1, CPU: 1}
