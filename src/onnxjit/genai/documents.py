"""Reading the JSON of a model's folder, and of callers."""

import json
from pathlib import Path
from typing import Any, TypeVar

from onnxjit.api.misuse import Misuse

_T = TypeVar("_T")
_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "a string", int: "an integer"}


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise Misuse(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def read_object(path: Path) -> dict[str, Any]:
    return expect(parse(read_text(path), str(path)), dict, str(path))


def parse(text: str, subject: str) -> Any:
    try:
        # Programs paste what people typed into JSON, line breaks and all.
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise Misuse(f"{subject} is not JSON: {error}") from error


def expect(value: Any, kind: type[_T], subject: str) -> _T:
    if type(value) is not kind:
        raise Misuse(f"{subject} is missing" if value is None else f"{subject} must be {_KINDS[kind]}")
    return value
