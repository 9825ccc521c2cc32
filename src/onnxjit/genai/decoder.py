"""Running a decoder step by step, with its caches."""

import numpy as np

from onnxjit.api.misuse import Misuse
from onnxjit.api.options import RunOptions
from onnxjit.api.session import InferenceSession
from onnxjit.api.values import OrtValue
from onnxjit.errors import Error
from onnxjit.genai.caches import Cache, find_caches
from onnxjit.genai.config import FILE, Config
from onnxjit.graph.dtypes import Array
from onnxjit.settings import POSITIONS

_LEAST_CAPACITY = 256
# These models rotate all of their keys by other angles once they are longer than this.
_LONG_ROPE_LENGTHS = {"phi3": 4096, "phimoe": 4096, "phi3small": 8192}


class Signature:
    """What a model's inputs and outputs mean."""

    def __init__(self, config: Config, session: InferenceSession) -> None:
        self.dtypes = {name: port.dtype for name, port in session._feeds.ports.items()}
        self.tokens, self.mask, self.positions = (
            config._get(f"model.decoder.inputs.{name}", str, name)
            for name in ("input_ids", "attention_mask", "position_ids")
        )
        if self.tokens not in self.dtypes:
            raise Misuse(f"the model has no input {self.tokens!r} for its tokens, only {list(self.dtypes)}")
        positions = session._feeds.ports.get(self.positions)
        # Qwen 3.5 takes a time, a height and a width for each token. In text, all three are its position.
        self.has_three_positions = positions is not None and len(positions.shape or ()) == 3
        self.caches = find_caches(config, session)
        if not self.caches:
            raise Misuse(f"none of the model's inputs is a cache by the names in {FILE}: {list(self.dtypes)}")
        self.logits = config._get("model.decoder.outputs.logits", str, "logits")
        outputs = {output.name: output for output in session.get_outputs()}
        self.gives_only_last_logits = outputs[self.logits].shape[1:2] == [1]
        # A state would take the padding in, and the last position's logits would be those of a pad token.
        self.takes_padding = all(cache.has_rows for cache in self.caches) and not self.gives_only_last_logits
        in_place = {cache.present for cache in self.caches if cache.is_buffer}
        self.fresh_outputs = [name for name in outputs if name not in in_place]
        self.vocabulary_size = config._get("model.vocab_size", int)
        self.long_rope_length = _LONG_ROPE_LENGTHS.get(config._get("model.type", str, ""))


