import os
import sys

import pytest
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")

# The fuzzer confines each trial with Linux's limits on a process.
collect_ignore = [] if sys.platform == "linux" else ["fuzz"]


def pytest_runtest_setup(item):
    for marker, is_met in {"linux": sys.platform == "linux", "posix": os.name == "posix"}.items():
        if item.get_closest_marker(marker) and not is_met:
            pytest.skip(f"it needs {marker}")


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["ONNXJIT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """The folder of a cache that this test has to itself."""
    monkeypatch.setenv("ONNXJIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    """A list that gets each region for which a plan is made."""
    from onnxjit.compiler import pipeline

    regions, plan = [], pipeline.plan
    monkeypatch.setattr(pipeline, "plan", lambda region, *others: regions.append(region) or plan(region, *others))
    return regions


@pytest.fixture
def mock(empty_cache):
    """The module of the mock provider, which is registered under two names."""
    import mock_provider

    from onnxjit.providers import registry

    names = mock_provider.MOCK, mock_provider.OTHER
    mock_provider.counts.clear()
    mock_provider.pieces.clear()
    for name in names:
        registry.register(name, mock_provider)
    yield mock_provider
    for name in names:
        registry.unregister(name)
