"""`Generator`: a batch of sequences that grow a token at a time."""

from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from onnxjit.api.misuse import Misuse
from onnxjit.genai import unsupported
from onnxjit.genai.beams import Beams
from onnxjit.genai.decoder import Decoder
from onnxjit.genai.model import Model
from onnxjit.genai.sampling import Sampler, penalise
from onnxjit.graph.dtypes import Array


class GeneratorParams:
    def __init__(self, model: Model) -> None:
        self._options = model._search

    def set_search_options(self, **options: Any) -> None:
        self._options = self._options.updated(options)

    def get_search_options(self) -> dict[str, Any]:
        return asdict(self._options)

    def set_guidance(self, type: str, data: str, enable_ff_tokens: bool = False) -> None:  # noqa: A002
        if type or data:
            unsupported.refuse("GeneratorParams.set_guidance", "guidance by a grammar")

    set_speculative_options = unsupported.method("GeneratorParams.set_speculative_options", unsupported.SPECULATION)
    get_speculative_options = unsupported.method("GeneratorParams.get_speculative_options", unsupported.SPECULATION)


class Generator:
    """It has a row of tokens for each beam of each prompt. The decoder catches up with them when logits are needed."""

    def __init__(self, model: Model, params: GeneratorParams) -> None:
        self._options = options = params._options
        options.check(model._context_length)
        self._vocabulary_size = model._signature.vocabulary_size
        self._end_tokens = [token for token in model._config._end_tokens() if 0 <= token < self._vocabulary_size]
        self._pad_token = model._config._pad_token()
        self._rows = options.batch_size * options.num_beams
        self._decoder = Decoder(model._session, model._signature, self._rows, options.max_length)
        self._sampler = Sampler(options)
        self._tokens = np.zeros((self._rows, 0), np.int32)
        self._mask = np.zeros((self._rows, 0), bool)  # false where a prompt is padded
        self._next_tokens = np.zeros(self._rows, np.int32)
        self._start_turn()

    def _start_turn(self) -> None:
        self._logits: Array | None = None
        self._has_ended = np.zeros(self._rows, bool)
        self._is_rewound = False
        searches = self._options.batch_size if self._options.num_beams > 1 else 0
        self._beams = [Beams(self._options, self._end_tokens) for _ in range(searches)]

    def append_tokens(self, tokens: ArrayLike) -> None:
        """Add a prompt and run the model on it. In a batch, shorter prompts end in pad tokens."""
        self._require_running()
        options, new, length = self._options, np.asarray(tokens), self.token_count()
        if not new.size:
            raise Misuse("input_ids is empty")
        if new.size % options.batch_size:
            raise Misuse(f"{new.size} tokens do not divide among a batch_size of {options.batch_size}")
        if new.dtype.kind not in "iuf":
            raise TypeError(f"tokens must be integers, not {new.dtype}")
        new = new.reshape(options.batch_size, -1)
        if length + new.shape[1] > options.max_length:
            raise Misuse(f"a sequence of {length} + {new.shape[1]} tokens exceeds max length ({options.max_length})")
        if length and self._rows > 1:
            raise Misuse("a batch or a beam search takes tokens only once; call rewind_to(0) first")
        mask = np.ones(new.shape, bool)
        if options.batch_size > 1:
            mask[:, 1:] = np.logical_or.accumulate(new[:, :0:-1] != self._pad_token, 1)[:, ::-1]
        if (unknown := new[mask & ~((new >= 0) & (new < self._vocabulary_size))]).size:
            raise Misuse(f"the token {unknown[0]} is outside the vocabulary of {self._vocabulary_size}")
        self._start_turn()
        self._append(new.astype(np.int32).repeat(options.num_beams, 0), mask.repeat(options.num_beams, 0))
        self._next_tokens = self._tokens[:, -1]
        self._current_logits()

    def generate_next_token(self) -> None:
        """The token that ends the last sequence shows in `get_next_tokens`, but is not added to it."""
        self._require_running()
        if self._has_ended.all():
            self._next_tokens = np.full(self._rows, self._pad_token, np.int32)
            return
        self._resume()
        if self.token_count() >= self._options.max_length:
            raise Misuse(f"the sequence is already at max_length ({self._options.max_length})")
        logits = self._penalised_logits()
        self._next_tokens = self._extend_beams(logits) if self._beams else self._sample(logits)
        if not self._has_ended.all():
            self._append(self._next_tokens[:, None])

    def is_done(self) -> bool:
        self._require_running()
        return bool(self._has_ended.all()) or self.token_count() + self._is_rewound >= self._options.max_length

    def rewind_to(self, length: int) -> None:
        """Keep this many tokens. Unless tokens are appended next, generation resumes after the first one dropped."""
        if not 0 <= length <= self.token_count():
            raise Misuse(f"cannot rewind to {length} of {self.token_count()} tokens")
        if length == self.token_count():
            return
        if length and self._rows > 1:
            raise Misuse("a batch or a beam search can be rewound only to 0")
        self._start_turn()
        self._is_rewound = length > 0
        self._next_tokens = self._tokens[:, length] if length else np.zeros(self._rows, np.int32)
        self._tokens, self._mask = self._tokens[:, :length], self._mask[:, :length]
        self._decoder.rewind(length)

    def snapshot_state(self) -> None:
        """`rewind_to` reaches any length without one."""

    def token_count(self) -> int:
        return self._tokens.shape[1]

    def get_next_tokens(self) -> Array:
        return self._next_tokens.copy()

    def get_sequence(self, index: int) -> Array:
        """A beam search has `num_return_sequences` for each prompt, best first."""
        options = self._options
        prompt, rank = divmod(index, options.num_return_sequences)
        if not 0 <= prompt < options.batch_size:
            raise Misuse(f"there is no sequence {index}, only {options.batch_size * options.num_return_sequences}")
        rows = self._tokens[self._rows_of(prompt)]
        return (self._beams[prompt].ranked(rows) if self._beams else rows)[rank].copy()

    def get_logits(self) -> Array:
        """Those for the next token, before any penalty, as float32 [rows, 1, vocabulary]."""
        self._require_running()
        self._resume()
        return self._current_logits()[:, None].copy()

    def set_logits(self, logits: ArrayLike) -> None:
        given = np.array(logits, np.float32)
        if given.size != self._rows * self._vocabulary_size:
            raise Misuse(f"there must be {self._rows} x {self._vocabulary_size} logits, not {given.size}")
        self._logits, self._is_rewound = given.reshape(self._rows, -1), False

    def get_input(self, name: str) -> Array:
        return _copy_of("input", name, self._decoder.inputs.get(name))

    def get_output(self, name: str) -> Array:
        return _copy_of("output", name, self._decoder.output(name))

    def set_model_input(self, name: str, value: ArrayLike) -> None:
        """Give an input that is not one of a decoder's usual ones."""
        self._decoder.set_input(name, np.array(value))

    def set_runtime_option(self, key: str, value: str) -> None:
        """Any thread may set "terminate_session" to "1". Other keys mean nothing here."""
        if key == "terminate_session":
            if value not in ("0", "1"):
                raise Misuse(f"terminate_session must be '0' or '1', not {value!r}")
            self._decoder.run_options.terminate = value == "1"

    set_inputs = unsupported.method("Generator.set_inputs", unsupported.MEDIA)
    set_active_adapter = unsupported.method("Generator.set_active_adapter", unsupported.ADAPTERS)
    set_hidden_states = unsupported.method("Generator.set_hidden_states", unsupported.SPECULATION)
    get_speculative_stats = unsupported.method("Generator.get_speculative_stats", unsupported.SPECULATION)

    def _require_running(self) -> None:
        if self._decoder.run_options.terminate:
            raise Misuse("Session in Terminated state: set the runtime option terminate_session to '0' to go on")

    def _rows_of(self, prompt: int) -> slice:
        return slice(prompt * self._options.num_beams, (prompt + 1) * self._options.num_beams)

    def _append(self, tokens: Array, mask: Array | None = None) -> None:
        self._tokens = np.concatenate([self._tokens, tokens], 1)
        self._mask = np.concatenate([self._mask, np.ones(tokens.shape, bool) if mask is None else mask], 1)
        self._logits = None

    def _resume(self) -> None:
        """As in onnxruntime-genai, whose programs rewind to one token short of the prompt to get another answer."""
        if self._is_rewound:
            self._is_rewound = False
            self._append(self._next_tokens[:, None])

    def _current_logits(self) -> Array:
        if self._logits is None:
            if not self.token_count():
                raise Misuse("there are no tokens to go on from; call append_tokens first")
            # What is read in place of padding does not matter, but the pad token need not be in the vocabulary.
            tokens = self._tokens if 0 <= self._pad_token < self._vocabulary_size else self._without_padding()
            self._logits = self._decoder.advance(tokens, self._mask, self._options.chunk_size)
        return self._logits

    def _without_padding(self) -> Array:
        return np.where(self._tokens == self._pad_token, 0, self._tokens)

    def _penalised_logits(self) -> Array:
        options, logits = self._options, self._current_logits()
        is_short = self.token_count() < options.min_length
        if not is_short and options.repetition_penalty == 1 and not options.no_repeat_ngram_size:
            return logits
        logits = logits.copy()
        if is_short:
            logits[:, self._end_tokens] = -np.inf
        for row in np.flatnonzero(~self._has_ended):
            penalise(logits[row], self._tokens[row, self._mask[row]], options)
        return logits

    def _sample(self, logits: Array) -> Array:
        tokens = np.full(self._rows, self._pad_token, np.int32)
        for row in np.flatnonzero(~self._has_ended):
            tokens[row] = token = self._sampler.choose(logits[row])
            self._has_ended[row] = token in self._end_tokens
        return tokens

    def _extend_beams(self, logits: Array) -> Array:
        sources, tokens = np.arange(self._rows), np.full(self._rows, self._pad_token, np.int32)
        for prompt, beams in enumerate(self._beams):
            if not beams.is_done:
                rows = self._rows_of(prompt)
                parents, tokens[rows] = beams.extend(self._tokens[rows], logits[rows])
                sources[rows], self._has_ended[rows] = rows.start + parents, beams.is_done
        self._tokens = self._tokens[sources]
        self._decoder.reorder(sources)
        return tokens


def _copy_of(kind: str, name: str, array: Array | None) -> Array:
    if array is None:
        raise Misuse(f"the {kind} {name!r} was not found in the latest step")
    return array.copy()
