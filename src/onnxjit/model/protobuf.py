"""Parsing a model file, in ONNX's format or in onnxruntime's.

The protobuf library would hold each weight three times: in the file's bytes, in the message, and in the array
taken from it. So large weights are cut out before parsing and become references to their place in the file.
"""

from collections.abc import Iterator

from google.protobuf.message import DecodeError

from onnxjit.errors import IncompleteModel, InvalidProtobuf
from onnxjit.model.official import ModelProto, StringStringEntryProto, TensorProto
from onnxjit.model.source import Content

# The key, in a tensor's `external_data`, of "field offset length" within the model's own file.
IN_MODEL_FILE = "onnxjit.range"

_MIN_CUT_BYTES = 4096
_MAX_CUT_DEPTH = 32
_MAX_MESSAGE_BYTES = (1 << 31) - 1
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
# Packed floats are laid out as raw data is.
_WEIGHTS = (TensorProto.RAW_DATA_FIELD_NUMBER, TensorProto.FLOAT_DATA_FIELD_NUMBER)
# By field number, the messages inside each message that may lead to a weight.
_ROUTES = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
# Lists of numbers or strings, which may have millions of entries: a message that holds one is not searched further.
_LISTS = {"attribute": (7, 8, 9), "tensor": (4, 5, 6, 7, 10, 11)}

_SIGNATURES = (
    (0, b"version https://git-lfs", "a Git LFS pointer; fetch the model itself with `git lfs pull`"),
    (0, b"/annex/objects/", "a git-annex pointer; fetch the model itself with `git annex get`"),
    (0, b"<?xml", "an XML document"),
    (0, b"<ir_version", "in ONNX's text syntax; convert it with `onnx.parser`"),
    (0, b"<", "an HTML page, probably from a download that failed"),
    (0, b"{", "JSON text"),
    (0, b"ir_version", "in protobuf's text format; convert it with `onnx.load` and `onnx.save`"),
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch or Keras checkpoint"),
    (0, b"\x1f\x8b", "compressed with gzip"),
    (0, b"\x89HDF", "an HDF5 file, such as a Keras model"),
    (0, b"\x93NUMPY", "a NumPy array"),
    (0, b"GGUF", "a GGUF model"),
    *((0, bytes([0x80, protocol]), "a Python pickle") for protocol in range(2, 6)),
    (4, b"TFL3", "a TensorFlow Lite model"),
    (8, b'{"', "a safetensors file"),
    (257, b"ustar", "a tar archive"),
)


def parse(content: Content) -> ModelProto:
    if content.is_ort_format:
        from onnxjit.model import ort_format

        return ort_format.translate(content, _MIN_CUT_BYTES)
    try:
        model = ModelProto.FromString(_cut(content, "model", 0, content.size, 0))
    except (DecodeError, UnicodeDecodeError) as error:  # the second from protobuf's implementation in Python
        raise InvalidProtobuf(_not_a_model(content, "truncated, damaged or nested too deeply")) from error
    if not model.HasField("graph"):
        raise IncompleteModel(_not_a_model(content, "truncated or something else, since it holds no graph"))
    if not model.opset_import and model.ir_version >= 3:
        raise IncompleteModel(_not_a_model(content, "truncated or incomplete, since it imports no opset"))
    return model


def text(field: str | bytes) -> str:
    """A string field. Protobuf gives bytes for one that is not UTF-8; those stay distinct and can be restored."""
    return field if isinstance(field, str) else field.decode(errors="surrogateescape")


def reference(field: int, offset: int, length: int) -> StringStringEntryProto:
    return StringStringEntryProto(key=IN_MODEL_FILE, value=f"{field} {offset} {length}")


def _not_a_model(content: Content, otherwise: str) -> str:
    head = content.read(0, 512)
    words = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    kinds = (kind for offset, magic, kind in _SIGNATURES if (head if offset else words).startswith(magic, offset))
    return f"{content.name} is not an ONNX model: it is {next(kinds, otherwise) if head else 'empty'}"


def _cut(content: Content, message: str, start: int, end: int, depth: int) -> bytes:
    """A message's bytes, with a reference in the place of each large weight."""
    pieces, copied = [], start
    for number, field_start, body_start, field_end in _large_fields(content, message, start, end):
        if message == "tensor" and number in _WEIGHTS:
            entry = reference(number, body_start, field_end - body_start)
            replacement = TensorProto(external_data=[entry]).SerializeToString()
        elif number in _ROUTES[message] and depth < _MAX_CUT_DEPTH:
            body = _cut(content, _ROUTES[message][number], body_start, field_end, depth + 1)
            replacement = _encode(number << 3 | _DELIMITED) + _encode(len(body)) + body
        else:
            continue
        pieces += [_copy(content, copied, field_start), replacement]
        copied = field_end
    return b"".join([*pieces, _copy(content, copied, end)])


def _copy(content: Content, start: int, end: int) -> bytes:
    if end - start > _MAX_MESSAGE_BYTES:
        raise DecodeError
    return content.read(start, end - start)


def _large_fields(content: Content, message: str, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each one's number, and where it starts, where its body starts and where it ends."""
    while end - position >= _MIN_CUT_BYTES:
        header = content.read(position, 20)
        tag, used = _decode(header, 0)
        number, wire_type = tag >> 3, tag & 7
        is_weight = message == "tensor" and number in _WEIGHTS and wire_type == _DELIMITED
        if number in _LISTS.get(message, ()) and not is_weight:
            return
        if wire_type == _DELIMITED:
            length, used = _decode(header, used)
        elif wire_type == _VARINT:
            length, used = 0, _decode(header, used)[1]
        elif wire_type in (_FIXED32, _FIXED64):
            length = 4 if wire_type == _FIXED32 else 8
        else:
            raise DecodeError
        body_start = position + used
        if number == 0 or body_start + length > end:
            raise DecodeError
        if length >= _MIN_CUT_BYTES:
            yield number, position, body_start, body_start + length
        position = body_start + length


def _decode(data: bytes, start: int) -> tuple[int, int]:
    """A varint, and the position after it."""
    number = 0
    for index, byte in enumerate(data[start : start + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, start + index + 1
    raise DecodeError


def _encode(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
