"""From a model and its examples to the folder that `make` turns into a library."""

import ctypes
import re
import string
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from onnxjit.api.feeds import FeedReader
from onnxjit.codegen import llvm
from onnxjit.codegen.function import Routine
from onnxjit.codegen.processors import Processor
from onnxjit.errors import Fail, InvalidArgument
from onnxjit.export import NOTICE, spelling
from onnxjit.export.image import Image
from onnxjit.export.weights import WeightFile
from onnxjit.files import write_atomically
from onnxjit.graph.operator import OPERATORS
from onnxjit.model.manifest import Manifest
from onnxjit.precompile.build import Build, Precompiler
from onnxjit.runtime.plan import Evaluation, Strings

_TEMPLATES = {"library.h": "{}.h", "library.c": "{}.c", "example.c": "example.c", "Makefile": "Makefile"}
_MAX_NAMED = 20
# The keywords of C and C++, the types and macros of their headers that a model might be called, and our other files.
_RESERVED = """
    alignas alignof and asm auto bitand bitor bool break case catch char class compl concept const consteval constexpr
    constinit continue decltype default delete do double else enum explicit export extern false float for friend goto if
    inline int long mutable namespace new noexcept not nullptr operator or private protected public register requires
    restrict return short signed sizeof static struct switch template this throw true try typedef typeid typename typeof
    union unsigned using virtual void volatile while xor
    argc argv EOF errno linux main std timespec timeval tm uint ulong unix ushort example Makefile makefile
"""
_PUBLIC_SUFFIXES = "", "_open", "_run", "_error", "_close", "_inputs", "_outputs", "_tensor", "_port"


class Export(NamedTuple):
    builds: list[Build]
    code_bytes: int
    weight_bytes: int


def export(
    precompiler: Precompiler,
    examples: Sequence[Mapping[str, Any]],
    processors: Sequence[Processor],
    name: str,
    folder: Path,
    announce: Callable[[Processor, Mapping[str, Any]], None],
) -> Export:
    """Nothing is written unless all of it can be made."""
    manifest = precompiler.manifest
    _check_request(name, processors)
    _check_destination(folder / file.format(name) for file in (*_TEMPLATES.values(), "{}_plans.h", "{}.weights"))
    inputs = _first_inputs(manifest, examples)
    with tempfile.TemporaryDirectory() as scratch:
        builds = []
        for processor in sorted(processors, key=lambda processor: processor.rank, reverse=True):
            builds.append(precompiler.build(Path(scratch), processor, examples, announce))
            _refuse_python(manifest, builds[-1])
        weights = WeightFile({key: weight for build in builds for key, weight in build.weights.items()})
        images = [Image(build, weights.offsets) for build in builds]
        objects = {}
        for number, (build, image) in enumerate(zip(builds, images, strict=True)):
            symbol = spelling.code_symbol(name, number)
            source = _as_one_module(symbol, [image.routines[routine] for routine in image.table])
            objects[f"{symbol}.o"] = llvm.compile_object(source, llvm.machine_for(build.processor))

        fields = {
            "notice": NOTICE,
            "name": name,
            "NAME": name.upper(),
            "objects": " ".join(objects),
            "input_count": len(manifest.inputs),
            "output_count": len(manifest.outputs),
            "ports": spelling.port_lines(manifest),
            "serves": spelling.escaped("; ".join(builds[0].served)),
            "example_arrays": spelling.example_arrays(inputs),
            "example_tensors": spelling.example_tensors(inputs, manifest.inputs),
        }
        tables = spelling.tables(name, manifest, weights, list(zip(builds, images, strict=True)))
        files = objects | {f"{name}_plans.h": f"/* {NOTICE} */\n\n{tables}".encode()}
        for template, written in _TEMPLATES.items():
            files[written.format(name)] = string.Template(_template(template)).substitute(fields).encode()

        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / f"{name}.weights", weights.pieces())
        for file, content in files.items():
            write_atomically(folder / file, [content])
    return Export(builds, sum(map(len, objects.values())), weights.size)


