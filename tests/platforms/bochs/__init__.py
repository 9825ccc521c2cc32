"""Running a sample in Bochs, which has AVX-512 where qemu has not.

Booting Linux there would take minutes. So the model is exported as a C library, and linked with a stand-in for Linux.
"""

import io
import math
import struct
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from onnxjit.cli.main import main
from platforms.machines import run

_SOURCES = Path(__file__).parent
_PROGRAM, _OUTCOME, _OUTCOME_BYTES = 0x40_0000, 0x10_0000, 0x10_0000
_LOADED = 1  # PT_LOAD
_CONFIGURATION = f"""
megs: 256
cpu: model={{cpu}}, reset_on_triple_fault=0, ips=100000000
romimage: file=bios.bin
vgaromimage: file=/usr/share/vgabios/vgabios.bin
optramimage1: file=program.bin, address={_PROGRAM:#x}
floppya: type=1_44
display_library: term
sound: driver=dummy
plugin_ctrl: speaker=0
magic_break: enabled=1
log: log
"""


def build(sample, processor, folder):
    onnx.save(sample.model, folder / "model.onnx")
    for number, feed in enumerate(sample.feeds):
        np.savez(folder / f"{number}.npz", **feed)
    examples = [f"--example={folder}/{number}.npz" for number in range(len(sample.feeds))]
    assert main(["export", f"{folder}/model.onnx", *examples, f"--for={processor}", f"--output={folder}"]) == 0
    (folder / "feeds.h").write_text(_as_c(sample))

    # A system call must leave the vector registers alone, and the first comes before the C library is ready.
    system = "-mgeneral-regs-only", "-ffreestanding", "-fno-stack-protector", f"-DOUTCOME={_OUTCOME}"
    for command in (
        ("make", "libmodel.a", "CFLAGS=-O0"),
        ("gcc", "-c", *system, _SOURCES / "system.c"),
        ("gcc", "-static", "-I.", _SOURCES / "main.c", "system.o", "libmodel.a", "-lm", "-Wl,--entry=boot"),
        ("gcc", "-c", _SOURCES / "bios.s"),
        ("objcopy", "--output-target=binary", "--only-section=.text", "bios.o", "bios.bin"),
    ):
        run(*command, folder=folder)
    (folder / "program.bin").write_bytes(_as_in_memory((folder / "a.out").read_bytes()))


def boot(cpu, folder):
    """The exit status of the program that was built there, and what it printed."""
    (folder / "configuration").write_text(_CONFIGURATION.format(cpu=cpu))
    (folder / "commands").write_text(f'continue\nwritemem "outcome" {_OUTCOME:#x} {_OUTCOME_BYTES}\nquit\n')
    (folder / "outcome").write_bytes(bytes(_OUTCOME_BYTES))
    command = "bochs-bin", "-q", "-f", "configuration", "-rc", "commands"
    run(*command, environment={"TERM": "vt100"}, folder=folder, may_fail=True)
    outcome = (folder / "outcome").read_bytes()
    has_exited, status, length = struct.unpack_from("<3q", outcome)
    assert has_exited, (folder / "log").read_text()[-4000:]
    return status, outcome[24:][:length]


def tensors(printed):
    stream = io.BytesIO(printed)
    while header := stream.read(8):
        code, rank = struct.unpack("<2i", header)
        dtype, shape = helper.tensor_dtype_to_np_dtype(code), struct.unpack(f"<{rank}q", stream.read(8 * rank))
        yield np.frombuffer(stream.read(dtype.itemsize * math.prod(shape)), dtype).reshape(shape)


def _as_c(sample):
    def tensor(array):
        data, shape = ",".join(map(str, array.tobytes())), "".join(f"{size}," for size in array.shape)
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        return f"{{(uint8_t[]){{{data}}}, {code}, {array.ndim}, (int64_t[]){{{shape} 0}}}}"

    feeds = (",\n".join(tensor(feed[port.name]) for port in sample.model.graph.input) for feed in sample.feeds)
    sizes = (f"[{code}] = {helper.tensor_dtype_to_np_dtype(code).itemsize}" for code in helper.get_all_tensor_dtypes())
    return (
        f"static const model_tensor feeds[][MODEL_INPUT_COUNT] = {{{','.join(f'{{{feed}}}' for feed in feeds)}}};\n"
        f"static const int item_bytes[] = {{{', '.join(sizes)}}};\n"
    )


def _as_in_memory(program):
    table, entry_bytes, count = struct.unpack_from("<32xQ14xHH", program)
    memory = bytearray()
    for number in range(count):
        kind, start, address, size = struct.unpack_from("<I4xQQ8xQ", program, table + number * entry_bytes)
        if kind == _LOADED:
            memory += bytes(address - _PROGRAM - len(memory)) + program[start : start + size]
    return memory
