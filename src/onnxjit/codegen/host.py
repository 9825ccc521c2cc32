"""What running cached code needs of this machine. On x86-64 Linux and Windows, that takes no LLVM."""

import sys
from collections.abc import Iterable
from typing import Protocol

from onnxjit.codegen import processors

_IS_LINKED_DIRECTLY = processors.ARCHITECTURE == processors.X86 and sys.platform in ("linux", "win32")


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
