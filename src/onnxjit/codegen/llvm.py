"""Everything that touches LLVM: IR text to object code, and object code to callable addresses."""

import ctypes
import functools
from collections.abc import Iterable
from typing import NamedTuple

from llvmlite import binding

from onnxjit import forking
from onnxjit.codegen import execution_denied, processors
from onnxjit.codegen.processors import Processor

# Freeing code takes llvmlite's lock too, on whichever thread drops the last reference.
forking.hold_across(binding.ffi.lib._lock)

_ON_EVERY_X86_64 = frozenset({"64bit", "cmov", "cx8", "fxsr", "mmx", "sse"})
# Of code generation. The next takes a sixth longer, and its kernels are no quicker.
_USUAL_LEVEL = 1


class Machine(NamedTuple):
    triple: str
    cpu: str
    features: frozenset[str]
    lacks: frozenset[str] = frozenset()  # what the named CPU may have, but the code must not use


def host() -> Machine:
    return machine_for(processors.this())


@functools.cache
def machine_for(processor: Processor) -> Machine:
    """On this operating system. The code uses the processor's features and no others, whatever it is tuned for."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    triple, this = binding.get_process_triple(), processors.this()
    if processor.architecture != this.architecture:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        triple = f"{processor.architecture}-{triple.partition('-')[2]}"
    if processor.architecture != processors.X86:
        # A named Arm core brings features that LLVM does not list, and so cannot be told to leave out.
        return Machine(triple, "apple-m1" if "apple" in triple else "generic", processor.features)
    if "windows" in triple:
        # MCJIT aborts on a negative addend in COFF, as when a vector is compared with a constant. `elf.py` links ELF.
        triple += "-elf"
    if processor != this:
        return Machine(triple, processor.level, processor.features)
    lacks = binding.get_host_cpu_features().keys() - processor.features - _ON_EVERY_X86_64
    return Machine(triple, binding.get_host_cpu_name(), processor.features, frozenset(lacks))


def detected_features() -> frozenset[str]:
    return frozenset(name for name, is_present in binding.get_host_cpu_features().items() if is_present)


def _target_machine(machine: Machine, level: int = _USUAL_LEVEL) -> binding.TargetMachine:
    features = [*(f"-{name}" for name in sorted(machine.lacks)), *(f"+{name}" for name in sorted(machine.features))]
    target = binding.Target.from_triple(machine.triple)
    # A call reaches 128 MiB on Arm. For Mach-O alone, the linker adds no stub to reach a library that lies further off.
    model = "large" if "apple" in machine.triple else "small"
    return target.create_target_machine(
        machine.cpu, ",".join(features), opt=level, codemodel=model, reloc="pic", jit=True
    )


# One that is only used under llvmlite's lock may be shared. One that emits code serves one thread at a time.
_shared_target_machine = functools.cache(_target_machine)
_idle_target_machines: dict[tuple[Machine, int], list[binding.TargetMachine]] = {}


class Module:
    """IR on its way to object code. Its context is its own, so LLVM may work on several at once."""

    def __init__(self, source: str, machine: Machine) -> None:
        """Kernels arrive already unrolled and vectorised, so the only pass they need puts variables in registers."""
        # The attribute alone would still leave such a function to the slow register allocator.
        self._target = machine, 0 if source.count(" optnone ") == source.count("define ") else _USUAL_LEVEL
        self._context, self._buffer, self._error = binding.create_context(), None, binding.ffi.OutputString()
        target_machine = _shared_target_machine(*self._target)
        module = binding.parse_assembly(source, self._context)
        try:
            module.triple, module.data_layout = machine.triple, str(target_machine.target_data)
            module.verify()
            with (
                binding.create_pipeline_tuning_options() as options,
                binding.create_pass_builder(target_machine, options) as builder,
                binding.create_new_module_pass_manager() as passes,
            ):
                passes.add_sroa_pass()
                passes.run(module, builder)
            self._module = module._as_parameter_
        finally:
            module.detach()  # the context frees it; with two owners, the collector might free them in the wrong order

    def emit(self) -> None:
        """Nine tenths of the work, in one call that holds neither the GIL nor llvmlite's lock."""
        idle = _idle_target_machines.setdefault(self._target, [])
        try:
            target_machine = idle.pop()
        except IndexError:
            target_machine = _target_machine(*self._target)
        emit_unlocked = binding.ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
        self._buffer = emit_unlocked(target_machine, self._module, True, self._error)
        idle.append(target_machine)

    def take_object(self) -> bytes:
        """What was emitted. This frees the module."""
        lib = binding.ffi.lib
        with self._context, self._error:
            if not self._buffer:
                raise RuntimeError(f"LLVM gave no object code: {self._error or 'it was stopped'}")
            try:
                return ctypes.string_at(lib.LLVMPY_GetBufferStart(self._buffer), lib.LLVMPY_GetBufferSize(self._buffer))
            finally:
                lib.LLVMPY_DisposeMemoryBuffer(self._buffer)


def compile_object(source: str, machine: Machine) -> bytes:
    module = Module(source, machine)
    module.emit()
    return module.take_object()


class Engine:
    """Object code loaded with MCJIT."""

    def __init__(self, objects: Iterable[bytes]) -> None:
        try:
            binding.check_jit_execution()  # MCJIT ignores a refusal, and the first call into the code then faults
        except OSError as error:
            raise execution_denied(error.errno) from None
        # llvmlite's memory manager keeps an object's code and constants together, where LLVM's may put them out of
        # reach. It cannot serve x86-64 ELF, for which it reserves no room for the addresses of library functions.
        machine = host()
        use_lmm = machine.triple.startswith(("aarch64", "arm64"))
        module = binding.parse_assembly("")
        self._engine = binding.create_mcjit_compiler(module, _target_machine(machine), use_lmm=use_lmm)
        for code in objects:
            self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        address: int = self._engine.get_function_address(name)
        assert address, f"{name} was not loaded"
        return address

    def keep_forever(self) -> None:
        self._engine.detach()
