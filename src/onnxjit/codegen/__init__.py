"""A small vector language for writing kernels, and its compilation to machine code."""

from onnxjit.errors import RuntimeException

# The status with which a checked kernel reports an access outside a buffer.
OUT_OF_BOUNDS = 1 << 30


def execution_denied(code: int | None) -> RuntimeException:
    return RuntimeException(
        f"the system denies this process executable memory (error {code}), which onnxjit's generated code needs."
        " Look for a policy such as SELinux's execmem, systemd's MemoryDenyWriteExecute or macOS's hardened runtime"
    )
