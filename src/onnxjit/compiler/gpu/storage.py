"""Elements in memory, where they lie as on the host, and in registers, which have 32 or 64 bits."""

import functools

from onnxjit.compiler.gpu.language import GpuKernel, Unsupported, Value
from onnxjit.compiler.loops.terms import register_dtype
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, UINT32, UINT64, DType
from onnxjit.providers.interface import Buffer


@functools.cache
def held_as(dtype: DType) -> DType:
    """The type of the register that holds a term."""
    if dtype == FLOAT64:
        raise Unsupported("float64 is computed on the CPU")
    return {"i": INT32, "u": UINT32}.get(dtype.kind, dtype) if dtype.itemsize < 4 else dtype


def wrapped(x: Value, dtype: DType) -> Value:
    """An integer, brought into the range of a type that may be narrower than its register."""
    x, spare = x.to(held_as(dtype)), max(32 - 8 * dtype.itemsize, 0)
    return x << spare >> spare


def in_range(x: Value, dtype: DType) -> Value:
    return wrapped(x, dtype) if dtype.kind in "iu" and dtype.itemsize < 4 else x


def _truncated(x: Value, dtype: DType) -> Value:
    """A float as an integer, saturating, with 0 for NaN."""
    low, high = dtypes.integer_range(dtype)
    inside = x.at_least(low).at_most((high + 1) * (1 - 2.0**-24))
    return (x >= float(high + 1)).select(high, x.is_nan().select(0, inside).to(held_as(dtype)))


def convert(x: Value, dtype: DType) -> Value:
    if dtype.name in NARROW:
        return WIDEN[dtype.name](NARROW[dtype.name](x.to(FLOAT32)))
    if dtype == BOOL:
        return (abs(x).view(UINT32) if x.dtype == FLOAT32 else x) != 0
    if dtype.kind == "f":
        return x.to(held_as(dtype))
    return _truncated(x, dtype) if x.dtype == FLOAT32 else wrapped(x, dtype)


# WGSL's own conversions leave rounding, overflow and subnormals to the device.


def _from_float16(bits: Value) -> Value:
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + (magnitude >= 0x7C00).select(bits.like(224 << 23), 112 << 23)
    subnormal = (magnitude.to(FLOAT32) * 2.0**-24).view(UINT32)
    return ((magnitude < 0x400).select(subnormal, normal) | (bits & 0x8000) << 16).view(FLOAT32)


def _to_float16(x: Value) -> Value:
    bits = abs(x).view(UINT32)
    normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    subnormal = (abs(x).at_most(1) * 2.0**24).call("round").to(UINT32)
    magnitude = (bits < 113 << 23).select(subnormal, normal.at_most(0x7C00))
    return x.is_nan().select(0x7E00, magnitude) | x.view(UINT32) >> 16 & 0x8000


def _from_bfloat16(bits: Value) -> Value:
    return (bits << 16).view(FLOAT32)


def _to_bfloat16(x: Value) -> Value:
    bits = x.view(UINT32)
    return x.is_nan().select(0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


WIDEN = {"float16": _from_float16, "bfloat16": _from_bfloat16}
NARROW = {"float16": _to_float16, "bfloat16": _to_bfloat16}


def load(k: GpuKernel, buffer: Buffer, position: Value, *, low_half: bool = False) -> Value:
    """`low_half` reads an int64 that is known to fit int32."""
    words, size, dtype = k.words(buffer), buffer.dtype.itemsize, register_dtype(buffer.dtype)
    position, register = position.to(UINT32), held_as(dtype)
    if size == 8:
        low = words[position * 2]
        return low.to(INT32) if low_half else (words[position * 2 + 1].to(UINT64) << 32 | low.to(UINT64)).to(register)
    if size == 4:
        return words[position].view(FLOAT32) if dtype == FLOAT32 else words[position].to(register)
    bits = words[position // (4 // size)] >> position % (4 // size) * (8 * size) & (1 << 8 * size) - 1
    if dtype == BOOL:
        return bits != 0
    return WIDEN[buffer.dtype.name](bits) if dtypes.is_float(dtype) else wrapped(bits, dtype)


def store(k: GpuKernel, buffer: Buffer, position: Value, value: Value) -> None:
    words, size, position = k.words(buffer, is_written=True), buffer.dtype.itemsize, position.to(UINT32)
    if size == 8:
        words[position * 2], words[position * 2 + 1] = value.to(UINT32), (value >> 32).to(UINT32)
    elif size == 4:
        words[position] = value.view(UINT32) if value.dtype == FLOAT32 else value.to(UINT32)
    else:
        bits = NARROW[buffer.dtype.name](value) if value.dtype == FLOAT32 else value.to(UINT32) & (1 << 8 * size) - 1
        k.say(k.dialect.store_narrow(words.name, position.text, bits.text, size))
