"""Tiles for weights of 2, 4 or 8 bits, which stay packed in memory.

A panel is a series of blocks along the depth. Each holds its columns' scales, their zero points
if they have any, and the codes. Four bytes of codes fill a column's 32-bit lane: byte `j`, field `f`
is the code for depth `4 * f + j`, so that one shift and mask gives four neighbouring codes.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from onnxjit.codegen import maths
from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.integers import dot_byte_pairs, dot_pairs
from onnxjit.codegen.memory import Pointer, Variable
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import F32, I8, I16, I32, U8, U16, Index, Vector, fma, where
from onnxjit.compiler.cpu import conversions
from onnxjit.compiler.cpu.kernel import CpuKernel
from onnxjit.compiler.cpu.kernels.tiles import Expansion, Strip, Tile, float_tile, heights
from onnxjit.compiler.cpu.schedule import Range, Schedule, TiledJob
from onnxjit.compiler.loops.jobs import buffer_of
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim
from onnxjit.graph.dtypes import Array
from onnxjit.providers.interface import Buffer

# Sixteen products of a nibble and a byte fit 16 bits, and a 16-bit lane gets half of a chunk's.
MAX_CHUNK = 32
# After a chunk of quantised activations: its scale, and minus the sum of its codes, as float32.
_CHUNK_TRAILER = 8
# One row is bound by memory, so it asks for its own weights this many bytes early.
_STREAM_DISTANCE = 4096
_FEW_ROWS = 3


def narrowest_format(scales: Array) -> str:
    """Scales that came from 16-bit weights often fit 16 bits exactly, and they are a fifth of what is read."""
    if not (scales.view(np.uint32) & 0xFFFF).any():
        return "bfloat16"
    with np.errstate(over="ignore"):
        return "float16" if np.array_equal(scales.astype(np.float16), scales) else "float32"


@dataclass(frozen=True, kw_only=True)
class PackedTile(Tile):
    """Float activations. A few rows dequantise as they go; more use `expansion` and a float tile."""

    bits: int
    block: int
    scale_format: str
    zero_format: str | None  # "uint8" or "float32"; None for the middle code throughout

    @property
    def _scale_bytes(self) -> int:
        return self.columns * (4 if self.scale_format == "float32" else 2)

    @property
    def _header_bytes(self) -> int:
        return self._scale_bytes + (self.columns * np.dtype(self.zero_format).itemsize if self.zero_format else 0)

    @property
    def _block_bytes(self) -> int:
        return self._header_bytes + self._code_bytes(self.block)

    def _code_bytes(self, depth: int) -> int:
        return self.columns * depth * self.bits // 8

    def pack_blocks(self, codes: Array, scales: Array, zeros: Array) -> Array:
        """[columns, blocks, block] and twice [columns, blocks], as [panels, bytes]."""

        def by_panel(table: Array) -> Array:
            """[columns, blocks, n, m] as [panels, blocks, bytes], with n outside the columns and m inside."""
            missing = -len(table) % self.columns
            whole = np.pad(table, [(0, missing), (0, 0), (0, 0), (0, 0)]) if missing else table
            panels = whole.reshape(-1, self.columns, *table.shape[1:]).transpose(0, 2, 3, 1, 4)
            return np.ascontiguousarray(panels).reshape(len(panels), table.shape[1], -1).view(np.uint8)

        fields = codes.view(np.uint32).reshape(*scales.shape, -1, 8 // self.bits)
        words = functools.reduce(np.bitwise_or, (fields[..., f] << f * self.bits for f in range(8 // self.bits)))
        is_truncated = self.scale_format == "bfloat16"
        stored = (scales.view(np.uint32) >> 16).astype(np.uint16) if is_truncated else scales.astype(self.scale_format)
        headers = [stored, *([zeros.astype(self.zero_format)] if self.zero_format else [])]
        parts = [*(by_panel(header[..., None, None]) for header in headers), by_panel(words[..., None])]
        return np.concatenate(parts, axis=-1).reshape(len(parts[0]), -1)

    def _scales(self, block: Pointer, vector: int) -> Vector:
        if self.scale_format == "float32":
            return block.view(F32).load(vector * self.lanes, self.lanes)
        return conversions.WIDEN[self.scale_format](block.view(U16).load(vector * self.lanes, self.lanes))

    def _zeros(self, block: Pointer, vector: int) -> Vector:
        if self.zero_format is None:
            return block.function.constant(1 << self.bits - 1, F32, self.lanes)
        zeros = (block + self._scale_bytes).view(np.dtype(self.zero_format))
        return zeros.load(vector * self.lanes, self.lanes).to(F32)

    def _words(self, codes: Pointer, number: int, vector: int) -> Vector:
        return codes.view(I32).load(number * self.columns + vector * self.lanes, self.lanes)

    def _weights(self, f: Function, block: Pointer) -> Iterator[tuple[Index, list[Vector]]]:
        """Each depth of a block, with its dequantised row of the panel."""
        vectors, per_word = range(self.vectors), 32 // self.bits
        scales, zeros = [self._scales(block, v) for v in vectors], [self._zeros(block, v) for v in vectors]
        for number in f.range(self.block // per_word):
            codes = block + self._header_bytes + number * self._code_bytes(per_word)
            (codes + _STREAM_DISTANCE).prefetch()
            words = [self._words(codes, 0, vector) for vector in vectors]
            for depth in range(per_word):
                shift = depth % 4 * 8 + depth // 4 * self.bits
                numbers = [((word >> shift) & (1 << self.bits) - 1).to(F32) for word in words]
                yield number * per_word + depth, [(n - z) * s for n, z, s in zip(numbers, zeros, scales, strict=True)]

    def routine(self) -> Routine:
        return _multiply_directly(self)

    def expansion(self) -> Expansion | None:
        return Expansion(_FEW_ROWS, _expand(self), float_tile(self.target, F32))


@functools.cache
def _multiply_directly(tile: PackedTile) -> Routine:
    f = Function("packed_tiles", tile.target)
    strip = Strip.parameters(f, tile)
    for rows in heights(f, strip.height, _FEW_ROWS):
        starts, blocks = [strip.left + strip.row_offsets[row] for row in range(rows)], strip.run // tile.block
        for panel in f.range(strip.panels):
            sums = tile.zeros(f, rows)
            for block in f.range(blocks):
                for depth, weights in tile._weights(f, strip.right + (panel * blocks + block) * tile._block_bytes):
                    for start, totals in zip(starts, sums, strict=True):
                        for total, weight in zip(totals, weights, strict=True):
                            total.value = fma(weight, start[block * tile.block + depth], total.value)
            strip.store(tile, panel, sums)
    return f.finish()


@functools.cache
def _expand(tile: PackedTile) -> Routine:
    f = Function("expand", tile.target)
    packed, depth, expanded = f.pointer_parameter(U8), f.parameter(), f.pointer_parameter(F32)
    for block in f.range(depth // tile.block):
        for step, weights in tile._weights(f, packed + block * tile._block_bytes):
            for vector, weight in enumerate(weights):
                expanded[(block * tile.block + step) * tile.columns + vector * tile.lanes] = weight
    return f.finish()


@dataclass(frozen=True, kw_only=True)
class QuantisedTile(PackedTile):
    """Activations that `QuantiseRows` has made 8-bit, chunk by chunk."""

    def expansion(self) -> None:
        return None

    @property
    def chunk(self) -> int:
        return min(self.block, MAX_CHUNK)

    def run_for(self, depth: int) -> int:
        return depth // self.chunk * (self.chunk + _CHUNK_TRAILER)

    def depth_of(self, run: Dim) -> Dim:
        return run // (self.chunk + _CHUNK_TRAILER) * self.chunk

    def bytes_between_prefetches(self) -> int:
        return self._block_bytes // (self.block // self.chunk * self._lines_per_chunk)

    @property
    def _lines_per_chunk(self) -> int:
        return self._code_bytes(self.chunk) // 64 + 1

    def routine(self) -> Routine:
        return _multiply_quantised(self)

    def _dot(self, f: Function, codes: Pointer, chunks: Sequence[Pointer], plane: int) -> list[list[Vector]]:
        """One chunk's sums for each row and vector. Codes of 8 bits come as two planes of 4."""
        vectors, width = range(self.vectors), min(self.bits, 4)
        instruction = self.target.micro_kernel(I8)
        in_pairs = instruction.group == 2
        zero = f.constant(0, I16, 2 * self.lanes) if in_pairs else f.constant(0, I32, self.lanes)
        sums = [[zero for _ in vectors] for _ in chunks]
        for quad in range(self.chunk // 4):
            number, field = divmod(quad, 8 // self.bits)
            shift, mask = (field + plane) * width, ((1 << width) - 1) * 0x01010101
            weights = [((self._words(codes, number, v) >> shift) & mask).view(U8) for v in vectors]
            for chunk, totals in zip(chunks, sums, strict=True):
                activations = chunk.view(I32)[quad].splat(self.lanes).view(I8)
                for vector, weight in enumerate(weights):
                    if in_pairs:
                        totals[vector] = (totals[vector] + dot_byte_pairs(weight, activations)).pinned()
                    else:
                        totals[vector] = instruction.accumulate(
                            totals[vector], weight.view(instruction.left), activations
                        )
        ones = f.constant(1, I16, 2 * self.lanes)
        return [[dot_pairs(total, ones) if in_pairs else total for total in totals] for totals in sums]

    def add_chunk(self, sums: list[list[Variable]], block: Pointer, codes: Pointer, chunks: Sequence[Pointer]) -> None:
        f = block.function
        products = self._dot(f, codes, chunks, 0)
        if self.bits == 8:
            rows = zip(products, self._dot(f, codes, chunks, 1), strict=True)
            products = [[low + (high << 4) for low, high in zip(*row, strict=True)] for row in rows]
        for vector in range(self.vectors):
            scales, zeros = self._scales(block, vector), self._zeros(block, vector)
            for chunk, totals, row in zip(chunks, sums, products, strict=True):
                trailer = (chunk + self.chunk).view(F32)
                centred = fma(zeros, trailer[1], row[vector].to(F32))
                totals[vector].value = fma(centred, scales * trailer[0], totals[vector].value)


@functools.cache
def _multiply_quantised(tile: QuantisedTile) -> Routine:
    f = Function("quantised_tiles", tile.target)
    strip = Strip.parameters(f, tile)
    per_block, chunk_bytes = tile.block // tile.chunk, tile.run_for(tile.chunk)
    for rows in heights(f, strip.height, tile.rows):
        starts = [strip.left + strip.row_offsets[row] for row in range(rows)]
        read, fetched = f.variable(0), f.variable(0)
        for panel in f.range(strip.panels):
            sums = tile.zeros(f, rows)
            for first in f.range(0, strip.run, per_block * chunk_bytes):
                block = strip.right + read.value
                read.value += tile._block_bytes
                for chunk in f.range(per_block):
                    codes = block + tile._header_bytes + chunk * tile._code_bytes(tile.chunk)
                    for line in range(tile._lines_per_chunk):
                        if rows < tile.rows:
                            codes.prefetch(_STREAM_DISTANCE + 64 * line)
                        elif line % 2 == 0:
                            strip.ahead.prefetch(fetched.value + strip.ahead_step * line)
                    fetched.value += strip.ahead_step * tile._lines_per_chunk
                    tile.add_chunk(sums, block, codes, [start + first + chunk * chunk_bytes for start in starts])
            strip.store(tile, panel, sums)
    return f.finish()


@dataclass(eq=False)
class QuantiseRows(TiledJob):
    """Floats to 8-bit codes, with a scale for each chunk. Both tensors are dense."""

    source: Tensor
    result: Tensor
    chunk: int

    def inputs(self) -> list[Tensor]:
        return [self.source]

    def writes(self) -> list[Buffer]:
        return [buffer_of(self.result)]

    def scheduled(self, target: Target, threads: Dim) -> Self:
        return replace(self, schedule=Schedule.in_pieces([self.source.size // self.chunk], 16 * self.chunk))

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        source, result, (chunks,) = k.start_of(self.source), k.start_of(self.result), ranges
        for number in k.range(chunks.start, chunks.stop):
            values = source.load(number * self.chunk, self.chunk)
            # As integers, magnitudes keep their order, and NaN is the greatest.
            peak = abs(values).view(I32).reduced(Vector.at_least).view(F32)
            scale = peak / 127.0
            codes = maths.nearest_int32(values * where(peak > 1e-36, 127.0 / peak, 0.0))
            chunk = result + number * (self.chunk + _CHUNK_TRAILER)
            chunk[0] = codes.to(I8)
            trailer = (chunk + self.chunk).view(F32)
            trailer[0], trailer[1] = scale, (-codes.reduced(Vector.__add__)).to(F32)
