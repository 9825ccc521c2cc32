"""These tests need a Vulkan driver, NVRTC and a C++ compiler: see `make test-gpu`.

With ONNXJIT_TEST_HARDWARE=1 (`make gpu`), they run on each provider for which this machine has a GPU instead.
"""

import host_cuda
import pytest
from gpu_support import CUDA, ON_HARDWARE, PROVIDERS, WEBGPU

from onnxjit.providers import registry


def pytest_generate_tests(metafunc):
    if "provider" in metafunc.fixturenames:
        metafunc.parametrize("provider", PROVIDERS, ids=registry.short_name)


def pytest_collection_modifyitems(items):
    if not PROVIDERS:
        raise pytest.UsageError("this machine has no GPU that onnxjit can use")
    for provider in {CUDA, WEBGPU} - {*PROVIDERS}:
        items[:] = [item for item in items if item.path.stem != f"test_{registry.short_name(provider)}"]


@pytest.fixture(autouse=True, scope="session")
def _cuda_on_the_host():
    with pytest.MonkeyPatch.context() as patch:
        if not ON_HARDWARE:
            host_cuda.install(patch)
        yield
