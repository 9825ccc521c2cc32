"""`Config`: a folder's `genai_config.json`, with the program's changes."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from onnxjit.genai import documents, unsupported
from onnxjit.genai.options import SearchOptions

_T = TypeVar("_T")
FILE = "genai_config.json"
LIBRARY = "model.decoder.session_options.custom_ops_library"
_PROVIDERS = "model.decoder.session_options.provider_options"


def _device_filter(name: str) -> Any:
    return unsupported.method(f"Config.{name}", "device filters")


class Config:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = Path(path).absolute()
        self._json = documents.read_object(self._folder / FILE)
        # The file may be a stranger's, and an option can name a library to load. So only the program gives options.
        self._providers: dict[str, dict[str, str]] = {name: {} for name, _ in _listed_providers(self._json)}
        self._library = ""
        self._model_data: dict[str, bytes] = {}

    def overlay(self, json: str) -> None:
        changes = documents.expect(documents.parse(json, "the overlay"), dict, "the overlay")
        SearchOptions().updated(_look_up(changes, "search", dict, {}))
        for name, options in _listed_providers(changes):
            self._providers.setdefault(name, {}).update(options)
        self._library = _look_up(changes, LIBRARY, str, self._library)
        self._json = _merged(self._json, changes)

    def append_provider(self, provider: str) -> None:
        self._providers.setdefault(provider.lower(), {})

    def set_provider_option(self, provider: str, name: str, value: str) -> None:
        self._providers.setdefault(provider.lower(), {})[name] = value

    def clear_providers(self) -> None:
        self._providers.clear()

    def add_model_data(self, filename: str, data: bytes | bytearray | memoryview) -> None:
        """Use these bytes in place of the folder's file."""
        self._model_data[filename] = bytes(memoryview(data))

    def remove_model_data(self, filename: str) -> None:
        self._model_data.pop(filename, None)

    def _get(self, path: str, kind: type[_T], default: _T | None = None) -> _T:
        """The entry at a dotted path. Without a default, it must be there."""
        return _look_up(self._json, path, kind, default)

    def _pad_token(self) -> int:
        return self._get("model.pad_token_id", int, next(iter(self._end_tokens()), 0))

    def _end_tokens(self) -> list[int]:
        given = self._get("model", dict).get("eos_token_id")
        tokens = given if isinstance(given, list) else [] if given is None else [given]
        return [documents.expect(token, int, f"model.eos_token_id in {FILE}") for token in tokens]

    from_package_ep = unsupported.method("Config.from_package_ep", "model packages")
    set_decoder_provider_options_hardware_device_type = _device_filter("set_decoder_provider_options_hardware_*")
    set_decoder_provider_options_hardware_device_id = set_decoder_provider_options_hardware_device_type
    set_decoder_provider_options_hardware_vendor_id = set_decoder_provider_options_hardware_device_type
    clear_decoder_provider_options_hardware_device_type = _device_filter("clear_decoder_provider_options_hardware_*")
    clear_decoder_provider_options_hardware_device_id = clear_decoder_provider_options_hardware_device_type
    clear_decoder_provider_options_hardware_vendor_id = clear_decoder_provider_options_hardware_device_type


def _look_up(root: dict[str, Any], path: str, kind: type[_T], default: _T | None) -> _T:
    parent, _, key = path.rpartition(".")
    value = (_look_up(root, parent, dict, {}) if parent else root).get(key)
    return documents.expect(default if value is None else value, kind, f"{path} in {FILE}")


def _listed_providers(root: dict[str, Any]) -> Iterator[tuple[str, dict[str, str]]]:
    for entry in _look_up(root, _PROVIDERS, list, []):
        for name, options in documents.expect(entry, dict, f"an entry of {_PROVIDERS}").items():
            yield name.lower(), documents.expect(options, dict, f"the options of {name!r}")


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new
