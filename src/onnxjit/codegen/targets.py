"""The processors that kernels are tiled for.

Any target's tiling runs on any host: LLVM splits vectors that are too wide, and an instruction
that the host lacks is spelt out in plain arithmetic.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from onnxjit.codegen import llvm
from onnxjit.codegen.integers import add_byte_pairs, add_pairs, dot_blocks, dot_quads
from onnxjit.codegen.processors import Processor
from onnxjit.codegen.vectors import F32, I8, I16, I32, U8, DType, Vector, fma
from onnxjit.errors import InvalidArgument

_KIB = 1024


@dataclass(frozen=True)
class MicroKernel:
    """The innermost step of a matrix product, for one pair of operand types."""

    left: DType
    right: DType
    sums: DType
    # It keeps rows x vectors accumulators in registers, beside one row of weights and a broadcast.
    rows: int
    vectors: int
    group: int  # how many steps of K one instruction takes, and so lie together in packed weights
    accumulate: Callable[[Vector, Vector, Vector], Vector]  # of the sums, the left and the right
    may_saturate: bool = False  # if so, it needs weights that are packed to prevent that
    pairs_rows: bool = False  # whether an instruction takes two rows and two columns, as `dot_blocks` does


def _multiply_add(sums: Vector, left: Vector, right: Vector) -> Vector:
    return fma(left, right, sums)


def _multiply_add_in_order(sums: Vector, left: Vector, right: Vector) -> Vector:
    return fma(left, right, sums).pinned()


def _floats(rows: int, vectors: int) -> MicroKernel:
    return MicroKernel(F32, F32, F32, rows, vectors, 1, _multiply_add)


def _ordered(rows: int, vectors: int) -> MicroKernel:
    """Floats, where LLVM would otherwise move loads so early that sums are spilled."""
    return MicroKernel(F32, F32, F32, rows, vectors, 1, _multiply_add_in_order)


def _quads(left: DType, rows: int, vectors: int) -> MicroKernel:
    return MicroKernel(left, I8, I32, rows, vectors, 4, dot_quads)


def _blocks(rows: int, vectors: int) -> MicroKernel:
    return MicroKernel(U8, I8, I32, rows, vectors, 8, dot_blocks, pairs_rows=True)


def _pairs(rows: int, vectors: int) -> MicroKernel:
    return MicroKernel(I16, I8, I32, rows, vectors, 2, add_pairs)


def _byte_pairs(rows: int, vectors: int) -> MicroKernel:
    """Its constant takes a register."""
    return MicroKernel(U8, I8, I32, rows, vectors, 4, add_byte_pairs, may_saturate=True)


@dataclass(frozen=True)
class Target:
    name: str
    lanes: int  # float32 elements in a register
    needs: frozenset[str]  # LLVM's names for the features that make this the right tiling
    micro_kernels: tuple[MicroKernel, ...]  # for each type of weights, the best first
    # What most cores of this kind have to themselves, at least. Blocks that are too large cost more than small ones.
    l1_bytes: int = 32 * _KIB
    l2_bytes: int = 512 * _KIB
    integer_lanes: int | None = None  # if integer instructions are narrower than the registers
    machine: llvm.Machine = llvm.Machine("", "", frozenset())  # noqa: RUF009 (immutable)
    checked: bool = False  # test every load and store against its buffer's extent

    def best_micro_kernel(self, right: DType) -> MicroKernel:
        return next(kernel for kernel in self.micro_kernels if kernel.right == right)

    def micro_kernel(self, right: DType) -> MicroKernel:
        """The best that needs no tile of its own."""
        plain = (kernel for kernel in self.micro_kernels if not (kernel.may_saturate or kernel.pairs_rows))
        return next(kernel for kernel in plain if kernel.right == right)

    def register_bytes(self, operands: DType) -> int:
        return 4 * (self.lanes if operands.kind == "f" else self.integer_lanes or self.lanes)

    @property
    def tile_rows(self) -> int:
        return self.micro_kernel(F32).rows

    @property
    def tile_columns(self) -> int:
        return self.micro_kernel(F32).vectors * self.lanes

    def has(self, *features: str) -> bool:
        return self.machine.features.issuperset(features)


_AVX512 = frozenset({"avx512f", "avx512bw", "avx512vl", "avx512dq"})
_AVX2, _NEON = frozenset({"avx2", "fma"}), frozenset({"neon"})
_DOT, _I8MM = _NEON | {"dotprod"}, _NEON | {"dotprod", "i8mm"}

# Best first. The comments name the cores whose caches a row has.
TARGETS = (
    # Ice Lake and Rocket Lake on the desktop. Servers and Zen 4 have twice the second level, or more.
    Target("avx512-vnni", 16, _AVX512 | {"avx512vnni"}, (_floats(8, 2), _quads(U8, 8, 2)), 32 * _KIB, 512 * _KIB),
    # Skylake servers
    Target("avx512", 16, _AVX512, (_floats(8, 2), _byte_pairs(7, 2), _pairs(8, 2)), 32 * _KIB, 1024 * _KIB),
    # Alder Lake's performance cores have a little more, and Sierra Forest this much.
    Target("avx2-vnni", 8, _AVX2 | {"avxvnni"}, (_floats(6, 2), _quads(U8, 6, 2)), 32 * _KIB, 1024 * _KIB),
    # Zen 1 to 3. Haswell to Comet Lake have half the second level.
    Target("avx2", 8, _AVX2, (_floats(6, 2), _byte_pairs(5, 2), _pairs(6, 2)), 32 * _KIB, 512 * _KIB),
    # Sandy Bridge, whose integer instructions have four lanes
    Target("avx", 8, frozenset({"avx"}), (_floats(5, 2), _byte_pairs(4, 2), _pairs(5, 2)), 32 * _KIB, 256 * _KIB, 4),
    # Neoverse V1 and N2
    Target("neon-i8mm", 4, _I8MM, (_ordered(6, 4), _blocks(6, 4), _quads(I8, 6, 4)), 64 * _KIB, 1024 * _KIB),
    # Cortex-A76. Neoverse N1 and Apple's have more.
    Target("neon-dot", 4, _DOT, (_ordered(6, 4), _quads(I8, 6, 4)), 64 * _KIB, 512 * _KIB),
    # A quarter of a Cortex-A72 cluster
    Target("neon", 4, _NEON, (_ordered(6, 4), _pairs(4, 4)), 32 * _KIB, 256 * _KIB),
    # Nehalem
    Target("baseline", 4, frozenset(), (_floats(4, 2), _pairs(4, 2)), 32 * _KIB, 256 * _KIB),
)


@functools.cache
def select(name: str | None = None, *, checked: bool = False, processor: Processor | None = None) -> Target:
    """The named tiling, or the best one for the processor, compiled for the processor: by default, the host's."""
    machine = llvm.machine_for(processor) if processor else llvm.host()
    for target in TARGETS:
        if target.name == name or (name is None and target.needs <= machine.features):
            return replace(target, machine=machine, checked=checked)
    raise InvalidArgument(f"the target {name!r} is not one of {', '.join(target.name for target in TARGETS)}")
