"""The systems that `install.sh` sets up, and running programs on them."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).parents[2]
INSTALLED = REPOSITORY / ".venv" / "platforms"
ARM_CC, ARM_SYSROOT = "aarch64-linux-gnu-gcc", "/usr/aarch64-linux-gnu"
# Far more than anything here takes, even on a busy machine. It only turns a hang into a failure.
_PATIENCE_SECONDS = 900


def run(*command, environment=None, folder=None):
    """What a program prints. It must end well."""
    done = subprocess.run(
        [*map(str, command)],
        env=os.environ | (environment or {}),
        cwd=folder,
        input="",
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_PATIENCE_SECONDS,
        check=False,
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout[-20_000:]}\n{done.stderr[-5_000:]}"
    return done.stdout


def qemu_arm(cpu="neoverse-n1"):
    """What goes before the command line of a program for Arm Linux."""
    return "qemu-aarch64", "-L", ARM_SYSROOT, "-cpu", cpu


class Python(NamedTuple):
    """An interpreter that finds onnxjit and the tests' modules in this repository."""

    command: tuple[str | Path, ...]
    environment: dict[str, str]

    def run(self, *arguments, folder=REPOSITORY, **environment):
        return run(*self.command, *arguments, environment=self.environment | environment, folder=folder)

    def test(self, *arguments, **environment):
        """Run some of the ordinary tests in it."""
        return self.run("-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments, **environment)


_FOLDERS = [f"{REPOSITORY}/src", f"{REPOSITORY}/tests"]
_ON_LINUX = {"PYTHONPATH": ":".join(_FOLDERS)}


def native(name):
    return Python((INSTALLED / name / "bin" / "python",), _ON_LINUX)


def on_arm(cpu):
    return Python((*qemu_arm(cpu), INSTALLED / "arm" / "bin" / "python"), _ON_LINUX)


def on_x86(cpu):
    return Python(("qemu-x86_64", "-cpu", cpu, *native("floors").command), _ON_LINUX)


def under_wine(prefix):
    """`prefix` is the folder that holds Wine's C: drive. Its Z: drive is this machine's root."""
    environment = {
        "PYTHONPATH": ";".join(f"Z:{folder}" for folder in _FOLDERS),
        "WINEPREFIX": str(prefix),
        "WINEPATH": f"Z:{INSTALLED}/windows/Library/bin",
        # No offers to download .NET or a browser, no entries in the desktop's menus, and no debugger after a crash.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=d",
        "WINEDEBUG": "-all",
    }
    return Python(("wine", INSTALLED / "windows" / "python.exe"), environment)
