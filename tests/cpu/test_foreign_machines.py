"""Each target's kernels compile for the processors that it is meant for, to the instructions that it is tiled for."""

import re
from dataclasses import replace

import numpy as np
import pytest
from comparing import full_range, normal, on_every_target
from llvmlite import binding
from support import loaded, parse

from onnxjit.codegen import llvm
from onnxjit.codegen.vectors import F32
from onnxjit.compiler import pipeline
from onnxjit.compiler.cpu.kernels.integer_tiles import integer_tile
from onnxjit.compiler.cpu.kernels.tiles import float_tile
from onnxjit.compiler.cpu.provider import CpuProvider
from onnxjit.compiler.plan import pool, steps
from onnxjit.providers.interface import Buffer
from onnxjit.runtime.cache import Cache
from onnxjit.runtime.weights import Weights
from onnxjit.settings import Settings

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = {"sse2", "avx", "avx2", "fma", "f16c"}
# The triple, the processor, its features beyond those that the target needs, and the instructions to find.
MACHINES = {
    "avx512-vnni": (X86, "cascadelake", AVX2, [r"vpdpbusd\s.*zmm", r"vfmadd\d+ps\s.*zmm"]),
    "avx512": (X86, "skylake-avx512", AVX2, [r"vpmaddwd\s.*zmm", r"vfmadd\d+ps\s.*zmm"]),
    "avx2-vnni": (X86, "alderlake", AVX2, [r"\{vex\}\s+vpdpbusd\s.*ymm", r"vfmadd\d+ps\s.*ymm"]),
    "avx2": (X86, "znver3", AVX2, [r"vpmaddwd\s.*ymm", r"vfmadd\d+ps\s.*ymm"]),
    "avx": (X86, "sandybridge", {"sse2", "ssse3"}, [r"vpmaddwd\s.*xmm", r"vmulps\s.*ymm"]),
    "neon-i8mm": (ARM, "neoverse-v1", set(), [r"usmmla\s+v\d+\.4s", r"fmla\s+v\d+\.4s"]),
    "neon-dot": (ARM, "neoverse-n1", set(), [r"sdot\s+v\d+\.4s", r"fmla\s+v\d+\.4s"]),
    "neon": (ARM, "cortex-a53", set(), [r"sm(ull|lal)2?\s+v\d+\.4s", r"fmla\s+v\d+\.4s"]),
    "baseline": (X86, "x86-64", {"sse2"}, [r"pmaddwd\s", r"mulps\s"]),
}
MODEL = """(float[n,16] x, uint8[n,64] q, float16[n,16] h, int64[n] i, double[n] d) => (y, z, narrow, whole, rest) {
    p = MatMul(x, w) g = Gelu(p) t = Transpose(g) s = MatMul(g, t) e = Softmax(s) y = MatMul(e, x)
    sums = MatMulInteger(q, integers) scaled = Cast<to=1>(sums) z = QuantizeLinear(scaled, scale)
    rows = Gather(h, i) product = Mul(rows, h) sine = Sin(product) narrow = Cast<to=16>(sine)
    rounded = Round(d) signed = Cast<to=7>(rounded) divided = Div(signed, i) whole = Cast<to=13>(d)
    back = Cast<to=11>(divided) rest = Mod<fmod=1>(back, d)
}"""


def assembly(routine, machine):
    """By the same steps as a plan's object code."""
    target_machine = llvm._target_machine(machine)
    with binding.parse_assembly(routine.source) as module:
        module.triple = machine.triple
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, binding.create_pass_builder(target_machine, binding.create_pipeline_tuning_options()))
        return target_machine.emit_assembly(module)


@pytest.fixture(scope="module", autouse=True)
def _all_targets():
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


def on_its_machine(target):
    triple, cpu, features, _ = MACHINES[target.name]
    return replace(target, machine=llvm.Machine(triple, cpu, target.needs | features))


@on_every_target
def test_a_micro_kernel_keeps_its_sums_in_registers(target):
    target = on_its_machine(target)
    for tile in {float_tile(target, F32), integer_tile(target, None), integer_tile(target, np.zeros((4, 8), np.int8))}:
        blocks = re.split(r"^(?=\.LBB)", assembly(tile.routine(), target.machine), flags=re.MULTILINE)
        loops = (re.match(r"(\.LBB\w+):.*?\s\1\b", block, re.DOTALL) for block in blocks)
        unrolled = sorted((loop[0] for loop in loops if loop), key=len)[-2:]  # with and without much to fetch
        assert len(unrolled) == 2
        assert not re.findall(r"mm.*\(%rsp\)|\(%rsp\).*mm|\sq\d+.*\[sp", "".join(unrolled)), tile.accumulate


@on_every_target
def test_kernels_compile_to_the_intended_instructions(target):
    target, instructions = on_its_machine(target), MACHINES[target.name][-1]
    model = parse(MODEL, w=normal(16, 32), integers=full_range(np.int8, 64, 32), scale=np.float32(3))
    types = [("f4", (5, 16)), ("u1", (5, 64)), ("f2", (5, 16)), ("i8", 5), ("f8", 5)]
    graph = pipeline.first_region(loaded(model).graph, [np.ones(shape, t) for t, shape in types], Settings()).graph
    calls, _ = CpuProvider(target, lambda _: True, Weights(Cache()), threads=2).lower(
        graph, [*map(Buffer.holding, graph.inputs)]
    )
    routines = {kind(target) for kind in (steps.entry, steps.append, steps.allocate, pool.launch, pool.worker)}
    routines = {part for routine in (*routines, *(call.routine for call in calls)) for part in routine.with_callees()}

    for routine in routines:
        # The helpers of compiler-rt, which is not there to link against, are named like __truncsfhf2.
        assert not re.findall(rb"\0__[a-z_0-9]{4,}\0", llvm.compile_object(routine.source, target.machine))
    text = "".join(assembly(routine, target.machine) for routine in routines if "tiles" in routine.name)
    for instruction in instructions:
        assert re.search(instruction, text), instruction
