"""Exact integer dot products, with the host's instruction where it has one."""

from onnxjit.codegen.vectors import I8, I16, I32, U8, DType, Vector


def _neighbours_summed(products: Vector, group: int) -> Vector:
    first, *rest = (products.shuffle(range(start, products.lanes, group)) for start in range(group))
    return sum(rest, first)


def _x86_prefix(x: Vector) -> str | None:
    """How the name of an integer intrinsic for vectors this wide begins, if the host has one."""
    target = x.function.target
    bits = 8 * x.dtype.itemsize * x.lanes
    if bits == 512 and target.has("avx512bw"):
        return "avx512"
    return "avx2" if bits == 256 and target.has("avx2") else None


def _pairs(left: Vector, right: Vector, dtype: DType, intrinsics: dict[str, str]) -> Vector:
    if prefix := _x86_prefix(left):
        return left.function.external(f"llvm.x86.{prefix}.{intrinsics[prefix]}", [left, right], dtype, left.lanes // 2)
    return _neighbours_summed(left.to(dtype) * right.to(dtype), 2)


def dot_pairs(left: Vector, right: Vector) -> Vector:
    """int16 by int16, each two neighbours summed in int32."""
    return _pairs(left, right, I32, {"avx2": "pmadd.wd", "avx512": "pmaddw.d.512"})


def dot_byte_pairs(unsigned: Vector, signed: Vector) -> Vector:
    """uint8 by int8, each two neighbours summed in int16. The caller makes sure that the sums fit."""
    return _pairs(unsigned, signed, I16, {"avx2": "pmadd.ub.sw", "avx512": "pmaddubs.w.512"})


def dot_quads(sums: Vector, left: Vector, right: Vector) -> Vector:
    """`sums` plus uint8 or int8 by int8, each four neighbours summed in int32."""
    function, bits = sums.function, 32 * sums.lanes
    target = function.target
    if left.dtype == U8 and (target.has("avx512vnni", "avx512vl") or (target.has("avxvnni") and bits < 512)):
        return function.external(f"llvm.x86.avx512.vpdpbusd.{bits}", [sums, left, right], I32, sums.lanes)
    if left.dtype == I8 and bits == 128 and target.has("neon", "dotprod"):
        return function.external("llvm.aarch64.neon.sdot.v4i32.v16i8", [sums, left, right], I32, sums.lanes)
    return sums + _neighbours_summed(left.to(I32) * right.to(I32), 4)
