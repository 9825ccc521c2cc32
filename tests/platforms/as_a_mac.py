"""`as_a_mac.py -m MODULE ARGUMENT...` runs a module with LLVM believing that Arm code is for macOS.

That code is then Mach-O, follows Apple's calling convention, and is linked by the part of MCJIT that a Mac uses.
"""

import ctypes
import runpy
import sys

from llvmlite import binding

from onnxjit.codegen import llvm, processors

_MATHS = "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp expm1 log log1p pow erf fmod"

if __name__ == "__main__":
    if processors.ARCHITECTURE != processors.ARM:
        llvm.host()  # which is remembered, so that code for this machine stays as it is
    binding.get_process_triple = lambda: "arm64-apple-darwin24.0.0"
    library = ctypes.CDLL("libm.so.6")
    for name in (name + suffix for name in _MATHS.split() for suffix in ("", "f")):
        binding.add_symbol(f"_{name}", ctypes.cast(library[name], ctypes.c_void_p).value)
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__")
