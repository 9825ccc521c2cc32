"""The processors that kernels are tiled for.

Any target's tiling runs on any host: LLVM splits vectors that are too wide, and an instruction
that the host lacks is spelt out in plain arithmetic.
"""

import functools
from dataclasses import dataclass, replace
from typing import Literal

from onnxjit.codegen import llvm
from onnxjit.errors import InvalidArgument


@dataclass(frozen=True)
class Target:
    name: str
    lanes: int  # float32 elements in a register
    # A product tile keeps rows x vectors sums in registers, beside one row of weights and a broadcast.
    tile_rows: int
    tile_vectors: int
    # How 8-bit integers are multiplied: as pairs of 16 bits, or in fours with an unsigned or a signed left operand.
    dot: Literal["pairs", "unsigned", "signed"]
    needs: frozenset[str]  # LLVM's names for the features that make this the right tiling
    machine: llvm.Machine = llvm.Machine("", "", frozenset())  # noqa: RUF009 (immutable)
    checked: bool = False  # test every load and store against its buffer's extent

    @property
    def tile_columns(self) -> int:
        return self.tile_vectors * self.lanes

    def has(self, *features: str) -> bool:
        return self.machine.features.issuperset(features)


_AVX512 = frozenset({"avx512f", "avx512bw", "avx512vl", "avx512dq"})

# Best first.
TARGETS = (
    Target("avx512-vnni", 16, 8, 2, "unsigned", _AVX512 | {"avx512vnni"}),
    Target("avx512", 16, 8, 2, "pairs", _AVX512),
    Target("avx2-vnni", 8, 6, 2, "unsigned", frozenset({"avx2", "fma", "avxvnni"})),
    Target("avx2", 8, 6, 2, "pairs", frozenset({"avx2", "fma"})),
    Target("neon-dot", 4, 6, 4, "signed", frozenset({"neon", "dotprod"})),
    Target("neon", 4, 6, 4, "pairs", frozenset({"neon"})),
    Target("baseline", 4, 4, 2, "pairs", frozenset()),
)


@functools.cache
def select(name: str | None = None, *, checked: bool = False) -> Target:
    """The named tiling, or the best one for the host, compiled for the host."""
    host = llvm.host()
    for target in TARGETS:
        if target.name == name or (name is None and target.needs <= host.features):
            return replace(target, machine=host, checked=checked)
    raise InvalidArgument(f"the target {name!r} is not one of {', '.join(target.name for target in TARGETS)}")
