"""Loading object code. What could end a process is tried in another one."""

import ctypes
import subprocess
import sys

import pytest

from onnxjit.codegen import host, llvm

# Kernels with constants, calls to one another and calls to libraries, which are said to lie 64 GiB away.
LINK_FOR_ANOTHER_SYSTEM = """
import sys
from dataclasses import replace
from llvmlite import binding
from onnxjit.codegen import llvm, maths, targets
from onnxjit.codegen.function import Function
from onnxjit.codegen.vectors import F32
from onnxjit.compiler.cpu.kernels.tiles import float_tile
from onnxjit.compiler.cpu.kernels.winograd_repair import Span, convolve_directly
from onnxjit.compiler.plan import pool, steps

triple, cpu, tiling = sys.argv[1:]
target = targets.select(tiling)
target = replace(target, machine=llvm.Machine(triple, cpu, target.needs))
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
llvm.host = lambda: target.machine
create, managers = binding.create_mcjit_compiler, set()
binding.create_mcjit_compiler = lambda *given, use_lmm: managers.add(use_lmm) or create(*given, use_lmm=use_lmm)

probe = llvm.Engine([llvm.compile_object("define void @probe() { ret void }", target.machine)])
binding.add_symbol("_atanf" if "apple" in triple else "atanf", probe.address("probe") + (1 << 36))
f = Function("test", target)
x = f.pointer_parameter(F32)
x[0] = maths.library("atan", x.load(0, 8)) * f.constants(range(8), F32)
caller = convolve_directly(float_tile(target, F32), Span(3, 6), Span(3, 6))
routines = [*steps.entry(target).with_callees(), pool.worker(target), f.finish(), *caller.with_callees()]
engine = llvm.Engine(llvm.compile_object(routine.source, target.machine) for routine in routines)
assert all(engine.address(routine.name) for routine in routines)
print("linked" if managers == {True} else "code and constants may land far apart")
"""
# A filter on this process's own system calls, as systemd's MemoryDenyWriteExecute sets: mprotect may not add PROT_EXEC.
RUN_WITHOUT_EXECUTABLE_MEMORY = """
import ctypes, errno, mmap, platform, struct, sys
import numpy as np, onnx.parser, onnxjit
from onnxjit.codegen import host

host._IS_LINKED_DIRECTLY &= sys.argv[1] == "usual"
LOAD, IF_EQUAL, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
CALL_NUMBER, THIRD_ARGUMENT, REFUSE, ALLOW = 0, 32, 0x50000 | errno.EPERM, 0x7FFF0000
SET_NO_NEW_PRIVS, SET_SECCOMP, FILTER = 38, 22, 2
steps = [
    (LOAD, 0, 0, CALL_NUMBER),
    (IF_EQUAL, 0, 3, {"x86_64": 10, "aarch64": 226}[platform.machine()]),
    (LOAD, 0, 0, THIRD_ARGUMENT),
    (IF_ANY_BIT, 0, 1, mmap.PROT_EXEC),
    (RETURN, 0, 0, REFUSE),
    (RETURN, 0, 0, ALLOW),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(SET_NO_NEW_PRIVS, *map(word, (1, 0, 0, 0))) == 0
assert prctl(SET_SECCOMP, word(FILTER), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0

text = '<ir_version: 10, opset_import: ["": 21]> g (float[2] x) => (float[2] y) { y = Neg(x) }'
try:
    onnxjit.InferenceSession(onnx.parser.parse_model(text).SerializeToString()).run(None, {"x": np.ones(2, "f4")})
except onnxjit.errors.RuntimeException as error:
    print(error)
"""


def printed_by(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "system",
    [
        ("arm64-apple-darwin24.0.0", "apple-m1", "neon-dot"),
        ("aarch64-pc-windows-msvc", "generic", "neon"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "neon-dot"),
    ],
    ids=["macos", "arm-windows", "arm-linux"],
)
def test_code_reaches_distant_libraries(system):
    assert "linked" in printed_by(LINK_FOR_ANOTHER_SYSTEM, *system)


def test_a_large_stack_frame():
    """Windows has such a frame probed by a function of its own."""
    source = """define i32 @deep(i32 %x) nounwind {
        %frame = alloca [20000 x i32]
        %item = getelementptr i32, ptr %frame, i32 %x
        store volatile i32 %x, ptr %item
        %result = load volatile i32, ptr %item
        ret i32 %result
    }"""
    code = host.load([llvm.compile_object(source, llvm.host())])
    assert ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int32)(code.address("deep"))(7) == 7


@pytest.mark.skipif(sys.platform != "linux", reason="the policy is one of Linux's")
@pytest.mark.parametrize("linker", ["usual", "mcjit"])
def test_denied_executable_memory_is_an_error(linker):
    assert "denies this process executable memory" in printed_by(RUN_WITHOUT_EXECUTABLE_MEMORY, linker)