class Decoder:
    """Its caches hold the first `length` tokens of each sequence. A step that fails leaves them so."""

    def __init__(self, session: InferenceSession, signature: Signature, batch: int, max_length: int) -> None:
        self._session, self._signature, self._batch, self._max_length = session, signature, batch, max_length
        self.run_options = RunOptions()
        self.length = 0
        self._has_long_rope = False
        self._buffers = [cache for cache in signature.caches if cache.is_buffer]
        self._replaced = [cache for cache in signature.caches if not cache.is_buffer]
        self._arrays = {cache.past: cache.zeros(batch) for cache in signature.caches}
        self._capacity = 0
        self._extra_inputs: dict[str, Array] = {}

        self._binding = session.io_binding()
        for name in signature.fresh_outputs:
            self._binding.bind_output(name)
        # Of the latest step.
        self.inputs: dict[str, Array] = {}
        self._outputs: dict[str, Array] = {}

    def advance(self, tokens: Array, mask: Array, chunk_size: int) -> Array:
        """Take in the tokens that are new, and give each sequence's logits for the next. `mask` is false at padding."""
        total = tokens.shape[1]
        is_padded = not mask.all()
        if (threshold := self._signature.long_rope_length) and (total > threshold) != self._has_long_rope:
            self._has_long_rope = total > threshold
            if not is_padded:
                self.rewind(0)
        self._reserve(total)
        if is_padded and not self.length and not self._signature.takes_padding:
            return self._read_apart(tokens, mask, chunk_size)
        if is_padded or self._has_long_rope or not chunk_size:
            chunk_size = total
        for stop in range(self.length + chunk_size, total, chunk_size):
            self._step(tokens[:, :stop], mask[:, :stop])
        return self._step(tokens, mask)

    def rewind(self, length: int) -> None:
        """Keep at most this many tokens. A recurrent state cannot go back, so it starts again."""
        if length >= self.length:
            return
        self.length = length if all(cache.has_rows for cache in self._replaced) else 0
        for cache in self._replaced:
            past = self._arrays[cache.past]
            self._arrays[cache.past] = past[..., : self.length, :] if cache.has_rows else cache.zeros(self._batch)
        self._outputs = {}

    def reorder(self, sources: Array) -> None:
        """Have each sequence go on from the past of another."""
        moved = np.flatnonzero(sources != np.arange(self._batch))
        for cache in self._buffers:
            buffer = self._arrays[cache.past]
            buffer[moved, :, : self.length] = buffer[sources[moved], :, : self.length]
        for cache in self._replaced:
            self._arrays[cache.past] = self._arrays[cache.past].take(sources, cache.batch_axis)
        self._outputs = {}

    def set_input(self, name: str, array: Array) -> None:
        """Give every step an input that is not one of the usual ones."""
        self._feed(name, array)
        self._extra_inputs[name] = array

    def output(self, name: str) -> Array | None:
        """An output of the latest step, unless the caches have changed since."""
        signature = self._signature
        if name == signature.logits and self._outputs and not signature.gives_only_last_logits:
            return self._all_logits()
        buffers = {cache.present: self._arrays[cache.past] for cache in self._buffers}
        return (buffers | self._outputs).get(name)

    def _step(self, tokens: Array, mask: Array) -> Array:
        signature, start = self._signature, self.length
        self._feed_as_declared(signature.tokens, tokens[:, start:])
        self._feed_as_declared(signature.mask, mask)
        if signature.positions in signature.dtypes:
            positions = np.maximum(mask.cumsum(1)[:, start:] - 1, 0)
            if signature.has_three_positions:
                positions = np.stack([positions] * 3)
            self._feed_as_declared(signature.positions, positions)
        for cache in self._replaced:
            self._feed(cache.past, self._arrays[cache.past])
        padding = mask[:, start:][:, ::-1].argmax(1)

        self._outputs = {}
        self._outputs = outputs = self._run(-1 - padding[:, None])
        logits = outputs[signature.logits]
        if logits.shape != (self._batch, 1, signature.vocabulary_size):
            raise Misuse(f"the logits have the shape {logits.shape}, but vocab_size is {signature.vocabulary_size}")
        self._arrays |= {cache.past: outputs[cache.present] for cache in self._replaced}
        self.length = tokens.shape[1]
        return logits[:, 0].astype(np.float32, copy=False)

    def _read_apart(self, tokens: Array, mask: Array, chunk_size: int) -> Array:
        """Read each prompt of a batch by itself, and put their caches together."""
        total, logits = tokens.shape[1], []
        self._arrays |= {cache.past: cache.zeros(self._batch, total) for cache in self._replaced}
        for row, count in enumerate(mask.sum(1).tolist()):
            alone = Decoder(self._session, self._signature, 1, count)
            alone.run_options = self.run_options
            for name, array in self._extra_inputs.items():
                alone.set_input(name, array)
            logits.append(alone.advance(tokens[row : row + 1, :count], mask[row : row + 1, :count], chunk_size))
            for cache in self._signature.caches:
                entry = np.moveaxis(self._arrays[cache.past], cache.batch_axis, 0)[row]
                filled = entry[..., :count, :] if cache.has_rows else entry
                filled[...] = alone._arrays[cache.past].squeeze(cache.batch_axis)
        self.length = total
        return np.concatenate(logits)

    def _all_logits(self) -> Array:
        """A step computes them for one position. Run again, it writes the same rows to the caches."""
        count = self.inputs[self._signature.tokens].shape[1]
        if count == 1:
            return self._outputs[self._signature.logits]
        return self._run(np.tile(np.arange(count), (self._batch, 1)))[self._signature.logits]

    def _run(self, positions: Array) -> dict[str, Array]:
        self._binding.bind_cpu_input(POSITIONS, positions[..., None].astype(np.int64))
        try:
            self._session.run_with_iobinding(self._binding, self.run_options)
        except Error as error:
            raise Misuse(str(error)) from error
        # They were bound first.
        pairs = zip(self._signature.fresh_outputs, self._binding.get_outputs(), strict=False)
        return {name: value.numpy() for name, value in pairs}

    def _feed(self, name: str, array: Array) -> None:
        self._binding.bind_cpu_input(name, array)
        self.inputs[name] = array

    def _feed_as_declared(self, name: str, array: Array) -> None:
        if name in self._signature.dtypes:
            self._feed(name, array.astype(self._signature.dtypes[name]))

    def _reserve(self, length: int) -> None:
        """Buffers grow with the text, since `max_length` is often a whole context of many gigabytes."""
        if length > self._capacity:
            capacity = min(max(2 * length, _LEAST_CAPACITY), self._max_length)
            for cache in self._buffers:
                self._move(cache, cache.zeros(self._batch, capacity))
            self._capacity = capacity

    def _move(self, cache: Cache, buffer: Array) -> None:
        buffer[:, :, : self.length] = self._arrays[cache.past][:, :, : self.length]
        self._arrays[cache.past] = buffer
        self._feed(cache.past, buffer)
        self._binding.bind_ortvalue_output(cache.present, OrtValue.ortvalue_from_numpy(buffer))
