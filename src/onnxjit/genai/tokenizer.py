"""`Tokenizer`: between text and tokens, through the `tokenizers` library."""

import importlib
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from onnxjit.api.misuse import Misuse
from onnxjit.genai import documents, unsupported
from onnxjit.genai.config import Config
from onnxjit.genai.model import Model
from onnxjit.genai.tensor import Tensor
from onnxjit.graph.dtypes import Array

_FLAGS = {"true": True, "1": True, "false": False, "0": False}


def _configured_token(name: str) -> property:
    return property(lambda self: self._config._get(f"model.{name}", int))


class Tokenizer:
    def __init__(self, source: Model | Config | str | os.PathLike[str]) -> None:
        source = source._config if isinstance(source, Model) else source
        self._config = source if isinstance(source, Config) else Config(source)
        self._library = _load(self._config._folder / "tokenizer.json")
        settings = self._config._folder / "tokenizer_config.json"
        self._settings = documents.read_object(settings) if settings.exists() else {}
        self._options = {"add_special_tokens": False, "skip_special_tokens": True}

    bos_token_id = _configured_token("bos_token_id")
    # Where a call of a tool, and reasoning, begin and end.
    bot_token_id, eot_token_id = _configured_token("bot_token_id"), _configured_token("eot_token_id")
    bor_token_id, eor_token_id = _configured_token("bor_token_id"), _configured_token("eor_token_id")

    @property
    def eos_token_ids(self) -> Array:
        return np.array(self._config._end_tokens(), np.int32)

    @property
    def pad_token_id(self) -> int:
        return self._config._pad_token()

    def update_options(self, **options: bool | str) -> None:
        for name, value in options.items():
            if name not in self._options:
                raise Misuse(f"there is no tokenizer option {name!r}, only {list(self._options)}")
            if str(value).lower() not in _FLAGS:
                raise Misuse(f"the tokenizer option {name!r} must be true or false, not {value!r}")
            self._options[name] = _FLAGS[str(value).lower()]

    def encode(self, text: str) -> Array:
        try:
            str.encode(text)
        except UnicodeEncodeError as error:
            raise Misuse(f"the text is not Unicode: {error}") from error
        encoding = self._library.encode(text, add_special_tokens=self._options["add_special_tokens"])
        return np.array(encoding.ids, np.int32)

    def encode_batch(self, texts: Sequence[str]) -> Tensor:
        """Shorter ones end in pad tokens."""
        if isinstance(texts, str):
            raise TypeError("encode_batch takes a list of texts")
        if not (rows := [self.encode(text) for text in texts]):
            raise Misuse("there are no texts to encode")
        batch = np.full((len(rows), max(map(len, rows))), self.pad_token_id, np.int32)
        for padded, row in zip(batch, rows, strict=True):
            padded[: len(row)] = row
        return Tensor(batch)

    def decode(self, tokens: ArrayLike) -> str:
        """Tokens that are not in the vocabulary are left out."""
        ids = np.asarray(tokens).astype(np.int32).ravel()
        return self._library.decode(ids[ids >= 0].tolist(), self._options["skip_special_tokens"])

    def decode_batch(self, tokens: ArrayLike) -> list[str]:
        if (batch := np.asarray(tokens)).ndim != 2:
            raise Misuse(f"a batch of tokens must have rank 2, not {batch.ndim}")
        return [self.decode(row) for row in batch]

    def to_token_id(self, token: str) -> int:
        """-1 if it is not in the vocabulary."""
        found = self._library.token_to_id(token)
        return -1 if found is None else found

    def create_stream(self) -> "TokenizerStream":
        return TokenizerStream(self)

    def apply_chat_template(
        self,
        messages: str,
        *,
        template_str: str | None = None,
        tools: str | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """`messages` and `tools` are lists in JSON."""
        _require("jinja2")
        from onnxjit.genai import templates

        turns = documents.expect(documents.parse(messages, "messages"), list, "messages")
        variables = self._special_tokens() | {
            "messages": [*map(_with_plain_text, turns)],
            "tools": documents.parse(tools, "tools") if tools else None,
            "add_generation_prompt": add_generation_prompt,
        }
        return templates.render(template_str or self._template(has_tools=bool(tools)), variables)

    def _special_tokens(self) -> dict[str, Any]:
        entries = {name: entry for name, entry in self._settings.items() if name.endswith("_token")}
        tokens = {name: entry.get("content") if isinstance(entry, dict) else entry for name, entry in entries.items()}
        return {name: token for name, token in tokens.items() if isinstance(token, str)}

    def _template(self, *, has_tools: bool) -> str:
        folder = self._config._folder
        if (path := folder / "chat_template.jinja").exists():
            return documents.read_text(path)
        path = folder / "chat_template.json"
        template = (documents.read_object(path) if path.exists() else self._settings).get("chat_template")
        if isinstance(template, list):
            named = {str(entry.get("name")): entry.get("template") for entry in template if isinstance(entry, dict)}
            template = named.get("tool_use" if has_tools and "tool_use" in named else "default")
        if not isinstance(template, str):
            raise Misuse(f"{folder} has no chat template, in chat_template.jinja or tokenizer_config.json")
        return template


class TokenizerStream:
    """Decodes what continues a text. The library's streams fail on bytes that are not UTF-8, which models give."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # A decoder drops the space that a text starts with, so tokens are decoded after a word.
        self._word = tokenizer._library.encode("a", add_special_tokens=False).ids
        self._pending: list[int] = []

    def decode(self, token: int) -> str:
        """The text that this token completes, which is none in the middle of a character."""
        self._pending.append(operator.index(token))
        text = self._tokenizer.decode([*self._word, *self._pending])
        if text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._pending.clear()
        return text.removeprefix(self._tokenizer.decode(self._word))


def _with_plain_text(message: Any) -> Any:
    """OpenAI's API may give a message's content in parts, which the templates of text models do not expect."""
    parts = message.get("content") if isinstance(message, dict) else None
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        return message
    kinds = [str(part.get("type")) for part in parts]
    for kind in kinds:
        if any(medium in kind for medium in ("image", "video", "audio")):
            unsupported.refuse(f"a message's part of the type {kind!r}", unsupported.MEDIA)
    if any(kind != "text" for kind in kinds):
        return message
    return message | {"content": "".join(str(part.get("text", "")) for part in parts)}


def _require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Misuse(f"Tokenizer needs the package {module}: pip install 'onnxjit[genai]'") from error


def _load(path: Path) -> Any:
    """Releases before 1.0 serve too, since the transformers library may hold a program to them."""
    library, text = _require("tokenizers"), documents.read_text(path)
    try:
        tokenizer = library.Tokenizer.from_str(text)
        if hasattr(tokenizer, "compile"):
            tokenizer.padding = tokenizer.truncation = None
            return tokenizer.compile()
    except Exception as error:  # older releases raise no narrower class
        raise Misuse(f"cannot read {path}: {error}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
