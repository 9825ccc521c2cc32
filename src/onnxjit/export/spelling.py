"""An export's tables, as C."""

import textwrap
from collections.abc import Iterable, Sequence
from enum import IntEnum

import numpy as np

from onnxjit.codegen import processors
from onnxjit.engine.heap import PINNED
from onnxjit.export import weights
from onnxjit.export.image import Base, Code, Image, Pointer, type_code
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array
from onnxjit.model.manifest import Manifest, Port
from onnxjit.precompile.build import Build
from onnxjit.runtime import layout

_RECORDS = layout.Status, layout.Run, layout.Site, layout.Frame, layout.Descriptor
_RECORDS_OF_THREADS = layout.Pool, layout.Board, layout.Sleeper
_LIMITS = "APART", "DESCRIPTOR_AXES", "KEPT_BLOCK_BYTES", "MAX_THREADS"
_C_FLOATS = {"float32": "float", "float64": "double"}
# An input this small is a setting, such as a rate or a size, without which the example might not run.
_MAX_ELEMENTS_SHOWN = 4


def escaped(text: str) -> str:
    """Text that stays text in a string or a comment: it can end neither, nor hold a trigraph."""
    data = text.encode(errors="backslashreplace")
    return "".join(chr(byte) if 32 <= byte < 127 and chr(byte) not in '"*?\\' else f"\\{byte:03o}" for byte in data)


def _literal(value: object) -> str:
    if isinstance(value, str):
        return f'"{escaped(value)}"'
    if isinstance(value, tuple):
        return f"{{{', '.join(map(_literal, value))}}}"
    if isinstance(value, int) and value >= 1 << 63:
        return f"{value}u"
    return "NULL" if value is None else "INT64_MIN" if value == -(1 << 63) else format(value)


def _numbers(declaration: str, numbers: Iterable[int]) -> str:
    """It ends with a zero, since C has no empty arrays."""
    lines = textwrap.wrap(", ".join(map(_literal, [*numbers, 0])), 116)
    return "\n    ".join([f"static const {declaration}[] = {{", *lines]) + "\n};"


def _records(declaration: str, records: Iterable[str]) -> str:
    return "".join([f"{declaration}[] = {{\n", *(f"    {record},\n" for record in records), "};"])


def _enumeration(record: type[IntEnum]) -> str:
    members = ", ".join(f"{record.__name__.upper()}_{name}={value:d}" for name, value in record.__members__.items())
    return textwrap.fill(f"enum {{ {members} }};", 116, subsequent_indent="       ")


def _type_code(port: Port) -> int:
    return type_code(port.dtype) if port.dtype else 0


def _ports(name: str, role: str, ports: Sequence[Port]) -> list[str]:
    shapes, records = [], []
    for number, port in enumerate(ports):
        shapes.append(
            _numbers(f"int64_t {role}_shape_{number}", (x if type(x) is int else -1 for x in port.shape or ()))
        )
        rank = -1 if port.shape is None else len(port.shape)
        records.append(f"{{{_literal(port.name)}, {_type_code(port)}, {rank}, {role}_shape_{number}}}")
    return [*shapes, _records(f"const {name}_port {name}_{role}s", [*records, "{NULL, 0, 0, NULL}"])]


def port_lines(manifest: Manifest) -> str:
    """For the header's comment."""
    lines = []
    for role, ports in (("Input", manifest.inputs), ("Output", manifest.outputs)):
        for number, port in enumerate(ports):
            dims = ["..."] if port.shape is None else [escaped(str(-1 if x is None else x)) for x in port.shape]
            lines.append(f"   {role} {number}: {_literal(port.name)}, {port.dtype or 'any type'} [{', '.join(dims)}]")
    return "\n".join(lines)


def tables(name: str, manifest: Manifest, file: weights.WeightFile, sets: Sequence[tuple[Build, Image]]) -> str:
    """All that the library's C needs to know. It tries the sets of plans in this order."""
    wide = {"CHECKSUM_STEP": weights.CHECKSUM_STEP, "CHECKSUM_FACTOR": weights.CHECKSUM_FACTOR}
    parts = [*map(_enumeration, (*_RECORDS, *_RECORDS_OF_THREADS, Base, Code))]
    parts += [f"#define {limit} {getattr(layout, limit)}" for limit in _LIMITS]
    parts += [f"#define {key} UINT64_C({value})" for key, value in (wide | {"CHECKSUM": file.checksum}).items()]
    parts += [f"#define WEIGHT_BYTES INT64_C({file.size})", f"#define PINNED INT64_C({PINNED})"]
    parts += [_numbers("unsigned char item_bytes", [0, *(-(-element.bits // 8) for element in dtypes.ELEMENTS)])]
    parts += [*_ports(name, "input", manifest.inputs), *_ports(name, "output", manifest.outputs)]
    records = []
    for n, (build, image) in enumerate(sets):
        words = [word if isinstance(word, Pointer) else Pointer(Base.ZERO, word) for word in image.words]
        features, saved_registers = processors.required_bits(build.processor)
        stops = [*image.stops, (0, 0, 0, "a kernel reached outside its buffers", None, 0)]
        parts += [
            f"extern const routine_t {code_symbol(name, n)}[];",
            _records(f"static const struct feature_bits features_{n}", map(_literal, [*features, (0, 0, 0, 0)])),
            _numbers(f"word_t words_{n}", (word.offset for word in words)),
            _numbers(f"unsigned char bases_{n}", (word.base for word in words)),
            _numbers(f"int32_t operands_{n}", image.operands),
            _records(f"static const struct stop_reason stops_{n}", map(_literal, stops)),
        ]
        texts = f"{_literal(build.processor.name)}, {_literal('; '.join(build.served))}"
        arrays = f"{code_symbol(name, n)}, words_{n}, bases_{n}, {len(words)}, {image.arenas}, operands_{n}, stops_{n}"
        records.append(f"{{{texts},\n     features_{n}, {saved_registers}, {arrays}}}")
    return "\n".join([*parts, _records("static const struct plan_set plan_sets", [*records, "{0}"]), ""])


def code_symbol(name: str, number: int) -> str:
    return f"{name}_code_{number}"


def example_arrays(inputs: Sequence[Array]) -> str:
    lines = []
    for number, x in enumerate(inputs):
        is_plain = x.dtype.name in _C_FLOATS or x.dtype.kind in "iu"
        if not is_plain:
            x = x.reshape(-1).view(np.uint8)
        shown = np.nan_to_num(x).ravel().tolist() if 0 < x.size <= _MAX_ELEMENTS_SHOWN else [0]
        element = _C_FLOATS.get(x.dtype.name, f"{x.dtype.name}_t")
        lines.append(f"static {element} data_{number}[{max(x.size, 1)}] = {_literal(tuple(shown))};")
        lines.append(f"static const int64_t shape_{number}[] = {_literal(inputs[number].shape or (0,))};")
    return "\n".join(lines)


def example_tensors(inputs: Sequence[Array], ports: Sequence[Port]) -> str:
    lines = [
        f"        {{data_{n}, {_type_code(port)}, {x.ndim}, shape_{n}}}, /* {_literal(port.name)} */"
        for n, (x, port) in enumerate(zip(inputs, ports, strict=True))
    ]
    return "\n".join(lines) or "        {0},"
