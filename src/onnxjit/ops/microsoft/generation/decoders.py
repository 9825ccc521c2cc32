"""Feeding the subgraphs of GPT-2, T5 and Whisper, as onnxruntime's tools export them, and keeping their caches.

Each row is one beam of one prompt. A prompt is run once, and its results are then repeated for its beams.
"""

from abc import ABC, abstractmethod

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Declared
from onnxjit.graph.operator import Subgraph, require
from onnxjit.ops.common import require_rank, require_shape


class Decoder(ABC):
    """A decoder's inputs are its own few, its caches, and up to three that go with caches of a fixed capacity."""

    prompt: Array  # [batch, length]: what the sequences begin with
    _caches: list[Array]
    _offered: list[Array] | None = None
    _row_axis = 0

    def __init__(self, subgraph: Subgraph, first_cache: int, caches: int, beams: int, max_length: int) -> None:
        self._subgraph, self._beams, self._max_length = subgraph, beams, max_length
        declared = subgraph.declared_inputs
        self._extras = len(declared) - first_cache - caches
        require(caches > 0 and self._extras in (0, 1, 3), "the decoder's inputs do not match its outputs")
        self._declared_caches = [cache for _, cache in declared[first_cache : first_cache + caches]]

    @abstractmethod
    def first_logits(self) -> Array:
        """[rows, vocabulary] after the prompt."""

    @abstractmethod
    def _inputs(self, sequences: Array) -> list[Array]:
        """The inputs for the last token, up to the last cache."""

    def next_logits(self, sequences: Array, parents: Array | None, shared: int = 0) -> Array:
        """After one more token. `parents` are the rows that each row continues, if those are not its own.

        Each row's cache begins with `shared` tokens that its parent's has too.
        """
        used = sequences.shape[1] - 1
        if parents is not None:
            self._follow(parents, slice(shared, used))
        return self._run(self._subgraph, self._inputs(sequences), used)

    def _follow(self, parents: Array, differing: slice) -> None:
        (moved,) = np.nonzero(parents != np.arange(len(parents)))
        if not moved.size:
            return
        if not self._extras:
            self._caches = [cache.take(parents, self._row_axis) for cache in self._caches]
            return
        for cache in self._caches:
            rows = np.moveaxis(cache, self._row_axis, 0)[..., differing, :]
            rows[moved] = rows[parents[moved]]

    def _run(self, subgraph: Subgraph, inputs: list[Array], used: int) -> Array:
        """The caches themselves follow the beams, so to the subgraph each row is a search of one beam."""
        count = len(self._caches)
        if not self._extras:
            logits, *presents = subgraph(*inputs)
            self._caches = presents[:count]
            return last_logits(logits, len(inputs[0]))
        extras = [np.array([used], np.int32)]
        if self._extras == 3:
            extras += np.ones(1, np.int32), np.zeros((len(inputs[0]), 1, self._max_length), np.int32)
        if self._offered is not self._caches:
            self._offered = self._caches
            subgraph.offer(dict(enumerate(self._caches, 1)))
        logits, *presents = subgraph(*inputs, *extras)
        for cache, present in zip(self._caches, presents, strict=False):
            require_shape("a present that shares the past's buffer", present, cache.shape)
            if present is not cache:
                cache[...] = present
        return last_logits(logits, len(inputs[0]))

    def _empty_cache(self, declared: Declared, rows: int) -> Array:
        shape = declared.shape or ()
        require(len(shape) == 4 + self._row_axis, f"the decoder's caches must have rank {4 + self._row_axis}")
        heads, size = shape[-3], shape[-1]
        if heads is None or size is None:
            raise ValueError("the decoder's caches must state their number of heads and their size")
        capacity = self._max_length if self._extras else 0
        return np.zeros((*[2] * self._row_axis, rows, heads, capacity, size), declared.dtype)

    def _for_beams(self, x: Array, axis: int = 0) -> Array:
        is_repeated = x.shape[axis] == len(self.prompt) * self._beams
        return x if is_repeated else x.repeat(self._beams, axis)


def last_logits(logits: Array, rows: int) -> Array:
    require_rank("the logits", logits, 3)
    require(len(logits) == rows and logits.size > 0, "the logits must have a row for each sequence")
    return logits[:, -1].astype(np.float32)


def require_tokens(name: str, tokens: Array) -> None:
    require(tokens.dtype == dtypes.INT32 and tokens.ndim == 2, f"{name} must be an int32 matrix")
    require(tokens.size > 0, f"{name} must not be empty")


