"""Loading object code. What could end a process is tried in another one."""

import subprocess
import sys

import pytest
from llvmlite import binding

from onnxjit.codegen import llvm

LINK_FOR_A_MAC = """
from dataclasses import replace
from llvmlite import binding
from onnxjit.codegen import llvm, targets
from onnxjit.runtime import runner

target = targets.select("neon-dot")
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
mac = llvm.Machine("arm64-apple-darwin24.0.0", "apple-m1", target.needs)
llvm.host = lambda: mac
probe = llvm.Engine([llvm.compile_object("define void @probe() { ret void }", mac)])
for name in llvm._PYTHON_SYMBOLS:
    binding.add_symbol(f"_{name}", probe.address("probe") + (1 << 36))
routines = runner.routines(replace(target, machine=mac))
llvm.Engine(llvm.compile_object(routine.source, mac) for routine in routines).address(routines[0].name)
print("linked")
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


def test_code_for_a_mac_reaches_a_distant_library():
    assert "linked" in printed_by(LINK_FOR_A_MAC)


def test_code_and_constants_are_allocated_together(monkeypatch):
    """llvmlite does so unasked only on Arm. On Windows they could otherwise land more than 2 GiB apart."""
    options, create = {}, binding.create_mcjit_compiler
    monkeypatch.setattr(
        binding, "create_mcjit_compiler", lambda *x, **named: options.update(named) or create(*x, **named)
    )
    llvm.Engine([])
    assert options["use_lmm"]


@pytest.mark.skipif(sys.platform != "linux", reason="the policy is one of Linux's")
@pytest.mark.parametrize("linker", ["usual", "mcjit"])
def test_denied_executable_memory_is_an_error(linker):
    assert "denies this process executable memory" in printed_by(RUN_WITHOUT_EXECUTABLE_MEMORY, linker)
