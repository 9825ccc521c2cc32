"""What a decoder remembers between steps: each cache is an input, and the output that replaces it."""

import json
import re
from dataclasses import dataclass

import numpy as np

from onnxjit.api.misuse import Misuse
from onnxjit.api.session import InferenceSession
from onnxjit.genai.config import FILE, Config
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array, DType
from onnxjit.model.manifest import Port
from onnxjit.settings import BUFFERED_INPUTS

# By the middle of their entries' keys in the config, with the names that they have by default.
_KEYS_AND_VALUES = {
    "_key_": ("past_key_values.%d.key", "present.%d.key"),
    "_value_": ("past_key_values.%d.value", "present.%d.value"),
    "_": ("", ""),  # both, stacked
}
_STATES = {"_conv_": ("past.%d.conv", "present.%d.conv"), "_recurrent_": ("past.%d.recurrent", "present.%d.recurrent")}


@dataclass(frozen=True)
class Cache:
    past: str
    present: str
    dtype: DType
    shape: tuple[int, ...]  # before the first token, for one sequence
    batch_axis: int
    has_rows: bool  # one for each token, on the last axis but one; otherwise it is a state of fixed size
    is_buffer: bool  # it may have spare rows, and is updated in place

    def zeros(self, batch: int, rows: int = 0) -> Array:
        shape = list(self.shape)
        shape[self.batch_axis] = batch
        if self.has_rows:
            shape[-2] = rows
        return np.zeros(shape, self.dtype)


def find_caches(config: Config, session: InferenceSession) -> list[Cache]:
    buffers = json.loads(session.get_modelmeta().custom_metadata_map[BUFFERED_INPUTS])
    outputs = {output.name for output in session.get_outputs()}
    caches = []
    for kind, (past, present) in (_KEYS_AND_VALUES | _STATES).items():
        past = config._get(f"model.decoder.inputs.past{kind}names", str, past)
        present = config._get(f"model.decoder.outputs.present{kind}names", str, present)
        pattern = re.escape(past).replace("%d", r"(\d+)", 1)
        for port in session._feeds.ports.values():
            if "%d" not in past or not (match := re.fullmatch(pattern, port.name)):
                continue
            output = present.replace("%d", match[1])
            if output not in outputs or port.dtype is None:
                raise Misuse(f"{FILE} pairs the input {port.name!r} with {output!r}, but the model has no such tensors")
            has_rows = kind in _KEYS_AND_VALUES
            shape, axis = _cache_shape(config, port, is_stacked=kind == "_") if has_rows else _state_shape(port)
            dtype = dtypes.from_name(port.dtype)
            caches.append(Cache(port.name, output, dtype, shape, axis, has_rows, has_rows and port.name in buffers))
    return caches


def _cache_shape(config: Config, port: Port, *, is_stacked: bool) -> tuple[tuple[int, ...], int]:
    """Layers may differ, so the config gives only the sizes that the model leaves open."""
    stack = (2,) if is_stacked else ()
    declared = port.shape or [None] * (len(stack) + 4)
    if len(declared) != len(stack) + 4:
        raise Misuse(f"the cache {port.name!r} must have rank {len(stack) + 4}, but has the shape {declared}")
    heads, size = (
        dim if isinstance(dim, int) else max(config._get(f"model.decoder.{key}", int), 0)
        for dim, key in ((declared[-3], "num_key_value_heads"), (declared[-1], "head_size"))
    )
    return (*stack, 1, heads, 0, size), len(stack)


def _state_shape(port: Port) -> tuple[tuple[int, ...], int]:
    declared = port.shape or []
    open_axes = [axis for axis, dim in enumerate(declared) if not isinstance(dim, int)]
    if not declared or len(open_axes) > 1:
        raise Misuse(f"the state {port.name!r} must have fixed sizes but for its batch, not {declared}")
    return tuple(dim if isinstance(dim, int) else 1 for dim in declared), next(iter(open_axes), 0)