class DecoderOnly(Decoder):
    """Its inputs are the tokens, their positions and a mask. A cache holds both keys and values."""

    _row_axis = 1

    def __init__(
        self,
        decoder: Subgraph,
        init_decoder: Subgraph | None,
        input_ids: Array,
        mask: Array | None,
        pad: int,
        beams: int,
        max_length: int,
    ) -> None:
        super().__init__(decoder, 3, len(decoder.declared_outputs) - 1, beams, max_length)
        require_tokens("input_ids", input_ids)
        require_shape("attention_mask", mask, input_ids.shape)
        self.prompt, self._first = input_ids, init_decoder or decoder
        counts = [(len(graph.declared_inputs), len(graph.declared_outputs)) for graph in (self._first, decoder)]
        require(counts[0] == counts[1], "init_decoder must have the inputs and outputs of the decoder")
        is_real = input_ids != pad
        self._positions = np.where(is_real, is_real.cumsum(1) - 1, 0).astype(np.int32)
        self._prompt_mask = (is_real if mask is None else mask).astype(np.int32)
        self._padding = self._for_beams((~is_real).sum(1, np.int32, keepdims=True))

    def first_logits(self) -> Array:
        inputs = [self.prompt, self._positions, self._prompt_mask]
        stated_rows, *_ = self._first.declared_inputs[0][1].shape or (None,)
        if stated_rows is not None:
            inputs = [*map(self._for_beams, inputs)]
        self._caches = [self._empty_cache(declared, len(inputs[0])) for declared in self._declared_caches]
        logits = self._run(self._first, [*inputs, *self._caches], 0)
        self._caches = [self._for_beams(cache, 1) for cache in self._caches]
        self._prompt_mask = self._for_beams(self._prompt_mask)
        return self._for_beams(logits)

    def _inputs(self, sequences: Array) -> list[Array]:
        mask = np.ones(sequences.shape, np.int32)
        mask[:, : self.prompt.shape[1]] = self._prompt_mask
        return [sequences[:, -1:].copy(), sequences.shape[1] - 1 - self._padding, mask, *self._caches]


class EncoderDecoder(Decoder):
    """Its inputs are the tokens, some of the encoder's inputs and outputs, its own caches, and the encoder's.

    An encoder either gives only its keys and values, or takes the prompt too and does the decoder's first step.
    """

    def __init__(
        self,
        encoder: Subgraph,
        decoder: Subgraph,
        sources: dict[str, Array],
        prompt: Array,
        beams: int,
        max_length: int,
        outputs_per_layer: int = 2,
    ) -> None:
        """`sources` are the encoder's inputs, by the names that the decoder would have for them."""
        names = [name for name, _ in decoder.declared_inputs]
        self._shared = [name for name in names[1:4] if name in (*sources, "encoder_hidden_states")]
        self._own_caches = (len(decoder.declared_outputs) - 1) // outputs_per_layer * 2
        super().__init__(decoder, 1 + len(self._shared), 2 * self._own_caches, beams, max_length)
        require_tokens("decoder_input_ids", prompt)
        self.prompt, self._encoder, self._sources = prompt, encoder, sources
        self._takes_one_token = (decoder.declared_inputs[0][1].shape or ())[1:] == (1,)

    def first_logits(self) -> Array:
        inputs, count = [*self._sources.values()], self._own_caches
        takes_prompt = len(self._encoder.declared_inputs) > len(inputs)
        expected = (len(inputs) + 1, 2 + 2 * count) if takes_prompt else (len(inputs), count)
        found = len(self._encoder.declared_inputs), len(self._encoder.declared_outputs)
        require(found == expected, f"the encoder must have {expected[0]} inputs and {expected[1]} outputs")
        if not takes_prompt:
            self._keep(self._sources, self._encoder(*inputs))
            sequences = self._for_beams(self.prompt)
            self._caches = [self._empty_cache(declared, len(sequences)) for declared in self._declared_caches[:count]]
            return self.next_logits(sequences, None)
        logits, hidden, *presents = self._encoder(*inputs, self.prompt)
        self._keep(self._sources | {"encoder_hidden_states": hidden}, presents[count:])
        self._caches = [*map(self._first_cache, presents[:count])]
        return self._for_beams(last_logits(logits, len(self.prompt)))

    def _keep(self, offered: dict[str, Array], encoded: list[Array]) -> None:
        require(offered.keys() >= set(self._shared), "the decoder needs encoder_hidden_states, which the encoder lacks")
        self._context = [self._for_beams(offered[name]) for name in self._shared]
        self._encoded = [*map(self._for_beams, encoded)]

    def _first_cache(self, present: Array) -> Array:
        require_rank("the encoder's presents", present, 4)
        if self._extras:
            present = np.pad(present, [(0, 0), (0, 0), (0, max(self._max_length - present.shape[2], 0)), (0, 0)])
        return self._for_beams(present)

    def _inputs(self, sequences: Array) -> list[Array]:
        tokens = sequences[:, -1:] if self._takes_one_token else sequences
        return [tokens.copy(), *self._context, *self._caches, *self._encoded]
