"""A model's inputs, read from files or made up."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import click
import numpy as np

from onnxjit import InferenceSession, NodeArg
from onnxjit.cli import display
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array, DType

Feed: TypeAlias = dict[str, Any]

_NUMPY_NAMES = {f"tensor({element.onnx_name})": element.numpy_name for element in dtypes.ELEMENTS}


@dataclass(frozen=True)
class FeedRecipe:
    files: tuple[str, ...]
    dims: Mapping[str, tuple[int, ...]]
    shapes: Mapping[str, tuple[int, ...]]
    fills: Mapping[str, str]
    seed: int

    def paths(self) -> list[Path]:
        paths = [_split(source)[1] for source in self.files]
        return [file for path in paths for file in (path.iterdir() if path.is_dir() else [path])]

    def one(self, session: InferenceSession) -> Feed:
        if any(len(sizes) > 1 for sizes in self.dims.values()):
            raise click.UsageError("--dim takes several sizes only for compile")
        return next(self.each(session.get_inputs()))

    def with_examples(self, examples: Sequence[str], ports: Sequence[NodeArg]) -> list[Feed]:
        """A feed from each example's files, and then one for each combination of the dims' sizes."""
        feeds = [next(replace(self, files=(*self.files, example), dims={}).each(ports)) for example in examples]
        return [*feeds, *self.each(ports)] if self.dims or not examples else feeds

    def each(self, ports: Sequence[NodeArg]) -> Iterator[Feed]:
        """A feed for each combination of the dims' sizes."""
        _require_known("input", [*self.shapes, *self.fills], [port.name for port in ports])
        _require_known("dim", self.dims, [dim for port in ports for dim in port.shape if isinstance(dim, str)])
        given = {name: value for source in self.files for name, value in read_feed(source, ports).items()}
        wanted = [port for port in ports if port.name not in given and not port.type.startswith("optional")]
        # Random numbers beside real data are more likely a mistake than a wish.
        if self.files and (missing := [port.name for port in wanted if port.name not in {*self.shapes, *self.fills}]):
            raise click.ClickException(f"no file holds the inputs {missing}; give them with --input, --fill or --shape")
        # An input that is made up beside files takes its named dims from them.
        found = {
            dim: size
            for port in ports
            for dim, size in zip(port.shape, getattr(given.get(port.name), "shape", ()), strict=False)
            if isinstance(dim, str)
        }
        self._note_guesses(wanted, {*found, *self.dims})
        random = np.random.default_rng(self.seed)
        for combination in itertools.product(*self.dims.values()):
            sizes = found | dict(zip(self.dims, combination, strict=True))
            yield given | {port.name: self._make_up(port, sizes, random) for port in wanted}

    def _note_guesses(self, ports: Sequence[NodeArg], known: set[str]) -> None:
        guessed = {
            dim or f"{port.name}[{axis}]": None
            for port in ports
            for axis, dim in enumerate(port.shape)
            if port.name not in self.shapes and not isinstance(dim, int) and dim not in known
        }
        if guessed:
            display.note(f"taking 1 as the size of {', '.join(guessed)}; choose with --dim or --shape")

    def _make_up(self, port: NodeArg, sizes: Mapping[str, int], random: np.random.Generator) -> Array:
        if port.type not in _NUMPY_NAMES:
            raise click.ClickException(f"cannot make up the input {port.name!r}, a {port.type}; give it with --input")
        dtype = dtypes.from_name(_NUMPY_NAMES[port.type])
        declared = tuple(dim if isinstance(dim, int) else sizes.get(dim or "", 1) for dim in port.shape)
        shape = self.shapes.get(port.name, declared)
        try:
            if port.name in self.fills:
                return np.full(shape, _scalar(self.fills[port.name], dtype), dtype)
            return _random(dtype, shape, random)
        except (ValueError, OverflowError) as error:
            raise click.ClickException(f"cannot make up the input {port.name!r}: {error}") from error


def _require_known(kind: str, names: Iterable[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise click.UsageError(f"the model has no {kind} {name!r}; it has {list(dict.fromkeys(known))}")


def _scalar(text: str, dtype: DType) -> Any:
    if dtype == dtypes.STRING:
        return text
    if dtype == dtypes.BOOL:
        return click.BOOL.convert(text, None, None)
    return int(text) if dtypes.is_integer(dtype) else float(text)


def _random(dtype: DType, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    if dtypes.is_float(dtype):
        return random.standard_normal(shape).astype(dtype)
    # Zeros and ones are valid as token ids, masks and indices alike.
    bits = random.integers(0, 2, shape)
    return (bits.astype(str) if dtype == dtypes.STRING else bits).astype(dtype)


def _split(source: str) -> tuple[str | None, Path]:
    name, equals, path = source.partition("=")
    return (name, Path(path)) if equals and not Path(source).exists() else (None, Path(source))


def read_feed(source: str, ports: Sequence[NodeArg]) -> Feed:
    """The inputs that `[NAME=]PATH` holds."""
    name, path = _split(source)
    try:
        if path.is_dir():
            return _read_test_data(path, ports)
        if path.suffix == ".npz":
            with np.load(path, allow_pickle=False) as archive:
                return dict(archive) if name is None else {name: archive[name]}
        if name is None and len(ports) != 1:
            raise ValueError(f"say which of {[port.name for port in ports]} it is, as in NAME={path}")
        name = name or ports[0].name
        if path.suffix == ".pb":
            return {name: _read_message(path, next((port.type for port in ports if port.name == name), "tensor"))}
        with path.open("rb") as file:
            return {name: np.lib.format.read_array(file, allow_pickle=False)}
    # NumPy, zipfile, zlib and protobuf each have their own exceptions for a damaged file.
    except Exception as error:
        raise click.ClickException(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _read_test_data(folder: Path, ports: Sequence[NodeArg]) -> Feed:
    numbered = {
        int(match[1]): path for path in folder.iterdir() if (match := re.fullmatch(r"input_(\d+)\.pb", path.name))
    }
    if not numbered or max(numbered) >= len(ports):
        raise ValueError(f"it must hold files from input_0.pb to input_{len(ports) - 1}.pb")
    return {ports[index].name: _read_message(path, ports[index].type) for index, path in numbered.items()}


def _read_message(path: Path, onnx_type: str) -> Any:
    import onnx
    from onnx import numpy_helper

    data = path.read_bytes()
    match onnx_type.partition("(")[0]:
        case "seq":
            return numpy_helper.to_list(onnx.SequenceProto.FromString(data))
        case "map":
            return numpy_helper.to_dict(onnx.MapProto.FromString(data))
        case "optional":
            return numpy_helper.to_optional(onnx.OptionalProto.FromString(data))
    return numpy_helper.to_array(onnx.TensorProto.FromString(data), str(path.parent))