def _check_request(name: str, processors: Sequence[Processor]) -> None:
    if sys.platform == "win32":
        raise Fail("an exported library needs POSIX threads and mappings, so export it under WSL or on Linux")
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        raise InvalidArgument(f"the name {name!r} cannot be that of a type in C; use letters, digits and underscores")
    if taken := next(filter(_is_taken, (name + suffix for suffix in _PUBLIC_SUFFIXES)), None):
        raise InvalidArgument(f"the name {name!r} cannot be used, since {taken} already has a meaning in C or C++")
    if len({processor.architecture for processor in processors}) > 1:
        raise InvalidArgument("one library is for one architecture, so export the others into folders of their own")


def _is_taken(identifier: str) -> bool:
    # What the library's C declares outside its functions has an underscore or is in capitals.
    own = re.findall(r"\b(?:[A-Z]{2,}|[A-Za-z]\w*_\w+)\b", _template("library.c").replace("${NAME}", ""))
    is_in_libc = hasattr(ctypes.CDLL(None), identifier) or identifier.endswith("_t")
    return is_in_libc or identifier in own or identifier in _RESERVED.split()


def _template(file: str) -> str:
    return resources.files("onnxjit.export").joinpath("templates", file).read_text()


def _check_destination(paths: Iterable[Path]) -> None:
    for path in filter(Path.exists, paths):
        with path.open("rb") as file:
            beginning = file.read(2 * len(NOTICE))
        if NOTICE.encode() not in beginning:
            raise Fail(f"will not overwrite {path}, which an export did not write")


def _first_inputs(manifest: Manifest, examples: Sequence[Mapping[str, Any]]) -> list[Any]:
    read = [FeedReader(manifest).read(example) for example in examples]
    if overridden := [name for _, overrides in read for name in overrides]:
        raise Fail(f"an example overrides the weight {overridden[0]!r}, which is not among a library's inputs")
    return list(read[0][0])


def _refuse_python(manifest: Manifest, build: Build) -> None:
    details = (step.detail for plan in build.plans.values() for step in plan.steps)
    # A step that replaces values is generated code, with a fallback for what is unusual.
    evaluations = (detail for detail in details if isinstance(detail, Evaluation) and not detail.replaces)
    reasons = {x.label: OPERATORS[x.op].reason or x.reason for detail in evaluations for x in detail.operations}
    for port in (*manifest.inputs, *(port for port in manifest.outputs if port.type)):
        if not port.type.startswith("tensor") or port.dtype == "object":
            reasons[f"the value {port.name!r}"] = f"it is {port.type or 'untyped'}, and not a tensor of numbers"
    if any(isinstance(constant, Strings) for plan in build.plans.values() for _, constant in plan.constants):
        reasons["a constant"] = "it holds strings"
    named = [f"{what} ({reason})" for what, reason in reasons.items()]
    if len(named) > _MAX_NAMED:
        named[_MAX_NAMED:] = [f"and {len(named) - _MAX_NAMED} more"]
    if named:
        raise Fail(f"the model cannot be exported, since Python is needed for {'; '.join(named)}")


def _as_one_module(symbol: str, table: Sequence[Routine]) -> str:
    """IR whose only global name is that of a table of these routines, so that exports link into one program."""
    routines = {part.name: part for routine in table for part in routine.with_callees()}
    declarations, definitions = dict[str, None](), []
    for routine in routines.values():
        before, _, definition = routine.source.partition("\ndefine ")
        callees = [f"@{callee.name}(" for callee in routine.callees]
        declarations |= {line: None for line in before.splitlines() if not any(name in line for name in callees)}
        definitions.append(f"define internal {definition}")
    pointers = ", ".join(f"ptr @{routine.name}" for routine in table)
    return "\n".join([*declarations, *definitions, f"@{symbol} = hidden constant [{len(table)} x ptr] [{pointers}]"])
