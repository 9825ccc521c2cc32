"""What running cached code needs of this machine. On x86-64 Linux, that takes no LLVM."""

import platform
import sys
from collections.abc import Iterable
from typing import Protocol

_IS_LINKED_DIRECTLY = platform.machine() == "x86_64" and sys.platform == "linux"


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
