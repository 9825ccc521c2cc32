"""Exact integer dot products, with the host's instruction where it has one."""

from onnxjit.codegen.vectors import I8, I16, I32, U8, U16, DType, Vector, join


def _pairs(left: Vector, right: Vector, dtype: DType, intrinsics: dict[int, str]) -> Vector:
    """`intrinsics` has x86's for each width in bits."""
    target, bits = left.function.target, 8 * left.dtype.itemsize * left.lanes
    if target.has({128: "ssse3", 256: "avx2", 512: "avx512bw"}[bits]):
        return left.function.external(f"llvm.x86.{intrinsics[bits]}", [left, right], dtype, left.lanes // 2)
    if target.has("ssse3"):
        halves = zip(left.split(2), right.split(2), strict=True)
        return join([_pairs(*half, dtype, intrinsics) for half in halves])
    products = left.to(dtype) * right.to(dtype)
    return products.shuffle(range(0, products.lanes, 2)) + products.shuffle(range(1, products.lanes, 2))


def dot_pairs(left: Vector, right: Vector) -> Vector:
    """int16 by int16, each two neighbours summed in int32."""
    return _pairs(left, right, I32, {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"})


def dot_byte_pairs(unsigned: Vector, signed: Vector) -> Vector:
    """uint8 by int8, each two neighbours summed in int16. The caller makes sure that the sums fit."""
    names = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}
    return _pairs(unsigned, signed, I16, names)


def add_pairs(sums: Vector, left: Vector, right: Vector) -> Vector:
    """`sums` plus int16 by int16 or int8, each two neighbours summed in int32."""
    return (sums + dot_pairs(left, right.to(I16))).pinned()


def add_byte_pairs(sums: Vector, left: Vector, right: Vector) -> Vector:
    """Like `dot_quads`, if no two neighbouring products overflow int16 together."""
    return add_pairs(sums, dot_byte_pairs(left, right), sums.function.constant(1, I16, 2 * sums.lanes))


def dot_quads(sums: Vector, left: Vector, right: Vector) -> Vector:
    """`sums` plus uint8 or int8 by int8, each four neighbours summed in int32."""
    function, bits = sums.function, 32 * sums.lanes
    target = function.target
    if left.dtype == U8 and (target.has("avx512vnni", "avx512vl") or (target.has("avxvnni") and bits < 512)):
        return function.external(f"llvm.x86.avx512.vpdpbusd.{bits}", [sums, left, right], I32, sums.lanes)
    if left.dtype == I8 and bits == 128 and target.has("neon", "dotprod"):
        return function.external("llvm.aarch64.neon.sdot.v4i32.v16i8", [sums, left, right], I32, sums.lanes)
    evens, odds = zip(_widened_bytes(left), _widened_bytes(right), strict=True)
    return sums + dot_pairs(*evens) + dot_pairs(*odds)


def dot_blocks(sums: Vector, left: Vector, right: Vector) -> Vector:
    """`sums`, which are 2 x 2, plus two rows of eight uint8 by two columns of eight int8."""
    if sums.function.target.has("neon", "i8mm"):
        return sums.function.external("llvm.aarch64.neon.usmmla.v4i32.v16i8", [sums, left, right], I32, 4).pinned()
    for quad in range(2):
        rows = left.view(I32).shuffle([quad, quad, quad + 2, quad + 2])
        columns = right.view(I32).shuffle([quad, quad + 2, quad, quad + 2])
        sums = dot_quads(sums, rows.view(U8), columns.view(I8))
    return sums


def _widened_bytes(x: Vector) -> tuple[Vector, Vector]:
    """The even bytes and the odd ones, as int16."""
    pairs = x.view(U16 if x.dtype == U8 else I16)
    return (pairs << 8 >> 8).view(I16), (pairs >> 8).view(I16)
