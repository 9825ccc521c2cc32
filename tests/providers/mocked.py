"""Sessions on the mock provider."""

from mock_provider import MOCK

import onnxjit


def on_mock(model, ops, *, config=None, **options):
    session_options = onnxjit.SessionOptions()
    for key, value in (config or {}).items():
        session_options.add_session_config_entry(key, value)
    session = onnxjit.InferenceSession(model.SerializeToString(), session_options, [(MOCK, {"ops": ops, **options})])
    session.disable_fallback()
    return session


def placement(session):
    """As in ["Mock: Add Mul", "CPU: Sin"]."""
    return [
        f"{piece.ep_name.removesuffix('ExecutionProvider')}: {' '.join(node.op_type for node in piece.get_nodes())}"
        for piece in session.get_provider_graph_assignment_info()
    ]
