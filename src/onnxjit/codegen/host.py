"""What running cached code needs of this machine. On x86-64 Linux, that takes no LLVM."""

import functools
import itertools
import platform
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

_PROCESSORS = Path("/proc/cpuinfo")
_IS_LINKED_DIRECTLY = platform.machine() == "x86_64" and _PROCESSORS.exists()


class Code(Protocol):
    """Object code loaded into this process. It is freed with this object."""

    def address(self, name: str) -> int: ...

    def keep_forever(self) -> None:
        """For code that threads may still be running while the interpreter exits."""


def load(objects: Iterable[bytes]) -> Code:
    if _IS_LINKED_DIRECTLY:
        from onnxjit.codegen.elf import Image

        return Image(objects)
    from onnxjit.codegen.llvm import Engine

    return Engine(objects)


@functools.cache
def identity() -> str:
    """Text that differs between any two machines whose code would."""
    if _IS_LINKED_DIRECTLY:
        with _PROCESSORS.open() as lines:
            first = itertools.takewhile(str.strip, lines)
            return "".join(line for line in first if line.startswith(("vendor_id", "cpu family", "model", "flags")))
    from onnxjit.codegen import llvm

    machine = llvm.host()
    return f"{machine.triple} {machine.cpu} {sorted(machine.features)}"
