"""Kinds of processor, and which kind this one is. Code is generated from these features and filed under them.

Features have LLVM's names. Only those that can change a kernel are listed, so that more machines share code.
"""

import ctypes
import functools
import os
import sys
from typing import NamedTuple

from onnxjit.errors import InvalidArgument

X86, ARM = "x86_64", "aarch64"
# Of this interpreter. On Windows, `platform.machine()` is that of the hardware, which may be emulating another.
_MACHINE = ("arm64" if "(ARM64)" in sys.version else "amd64") if sys.platform == "win32" else os.uname().machine
ARCHITECTURE = {"amd64": X86, "arm64": ARM}.get(_MACHINE, _MACHINE)

_EAX, _EBX, _ECX, _EDX = range(4)
# By CPUID's leaf, subleaf and register, the bit of each feature.
_CPUID_BITS = {
    (1, 0, _EDX): {"sse2": 26},
    (1, 0, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "movbe": 22}
    | {"popcnt": 23, "avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8}
    | {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11},
    (7, 1, _EAX): {"avxvnni": 4},
    (0x8000_0001, 0, _ECX): {"sahf": 0, "lzcnt": 5},
}
_OSXSAVE = 1 << 27
# The registers that the system must save, as bits of XCR0.
_YMM_STATE, _ZMM_STATE = 0b110, 0b1110_0110
# Moves the arguments of cpuid(leaf, subleaf, out) to eax, ecx and r8.
_CPUID_ARGUMENTS = "89c8 89d1" if sys.platform == "win32" else "4989d0 89f8 89f1"
# push rbx; the moves; cpuid; store the four results at r8; pop rbx; ret
_CPUID = bytes.fromhex(f"53 {_CPUID_ARGUMENTS} 0fa2 418900 41895804 41894808 4189500c 5b c3")
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret

# By the key in Linux's auxiliary vector, AT_HWCAP or AT_HWCAP2, the bit of each feature.
_HWCAP_BITS = {16: {"neon": 1, "lse": 8, "dotprod": 20}, 26: {"i8mm": 13}}

FEATURES = {
    X86: frozenset(name for bits in _CPUID_BITS.values() for name in bits),
    ARM: frozenset(name for bits in _HWCAP_BITS.values() for name in bits),
}


class Processor(NamedTuple):
    architecture: str
    features: frozenset[str]

    def runs(self, other: "Processor") -> bool:
        """Whether it can run code that was made for the other."""
        return self.architecture == other.architecture and self.features >= other.features

    def plus(self, features: str) -> "Processor":
        return Processor(self.architecture, self.features.union(features.split()))

    @property
    def level(self) -> str:
        """The highest standard level that it reaches."""
        return next((name for name in reversed(LEVELS) if self.runs(LEVELS[name])), self.architecture)

    @property
    def name(self) -> str:
        """As `parse` reads it."""
        implied = LEVELS[self.level].features if self.level in LEVELS else frozenset()
        return "+".join([self.level, *sorted(self.features - implied)])

    @property
    def rank(self) -> tuple[int, bool, int]:
        """Of two that can both run, the greater is faster: by its level, and then by a dot product of bytes."""
        level = list(LEVELS).index(self.level) if self.level in LEVELS else -1
        return level, not self.features.isdisjoint({"avx512vnni", "avxvnni", "dotprod"}), len(self.features)


_V1 = Processor(X86, frozenset({"sse2"}))
_V2 = _V1.plus("cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3")
_V3 = _V2.plus("avx avx2 bmi bmi2 f16c fma lzcnt movbe")
_V8 = Processor(ARM, frozenset({"neon"}))
LEVELS = {
    "x86-64": _V1,
    "x86-64-v2": _V2,
    "x86-64-v3": _V3,
    "x86-64-v4": _V3.plus("avx512bw avx512cd avx512dq avx512f avx512vl"),
    "armv8-a": _V8,
    "armv8.2-a": _V8.plus("lse"),
    "armv8.4-a": _V8.plus("lse dotprod"),
    "armv8.6-a": _V8.plus("lse dotprod i8mm"),
}


def parse(name: str) -> Processor:
    """A level and any further features, as in `x86-64-v4+avx512vnni`, or `native` for this machine."""
    if name in ("native", this().name):
        return this()
    level, *further = name.split("+")
    if level not in LEVELS:
        raise InvalidArgument(f"the processor {level!r} is not one of native, {', '.join(LEVELS)}")
    base = LEVELS[level]
    known = FEATURES[base.architecture]
    if unknown := set(further) - known:
        raise InvalidArgument(f"the feature {min(unknown)!r} is not one of {', '.join(sorted(known - base.features))}")
    return base.plus(" ".join(further))


@functools.cache
def this() -> Processor:
    """The processor itself is asked where it can be: under an emulator, /proc/cpuinfo may describe the one outside."""
    if ARCHITECTURE not in FEATURES:
        return Processor(ARCHITECTURE, frozenset())
    if ARCHITECTURE == ARM:
        if sys.platform == "linux":
            return Processor(ARM, frozenset(_from_hwcaps()))
        return LEVELS["armv8.4-a" if sys.platform == "darwin" else "armv8-a"]
    if sys.platform in ("linux", "win32"):
        return Processor(X86, frozenset(_from_cpuid()))
    # Other systems need LLVM to link code in any case.
    from onnxjit.codegen import llvm

    return Processor(X86, FEATURES[X86] & llvm.detected_features())


def required_bits(processor: Processor) -> tuple[list[tuple[int, int, int, int]], int]:
    """For code that tests for these features itself: where to look and for which bits, and the bits of XCR0."""
    places = _CPUID_BITS if processor.architecture == X86 else {(key, 0, 0): bits for key, bits in _HWCAP_BITS.items()}
    masks = {place: sum(1 << bits[name] for name in processor.features & bits.keys()) for place, bits in places.items()}
    saved = _ZMM_STATE if "avx512f" in processor.features else _YMM_STATE if "avx" in processor.features else 0
    if saved:
        masks[1, 0, _ECX] |= _OSXSAVE
    return [(*place, mask) for place, mask in masks.items() if mask], saved


def _from_cpuid() -> set[str]:
    from onnxjit.codegen.elf import executable

    _memory, start = executable(_CPUID + _XGETBV)

    def cpuid(leaf: int, subleaf: int = 0) -> list[int]:
        registers = (ctypes.c_uint32 * 4)()
        ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p)(start)(leaf, subleaf, registers)
        return list(registers)

    features = set()
    for (leaf, subleaf, register), bits in _CPUID_BITS.items():
        # A leaf beyond the last of its range answers as another does.
        if leaf <= cpuid(leaf & 0x8000_0000)[_EAX]:
            features |= _set_in(cpuid(leaf, subleaf)[register], bits)
    saved = ctypes.CFUNCTYPE(ctypes.c_uint32)(start + len(_CPUID))() if cpuid(1)[_ECX] & _OSXSAVE else 0
    if saved & _YMM_STATE != _YMM_STATE:
        return {name for name in features if not name.startswith(("avx", "fma", "f16c"))}
    if saved & _ZMM_STATE != _ZMM_STATE:
        return {name for name in features if not name.startswith("avx512")}
    return features


def _from_hwcaps() -> set[str]:
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return {name for key, bits in _HWCAP_BITS.items() for name in _set_in(getauxval(key), bits)}


def _set_in(word: int, bits: dict[str, int]) -> set[str]:
    return {name for name, bit in bits.items() if word >> bit & 1}
