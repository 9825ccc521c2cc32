"""Exported libraries on other processors, under qemu."""

import subprocess

import numpy as np
import pytest
from exported import make

from onnxjit.graph import dtypes
from platforms import machines, samples

# Each argument is a file of int64 that begins with the type, the rank and the shape. The outputs follow one another.
DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include "model.h"

int main(int argc, char **argv) {
    model_tensor inputs[MODEL_INPUT_COUNT], outputs[MODEL_OUTPUT_COUNT];
    for (int i = 0; i < MODEL_INPUT_COUNT; i++) {
        int64_t *words = malloc(1 << 20);
        if (!fread(words, 1, 1 << 20, fopen(argv[1 + i], "rb"))) return 1;
        inputs[i] = (model_tensor){words + 2 + words[1], words[0], words[1], words + 2};
    }
    model *handle = model_open("model.weights", 3);
    if (!handle || model_run(handle, inputs, outputs)) return fputs(model_error(handle), stderr), 1;
    for (int i = 0; i < MODEL_OUTPUT_COUNT; i++) {
        size_t count = 1;
        for (int axis = 0; axis < outputs[i].rank; axis++) count *= outputs[i].shape[axis];
        fwrite(outputs[i].data, atoi(argv[1 + MODEL_INPUT_COUNT + i]), count, stdout);
    }
    model_close(handle);
}
"""


def export(folder, name, processors):
    examples = [f"--example={path}" for path in sorted(folder.glob(f"{name}.*.npz"))]
    command = "-m", "onnxjit", "export", f"{name}.onnx", *examples, "--for", processors, "-o", "out"
    machines.THIS_PYTHON.run(*command, folder=folder)
    return folder / "out"


@pytest.mark.parametrize("sample", [samples.voice_activity, samples.quantised])
def test_a_library_for_arm_gives_the_bits_of_a_session_there(sample, tmp_path):
    name, folder = sample.__name__, samples.Folder(tmp_path, [sample])
    folder.check(machines.on_arm("neoverse-n1"), **folder.precompile("armv8.4-a"))
    out = export(tmp_path, name, "armv8-a,armv8.4-a,armv8.6-a")
    make(out, f"CC={machines.ARM_CC}", "AR=aarch64-linux-gnu-ar")
    for cpu in ("cortex-a53", "max,pauth=off"):
        assert ": [" in machines.run(*machines.qemu_arm(cpu), "./example", folder=out)

    (out / "driver.c").write_text(DRIVER)
    machines.run(machines.ARM_CC, "driver.c", "libmodel.a", "-lm", "-pthread", "-o", "driver", folder=out)
    with np.load(tmp_path / f"{name}.0.npz") as feed, np.load(tmp_path / "outputs" / f"{name}.0.npz") as outputs:
        inputs, expected = [port.name for port in sample().model.graph.input], list(outputs.values())
        for key, x in feed.items():
            (out / key).write_bytes(np.int64([dtypes.element(x.dtype).code, x.ndim, *x.shape]).tobytes() + x.tobytes())
    command = [*machines.qemu_arm("neoverse-n1"), "./driver", *inputs, *(str(y.itemsize) for y in expected)]
    assert subprocess.check_output(command, cwd=out) == b"".join(y.tobytes() for y in expected)


def test_an_old_processor_gets_its_own_code_or_a_message(tmp_path):
    samples.Folder(tmp_path, [samples.quantised])
    printed = []
    for processors in ("x86-64-v3", "x86-64-v2,x86-64-v3"):
        make(out := export(tmp_path, "quantised", processors))
        printed.append(subprocess.run(["qemu-x86_64", "-cpu", "Nehalem", "./example"], cwd=out, capture_output=True))
    assert printed[0].returncode == 1 and b"lacks instructions that x86-64-v3 has" in printed[0].stderr
    assert printed[1].returncode == 0 and printed[1].stdout.startswith(b"a: [1,45]")
