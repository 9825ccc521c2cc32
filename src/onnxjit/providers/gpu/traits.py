"""What a device tells the compiler."""

from typing import Literal, NamedTuple

# Threads in a workgroup: the most that every WebGPU device allows.
THREADS = 256


class Traits(NamedTuple):
    """What a device's kernels may rely on."""

    dialect: Literal["wgsl", "cuda"]
    max_buffers: int  # that one kernel binds
    max_bytes: int  # of one buffer; under 2**31, so that positions fit 32 bits
    has_int64: bool = True
    has_blas: bool = False
