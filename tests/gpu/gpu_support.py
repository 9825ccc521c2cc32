"""Comparing runs on a GPU with plain evaluation."""

import os

import numpy as np
from support import assert_same, plain

import onnxjit
from onnxjit.providers import registry

CUDA, WEBGPU = "CUDAExecutionProvider", "WebGpuExecutionProvider"
ON_HARDWARE = os.environ.get("ONNXJIT_TEST_HARDWARE") == "1"
PROVIDERS = [name for name in (WEBGPU, CUDA) if not ON_HARDWARE or name in onnxjit.get_available_providers()]


def gpu_of(provider):
    return registry.device(registry.short_name(provider), 0)


def on_gpu(provider, model, *, strict=True):
    """A session. If it is strict, a node that would run on the CPU is an error."""
    options = onnxjit.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(strict)))
    session = onnxjit.InferenceSession(model.SerializeToString(), options, providers=[provider])
    session.disable_fallback()
    assert session.get_providers()[0] == provider
    return session


def check(provider, model, *feeds, rtol=0, atol=0, strict=True):
    session = on_gpu(provider, model, strict=strict)
    for feed in feeds:
        with np.errstate(all="ignore"):
            assert_same(session.run(None, feed), plain(model, feed), rtol, atol)
    return session


def reasons(session):
    """Why nodes were declined, by operator."""
    nodes = (node for piece in session.get_provider_graph_assignment_info() for node in piece.get_nodes())
    return {node.op_type: reason for node in nodes for reason in node.declined.values()}


def spy(monkeypatch, target, method):
    """A list that gets the arguments of each call."""
    calls, original = [], getattr(target, method)
    monkeypatch.setattr(target, method, lambda *args, **named: calls.append(args) or original(*args, **named))
    return calls
